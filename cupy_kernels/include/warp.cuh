// Reductions over a warp and over a block. The order is fixed, so results repeat bit for bit.
#pragma once

namespace ck {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct Plus {
  template <class T> __device__ __forceinline__ T operator()(T a, T b) const { return a + b; }
};

// The value of lane `this lane ^ distance`, for any type made of 32-bit words.
template <class T> __device__ __forceinline__ T shuffle_xor(T value, int distance) {
  static_assert(sizeof(T) % 4 == 0, "shuffle_xor moves whole 32-bit words");
  constexpr int WORDS = sizeof(T) / 4;
  unsigned word[WORDS];
  memcpy(word, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < WORDS; ++i) word[i] = __shfl_xor_sync(ALL_LANES, word[i], distance);
  memcpy(&value, word, sizeof(T));
  return value;
}

// Merge over each group of WIDTH neighbouring lanes. All 32 lanes call it, and all get a result.
template <int WIDTH = WARP, class T, class Merge>
__device__ __forceinline__ T warp_reduce(T value, Merge merge) {
#pragma unroll
  for (int distance = WIDTH / 2; distance > 0; distance /= 2) {
    value = merge(value, shuffle_xor(value, distance));
  }
  return value;
}

template <int WIDTH = WARP, class T> __device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce<WIDTH>(value, Plus());
}

// Merge over a one-dimensional block of whole warps. All threads call it, and all get the result.
template <class T, class Merge> __device__ __forceinline__ T block_reduce(T value, Merge merge) {
  __shared__ T of_warp[WARP];
  value = warp_reduce(value, merge);
  __syncthreads();  // An earlier call may still be reading of_warp.
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < int(blockDim.x) / WARP; ++warp) value = merge(value, of_warp[warp]);
  return value;
}

template <class T> __device__ __forceinline__ T block_sum(T value) {
  return block_reduce(value, Plus());
}

}  // namespace ck
