// The product of a tile's columns with a weight matrix, which comes straight from the caches.
//
// A warp makes up to four strips of 8 columns. Lane 4 g + t ends with rows 2 g and 2 g + 1 of
// columns t and t + 4. The weights lie as [strip][slab of 16 inputs][lane][4], in the order in which
// the tensor cores take them (`_fragments` in instructions.py). The biases lie at `table`, just
// after the activation's number.
#pragma once
#include "../mma.cuh"
#include "activations.cuh"
#include "tile.cuh"

namespace ck::whole {

constexpr int STRIP = 8, SLAB = 16, FRAGMENT = STRIP * SLAB;

// Each `multiply` calls wait() once, before it reads any input from `early` on. That is a multiple
// of two slabs.
#if TENSOR_CORES
// Starts to load a slab of each strip, here and now. To save registers, the compiler would move a
// load of read-only memory down to its use, and the warp would wait out the whole delay.
template <int STRIPS>
__device__ __forceinline__ void fetch_slab(const float* weights, int pitch, float (&b)[STRIPS][4]) {
#ifdef CK_EMULATOR
  for (int s = 0; s < STRIPS; ++s) load<4>(weights + s * pitch, b[s]);
#else
#pragma unroll
  for (int s = 0; s < STRIPS; ++s) {
    asm volatile("ld.global.ca.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(b[s][0]), "=f"(b[s][1]), "=f"(b[s][2]), "=f"(b[s][3])
                 : "l"(weights + s * pitch)
                 : "memory");
  }
  __syncwarp();  // Keeps these loads above those from shared memory.
#endif
}

// Adds a slab, of which this lane has inputs only if they lie fewer than `left` past its first.
// refill() may replace the weights `b`.
template <int STRIPS, int SUMS, class Refill>
__device__ __forceinline__ void add_slab(const float* inputs, int left, const float (&b)[STRIPS][4],
                                         float (&large)[STRIPS][4], float (&small)[SUMS][4],
                                         Refill refill) {
  mma::Tf32::B weights[STRIPS][2];
#pragma unroll
  for (int n = 0; n < 2 * STRIPS; ++n) {
    weights[n / 2][n % 2] = mma::Tf32::B::decode(b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
  }
  refill();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float a[4] = {};
    if (8 * half < left) load<2>(inputs + 8 * half * ROWS, a);
    if (8 * half + 4 < left) load<2>(inputs + (8 * half + 4) * ROWS, a + 2);
    const auto parts = mma::Tf32::A::of(a);
#pragma unroll
    for (int s = 0; s < STRIPS; ++s) {
      // One strip alternates between two sums, so that a step need not await the last.
      mma::Tf32::add_product(parts, weights[s][half], large[s], small[STRIPS == 1 ? half : s]);
    }
  }
}

// The weights are asked for two slabs ahead of their use, which hides the L2 cache's delay. Four
// strips have registers for one slab only, which takes as long; they are never part of a relay.
template <int STRIPS, class Wait>
__device__ __forceinline__ void multiply(const Instruction& i, Team warp, const float* weights,
                                         int pitch, float* sums, int early, Wait wait) {
  constexpr int AHEAD = STRIPS == 4 ? 1 : 2;
  const int t = warp.lane % 4;
  const float* inputs = cell(warp.cells, i.in + t, warp.lane / 4 * 2);
  float large[STRIPS][4] = {}, small[STRIPS + STRIPS % 2][4] = {}, b[AHEAD][STRIPS][4];
  const auto fetch = [&](int slab) {
    fetch_slab(weights + slab * FRAGMENT, pitch, b[slab % AHEAD]);
  };
  const auto add = [&](int slab, int left, auto refill) {
    add_slab(inputs + slab * SLAB * ROWS, left, b[slab], large, small, refill);
  };
  weights += 4 * warp.lane;
#pragma unroll
  for (int slab = 0; slab < AHEAD; ++slab) fetch(slab);  // Past the end lie numbers that go unused.
  int left = i.depth;
#pragma unroll 1
  for (; left > AHEAD * SLAB; left -= AHEAD * SLAB) {
    if (i.depth - left == early) wait();
#pragma unroll
    for (int slab = 0; slab < AHEAD; ++slab) add(slab, SLAB, [&] { fetch(slab + AHEAD); });
    inputs += AHEAD * SLAB * ROWS;
    weights += AHEAD * FRAGMENT;
  }
  if (i.depth - left == early) wait();
  if (AHEAD == 2 && left > SLAB) {
    add(0, SLAB, [] {});
    add(AHEAD - 1, left - SLAB - t, [] {});
  } else if (left > 0) {
    add(0, left - t, [] {});
  }
#pragma unroll
  for (int n = 0; n < 4 * STRIPS; ++n) {
    const int s = n / 4, d = n % 2 * 2 + n % 4 / 2;
    const float high = large[s][d], low = STRIPS == 1 ? small[0][d] + small[1][d] : small[s][d];
    sums[n] = isinf(high) ? high : high + low;
  }
}
#else
template <int STRIPS, class Wait>
__device__ __forceinline__ void multiply(const Instruction& i, Team warp, const Real* weights,
                                         int pitch, Real* sums, int early, Wait wait) {
  weights += warp.lane % 4 * 32;
  if (i.depth == 0) wait();
#pragma unroll 1
  for (int first = 0; first < i.depth; first += SLAB, weights += FRAGMENT) {
    if (first == early) wait();
    Real partial[4 * STRIPS] = {};  // A short sum rounds less.
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      Real b[2 * STRIPS][4];
#pragma unroll
      for (int n = 0; n < 2 * STRIPS; ++n) {
        load<4>(weights + n / 2 * pitch + n % 2 * 16 + 4 * t, b[n]);
      }
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int k = first + t + 4 * quarter;
        Real a[2] = {};
        if (k < i.depth) load<2>(cell(warp.cells, i.in + k, warp.lane / 4 * 2), a);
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
template <bool BACK, int STRIPS, class Wait>
__device__ __forceinline__ void make_strips(const Instruction& i, Team warp, const Real* weights,
                                            int strip, int early, Wait wait) {
  const unsigned row = warp.lane / 4 * 2;
  const int first = strip * STRIP + warp.lane % 4;
  const int pitch = ((i.depth + SLAB - 1) & -SLAB) * STRIP;
  const Real* biases = weights + (i.table + first);
  const Real number = weights[i.table - 1];
  Real bias[2 * STRIPS], sums[4 * STRIPS] = {};
#pragma unroll
  for (int n = 0; n < 2 * STRIPS; ++n) bias[n] = BACK ? Real(0) : biases[4 * n];
  multiply<STRIPS>(i, warp, weights + (i.numbers + strip * pitch), pitch, sums, early, wait);

  Real* out = cell(warp.cells, i.out + first, row);
  const Real* others = cell(warp.cells, i.other + first, row);
#pragma unroll
  for (int n = 0; n < 2 * STRIPS; ++n) {
    Real other[2] = {}, earlier[2] = {};
    const bool exists = first + 4 * n < i.count;
    if (exists && i.other != NONE) load<2>(others + 4 * n * ROWS, other);
    if (exists && BACK) load<2>(out + 4 * n * ROWS, earlier);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Real& sum = sums[2 * n + r];
      sum = BACK ? earlier[r] + through_result(i.function, number, sum, other[r])
                 : sum + (bias[n] + other[r]);
    }
  }
  if constexpr (!BACK) activate(i.function, number, sums);
#pragma unroll
  for (int n = 0; n < 2 * STRIPS; ++n) {
    if (first + 4 * n < i.count) store<2>(out + 4 * n * ROWS, sums + 2 * n);
  }
}

// A warp's strips share the work of reading the inputs, which pays while every warp has some. Only
// a WIDE kernel has the registers for four.
template <bool BACK>
__device__ __forceinline__ void dense(const Instruction& i, Team block, const Real* weights) {
  const int warps = block.warps, strips = ceil_div(unsigned(i.count), STRIP);
  const int share = WIDE && strips > 3 * warps ? 4 : strips > warps ? 2 : 1;
  int strip = block.warp * share;
#pragma unroll 1
  while (strip < strips) {
    const int own = min(share, strips - strip);
    if (WIDE && own == 4) make_strips<BACK, WIDE ? 4 : 1>(i, block, weights, strip, 0, [] {});
    else if (own >= 2) make_strips<BACK, 2>(i, block, weights, strip, 0, [] {});
    else make_strips<BACK, 1>(i, block, weights, strip, 0, [] {});
    strip += WIDE && own == 3 ? 2 : warps * share;
  }
}

// In a relay, a product has at most two strips.
template <class Wait>
__device__ __forceinline__ void dense(const Instruction& i, Team warp, const Real* weights,
                                      Wait wait) {
  if (i.count <= STRIP) make_strips<false, 1>(i, warp, weights, 0, i.flags * 2 * SLAB, wait);
  else make_strips<false, 2>(i, warp, weights, 0, i.flags * 2 * SLAB, wait);
}

}  // namespace ck::whole
