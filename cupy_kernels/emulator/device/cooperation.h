// Barriers, fences, shuffles, votes, matches and warp reductions.
#pragma once

// The line tells one barrier from another, however the compiler copies or merges the calls.
inline void __syncthreads(int line = __builtin_LINE()) { __ck_barrier(false, line); }
inline int __syncthreads_count(int predicate, int line = __builtin_LINE()) {
  return __ck_barrier(predicate, line);
}
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return __ck_barrier(predicate, line) != 0;
}
inline int __syncthreads_and(int predicate, int line = __builtin_LINE()) {
  return __ck_barrier(!predicate, line) == 0;
}

inline void __threadfence_block() { __ck_fence(); }
inline void __threadfence() { __ck_fence(); }
inline void __threadfence_system() { __ck_fence(); }

inline void __syncwarp(unsigned mask = ~0u) { __ck_warp(__ck::Warp::sync, mask, 0, 0, 32); }
inline unsigned __activemask(int line = __builtin_LINE()) {
  return __ck_warp(__ck::Warp::active_mask, ~0u, line, 0, 32);
}

namespace __ck {

template <class T>
inline Bits to_bits(T value) {
  Bits bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <class T>
inline T shuffle(Warp operation, unsigned mask, T value, int operand, int width) {
  const Bits bits = __ck_warp(operation, mask, to_bits(value), operand, width);
  __builtin_memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

}  // namespace __ck

#define __CK_SHUFFLE(T, name, operation)                                      \
  inline T name(unsigned mask, T value, int operand, int width = 32) {        \
    return __ck::shuffle(__ck::Warp::operation, mask, value, operand, width); \
  }
#define __CK_SHUFFLES(T)                          \
  __CK_SHUFFLE(T, __shfl_sync, shuffle)           \
  __CK_SHUFFLE(T, __shfl_up_sync, shuffle_up)     \
  __CK_SHUFFLE(T, __shfl_down_sync, shuffle_down) \
  __CK_SHUFFLE(T, __shfl_xor_sync, shuffle_xor)
#define __CK_SHUFFLES_AND_MATCHES(T)                                                            \
  __CK_SHUFFLES(T)                                                                              \
  inline unsigned __match_any_sync(unsigned mask, T value) {                                    \
    return __ck_warp(__ck::Warp::match_any, mask, __ck::to_bits(value), 0, 32);                 \
  }                                                                                             \
  inline unsigned __match_all_sync(unsigned mask, T value, int* all_same) {                     \
    const unsigned lanes = __ck_warp(__ck::Warp::match_all, mask, __ck::to_bits(value), 0, 32); \
    *all_same = lanes != 0;                                                                     \
    return lanes;                                                                               \
  }

__CK_SHUFFLES_AND_MATCHES(int)
__CK_SHUFFLES_AND_MATCHES(unsigned)
__CK_SHUFFLES_AND_MATCHES(long)
__CK_SHUFFLES_AND_MATCHES(unsigned long)
__CK_SHUFFLES_AND_MATCHES(long long)
__CK_SHUFFLES_AND_MATCHES(unsigned long long)
__CK_SHUFFLES_AND_MATCHES(float)
__CK_SHUFFLES_AND_MATCHES(double)
__CK_SHUFFLES(__half)
__CK_SHUFFLES(__half2)
__CK_SHUFFLES(__nv_bfloat16)
__CK_SHUFFLES(__nv_bfloat162)

#define __CK_COMBINE(Result, name, T, operation)                 \
  inline Result name(unsigned mask, T value) {                   \
    return __ck_warp(__ck::Warp::operation, mask, value, 0, 32); \
  }
__CK_COMBINE(unsigned, __ballot_sync, int, ballot)
__CK_COMBINE(int, __all_sync, int, all)
__CK_COMBINE(int, __any_sync, int, any)
__CK_COMBINE(int, __uni_sync, int, uniform)
__CK_COMBINE(int, __reduce_add_sync, int, add)
__CK_COMBINE(int, __reduce_min_sync, int, min_signed)
__CK_COMBINE(int, __reduce_max_sync, int, max_signed)
__CK_COMBINE(unsigned, __reduce_add_sync, unsigned, add)
__CK_COMBINE(unsigned, __reduce_min_sync, unsigned, min_unsigned)
__CK_COMBINE(unsigned, __reduce_max_sync, unsigned, max_unsigned)
__CK_COMBINE(unsigned, __reduce_and_sync, unsigned, bit_and)
__CK_COMBINE(unsigned, __reduce_or_sync, unsigned, bit_or)
__CK_COMBINE(unsigned, __reduce_xor_sync, unsigned, bit_xor)
