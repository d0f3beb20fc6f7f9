// One sample in the registers of a group of neighbouring threads. row_group.py picks the layout.
//
//   STORAGE  the samples' type in memory   LANES       threads per sample: up to a warp, or a block
//   WEIGHTS  the weights' type in memory   PACK        elements per access; it divides DIM
//   DIM      features per sample           BATCH_AXES  of the weights: 0 if all samples share them
//   BLOCK    threads per block
#pragma once
#include "pack.cuh"
#include "view.cuh"
#include "warp.cuh"

#define PER_SAMPLE (BATCH_AXES > 0)

using ck::i64;
using Stored = STORAGE;
using Weight = WEIGHTS;
using Real = ck::Compute<Stored>;

constexpr int PACKS = ck::ceil_div(DIM / PACK, LANES);
constexpr int ITEMS = PACKS * PACK;
constexpr int GROUPS = BLOCK / LANES;
static_assert(LANES <= ck::WARP || LANES == BLOCK, "a group is part of a warp, or the block");

__device__ __forceinline__ int lane() { return threadIdx.x % LANES; }

// The sum over a group. Every thread of the block calls it.
__device__ __forceinline__ Real group_sum(Real value) {
  if (blockDim.x != BLOCK) __builtin_unreachable();  // Lets block_sum unroll.
  if constexpr (LANES <= ck::WARP) return ck::warp_sum<LANES>(value);
  else return ck::block_sum(value);
}

// Start bringing an address into the cache.
__device__ __forceinline__ void prefetch(const void* address) {
#ifndef CK_EMULATOR
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// This thread's share of a vector. Items past DIM are zero, so they drop out of dot products.
struct Row {
  Real item[ITEMS];

  __device__ __forceinline__ static int start_of(int pack) {
    return (pack * LANES + lane()) * PACK;
  }

  __device__ __forceinline__ static bool holds(int pack) {
    return (pack + 1) * LANES * PACK <= DIM || start_of(pack) < DIM;
  }

  template <class T> __device__ __forceinline__ static Row load(const T* from) {
    Row row = {};
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
      if (holds(pack)) ck::load<PACK>(from + start_of(pack), row.item + pack * PACK);
    }
    return row;
  }

  template <class T> __device__ __forceinline__ static void prefetch(const T* from) {
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
      if (holds(pack)) ::prefetch(from + start_of(pack));
    }
  }

  // A smaller ACCESS asks less of the address's alignment.
  template <int ACCESS = PACK, class T> __device__ __forceinline__ void store(T* to) const {
#pragma unroll
    for (int i = 0; i < ITEMS; i += ACCESS) {
      if (holds(i / PACK)) ck::store<ACCESS>(to + start_of(i / PACK) + i % PACK, item + i);
    }
  }

  // this += factor * other
  __device__ __forceinline__ void add(Real factor, const Row& other) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) item[i] += factor * other.item[i];
  }

  __device__ __forceinline__ Row times(Real factor) const {
    Row row;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) row.item[i] = factor * item[i];
    return row;
  }

  __device__ __forceinline__ Real dot(const Row& other) const {
    Real sum = item[0] * other.item[0];
#pragma unroll
    for (int i = 1; i < ITEMS; ++i) sum += item[i] * other.item[i];
    return group_sum(sum);
  }
};

// Call body(row, real) for each sample of this group. Groups past the end must still take part in
// shuffles, so they get the last sample again, with real = false.
template <class Body> __device__ __forceinline__ void for_each_row(i64 rows, Body body) {
  for (i64 first = i64(blockIdx.x) * GROUPS; first < rows; first += i64(gridDim.x) * GROUPS) {
    const i64 row = first + threadIdx.x / LANES;
    body(row < rows ? row : rows - 1, row < rows);
  }
}

// One sample's weights: at(k) is where those of layer k start.
struct Layers {
  const Weight* data;
  i64 stride;

  __device__ __forceinline__ const Weight* at(int layer) const { return data + layer * stride; }
};

// Weights as a kernel takes them: a vector, or a number, per layer.
#if PER_SAMPLE
// Free strides read broadcast weights, and slices of an encoder's output, in place.
using Vectors = ck::View<const Weight, BATCH_AXES + 2>;
using Numbers = ck::View<const Weight, BATCH_AXES + 1>;

template <int RANK>
__device__ __forceinline__ Layers layers_of(const ck::View<const Weight, RANK>& weights, i64 row) {
  i64 offset = 0;
#pragma unroll
  for (int axis = BATCH_AXES - 1; axis > 0; --axis) {
    offset += row % weights.shape[axis] * weights.stride[axis];
    row /= weights.shape[axis];
  }
  return {weights.data + offset + row * weights.stride[0], weights.stride[BATCH_AXES]};
}

__device__ __forceinline__ Layers vectors_of(const Vectors& vectors, i64 row) {
  return layers_of(vectors, row);
}
__device__ __forceinline__ Layers numbers_of(const Numbers& numbers, i64 row) {
  return layers_of(numbers, row);
}
#else
using Vectors = const Weight*;
using Numbers = const Weight*;

__device__ __forceinline__ Layers vectors_of(Vectors vectors, i64) { return {vectors, DIM}; }
__device__ __forceinline__ Layers numbers_of(Numbers numbers, i64) { return {numbers, 1}; }
#endif
