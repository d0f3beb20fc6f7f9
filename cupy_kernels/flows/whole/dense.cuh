// The product of a tile's columns with a weight matrix, which comes straight from the caches.
//
// A warp makes one or two strips of 8 columns. Lane 4 g + t ends with rows 2 g and 2 g + 1 of
// columns t and t + 4. The weights lie as [strip][slab of 16 inputs][lane][4], in the order in which
// the tensor cores take them (`_fragments` in instructions.py). The biases and one number follow.
#pragma once
#include "../mma.cuh"
#include "activations.cuh"
#include "tile.cuh"

namespace ck::whole {

constexpr int STRIP = 8, SLAB = 16, FRAGMENT = STRIP * SLAB;

#if TENSOR_CORES
// Adds SLABS slabs. All their weights are asked for before any is used, and no branch lies between
// the steps, since the time goes in waiting. `left` counts the inputs from this lane's first.
template <int SLABS, int STRIPS>
__device__ __forceinline__ void add_slabs(const float* inputs, int left, const float* weights,
                                          int pitch, float (&large)[STRIPS][4],
                                          float (&small)[STRIPS][2][4]) {
  float b[STRIPS][SLABS][4];
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll
    for (int s = 0; s < STRIPS; ++s) load<4>(weights + s * pitch + slab * FRAGMENT, b[s][slab]);
  }
#pragma unroll
  for (int step = 0; step < 2 * SLABS; ++step) {
    const bool is_whole = step / 2 < SLABS - 1;
    float a[4] = {};
    if (is_whole || 8 * step < left) load<2>(inputs + 8 * step * ROWS, a);
    if (is_whole || 8 * step + 4 < left) load<2>(inputs + (8 * step + 4) * ROWS, a + 2);
    const auto parts = mma::Tf32::A::of(a);
#pragma unroll
    for (int s = 0; s < STRIPS; ++s) {
      const float* pair = b[s][step / 2] + step % 2 * 2;
      const auto weight = mma::Tf32::B::decode(pair[0], pair[1]);
      mma::Tf32::add_product(parts, weight, large[s], small[s][step % 2]);
    }
  }
}

template <int STRIPS>
__device__ __forceinline__ void multiply(const Instruction& i, const float* weights, int pitch,
                                         float* sums) {
  const int lane = threadIdx.x % WARP, t = lane % 4;
  const float* inputs = cell(i.in + t, lane / 4 * 2);
  float large[STRIPS][4] = {}, small[STRIPS][2][4] = {};
  weights += 4 * lane;
#pragma unroll 1
  for (int left = i.depth; left > 0; left -= 4 * SLAB) {
    if (left > 3 * SLAB) add_slabs<4>(inputs, left - t, weights, pitch, large, small);
    else if (left > 2 * SLAB) add_slabs<3>(inputs, left - t, weights, pitch, large, small);
    else if (left > SLAB) add_slabs<2>(inputs, left - t, weights, pitch, large, small);
    else add_slabs<1>(inputs, left - t, weights, pitch, large, small);
    inputs += 4 * SLAB * ROWS, weights += 4 * FRAGMENT;
  }
#pragma unroll
  for (int n = 0; n < 4 * STRIPS; ++n) {
    const int s = n / 4, d = n % 2 * 2 + n % 4 / 2;
    const float high = large[s][d];
    sums[n] = isinf(high) ? high : high + (small[s][0][d] + small[s][1][d]);
  }
}
#else
template <int STRIPS>
__device__ __forceinline__ void multiply(const Instruction& i, const Real* weights, int pitch,
                                         Real* sums) {
  const int lane = threadIdx.x % WARP;
  weights += lane % 4 * 32;
#pragma unroll 1
  for (int first = 0; first < i.depth; first += SLAB, weights += FRAGMENT) {
    Real partial[4 * STRIPS] = {};  // A short sum rounds less.
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      Real b[2 * STRIPS][4];
#pragma unroll
      for (int n = 0; n < 2 * STRIPS; ++n) load<4>(weights + n / 2 * pitch + n % 2 * 16 + 4 * t, b[n]);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int k = first + t + 4 * quarter;
        Real a[2] = {};
        if (k < i.depth) load<2>(cell(i.in + k, lane / 4 * 2), a);
#pragma unroll
        for (int n = 0; n < 4 * STRIPS; ++n) partial[n] += a[n % 2] * b[n / 2][quarter];
      }
    }
#pragma unroll
    for (int n = 0; n < 4 * STRIPS; ++n) sums[n] += partial[n];
  }
}
#endif

// Forward: out = activation(weight in + bias + other). BACK, with the transposed weight: the
// gradient `out` gains weight in, times the slope of the activation that gave `other`.
template <bool BACK, int STRIPS>
__device__ __forceinline__ void make_strips(const Instruction& i, const Real* numbers, int strip) {
  const int lane = threadIdx.x % WARP, row = lane / 4 * 2, first = strip * STRIP + lane % 4;
  const int pitch = ceil_div(i.depth, SLAB) * FRAGMENT, strips = ceil_div(i.count, STRIP);
  const Real* biases = numbers + strips * pitch;
  const Real number = biases[strips * STRIP];
  Real bias[2 * STRIPS], sums[4 * STRIPS] = {};
#pragma unroll
  for (int n = 0; n < 2 * STRIPS; ++n) bias[n] = BACK ? Real(0) : biases[first + 4 * n];
  multiply<STRIPS>(i, numbers + strip * pitch, pitch, sums);

  Real* out = cell(i.out + first, row);
#pragma unroll
  for (int n = 0; n < 2 * STRIPS; ++n) {
    Real other[2] = {}, earlier[2] = {};
    const bool exists = first + 4 * n < i.count;
    if (exists && i.other != NONE) load<2>(cell(i.other + first, row) + 4 * n * ROWS, other);
    if (exists && BACK) load<2>(out + 4 * n * ROWS, earlier);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Real& sum = sums[2 * n + r];
      sum = BACK ? earlier[r] + through_result(i.function, number, sum, other[r])
                 : sum + bias[n] + other[r];
    }
  }
  if constexpr (!BACK) activate(i.function, number, sums);
#pragma unroll
  for (int n = 0; n < 2 * STRIPS; ++n) {
    if (first + 4 * n < i.count) store<2>(out + 4 * n * ROWS, sums + 2 * n);
  }
}

// Two strips share the work of reading the inputs, which pays once every warp has one.
template <bool BACK>
__device__ __forceinline__ void dense(const Instruction& i, Team team, const Real* numbers) {
  const int warps = blockDim.x / WARP, strips = ceil_div(i.count, STRIP);
  const int share = strips > warps ? 2 : 1;
#pragma unroll 1
  for (int strip = team.thread / WARP * share; strip < strips; strip += warps * share) {
    if (share == 2 && strip + 1 < strips) make_strips<BACK, 2>(i, numbers, strip);
    else make_strips<BACK, 1>(i, numbers, strip);
  }
}

}  // namespace ck::whole
