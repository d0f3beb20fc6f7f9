// Loads and stores of up to 128 bits.
#pragma once
#include "numbers.cuh"

namespace ck {

// N elements that move as one access. N is a power of two; the address must be aligned to match.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T item[N];
};

// The number of T in 128 bits.
template <class T> constexpr int FULL_PACK = 16 / sizeof(T);

// Read N elements in one access, and convert them: load<4>(x + i, values).
template <int N, class T, class C> __device__ __forceinline__ void load(const T* from, C* values) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = C(pack.item[i]);
}

// Convert N values, and write them in one access.
template <int N, class T, class C> __device__ __forceinline__ void store(T* to, const C* values) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.item[i] = T(values[i]);
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

}  // namespace ck
