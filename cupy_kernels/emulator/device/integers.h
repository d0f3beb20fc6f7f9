// Integer functions and intrinsics.
#pragma once

#define __CK_MIN_MAX(Result, A, B)                                      \
  inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; } \
  inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define __CK_SIGNED_AND_UNSIGNED(T)                \
  __CK_MIN_MAX(T, T, T)                            \
  __CK_MIN_MAX(unsigned T, unsigned T, unsigned T) \
  __CK_MIN_MAX(unsigned T, T, unsigned T)          \
  __CK_MIN_MAX(unsigned T, unsigned T, T)          \
  inline T abs(T a) { return a < 0 ? -a : a; }

__CK_SIGNED_AND_UNSIGNED(int)
__CK_SIGNED_AND_UNSIGNED(long)
__CK_SIGNED_AND_UNSIGNED(long long)

inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline __ck::Bits ullmin(__ck::Bits a, __ck::Bits b) { return min(a, b); }
inline __ck::Bits ullmax(__ck::Bits a, __ck::Bits b) { return max(a, b); }
inline long labs(long a) { return abs(a); }
inline long long llabs(long long a) { return abs(a); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(__ck::Bits x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline __ck::Bits __brevll(__ck::Bits x) {
  __ck::Bits reversed = 0;
  for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline int __mulhi(int a, int b) { return static_cast<long long>(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return __ck::Bits(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline __ck::Bits __umul64hi(__ck::Bits a, __ck::Bits b) { return __uint128_t(a) * b >> 64; }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }

inline int __hadd(int a, int b) { return (static_cast<long long>(a) + b) >> 1; }
inline int __rhadd(int a, int b) { return (static_cast<long long>(a) + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (__ck::Bits(a) + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (__ck::Bits(a) + b + 1) >> 1; }
inline unsigned __sad(int a, int b, unsigned sum) { return max(a, b) - min(a, b) + sum; }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return max(a, b) - min(a, b) + sum; }

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (__ck::Bits(high) << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (__ck::Bits(high) << 32 | low) >> min(shift, 32u);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift & 31);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift & 31);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const __ck::Bits bytes = __ck::Bits(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a << shift >> 24) * (b << shift >> 24);
  return sum;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a << shift >> 24) * (b << shift >> 24);
  return sum;
}
