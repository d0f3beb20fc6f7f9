// The gradients of a flow's weights and biases, from the tape that its backward kernel has left.
//
// The tape is [tile of 16 rows][column][row]. A block takes one patch of a weight matrix and every
// gridDim.y-th share of the tiles, and always adds them in the same order.
// Defines: REAL and TENSOR_CORES.
using Real = REAL;
#include "../mma.cuh"
#include "pack.cuh"

using namespace ck;

constexpr int ROWS = 16, PATCH = 32, WARPS = 4;

// From these columns of the tape on lie the gradients of `outputs` units, and `inputs` values. A
// column of ones follows the values, whose weight is the bias.
struct alignas(16) Patch {
  int grads, outputs, values, inputs;
};

// Four rows of a column of the patch's gradients, or of its values.
__device__ __forceinline__ void read_grads(const Real* tile, Patch patch, int n, Real (&to)[4]) {
  to[0] = to[1] = to[2] = to[3] = 0;
  if (n < patch.outputs) load<4>(tile + (patch.grads + n) * ROWS, to);
}
__device__ __forceinline__ void read_values(const Real* tile, Patch patch, int k, Real (&to)[4]) {
  to[0] = to[1] = to[2] = to[3] = 1;
  if (k < patch.inputs) load<4>(tile + (patch.values + k) * ROWS, to);
}

#if TENSOR_CORES
// The sum runs over rows, in any order: so a lane takes four that lie side by side.
__device__ __forceinline__ void add_tile(const float* tile, Patch patch, float (&sums)[8][4]) {
  const int g = threadIdx.x % WARP / 4;
  tile += threadIdx.x % 4 * 4;
  float grads[4][4], values[4][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    read_grads(tile, patch, g + 8 * i, grads[i]);
    read_values(tile, patch, g + 8 * i, values[i]);
  }
#pragma unroll
  for (int r = 0; r < 4; r += 2) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const float *upper = grads[2 * m], *lower = grads[2 * m + 1];
      const auto a = mma::Tf32::A::of({upper[r], lower[r], upper[r + 1], lower[r + 1]});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto b = mma::Tf32::B::decode(values[i][r], values[i][r + 1]);
        mma::Tf32::add_product(a, b, sums[4 * m + i]);
      }
    }
  }
}

// Where sums[i][d] lies in the patch.
__device__ __forceinline__ int2 position(int i, int d) {
  const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
  return {i / 4 * 16 + d / 2 * 8 + g, i % 4 * 8 + 2 * t + d % 2};
}
#else
__device__ __forceinline__ int2 position(int i, int d) {
  return {4 * i + d, int(threadIdx.x % WARP)};
}

__device__ __forceinline__ void add_tile(const Real* tile, Patch patch, Real (&sums)[8][4]) {
#pragma unroll 1
  for (int row = 0; row < ROWS; row += 4) {
    Real g[4], v[4];
    read_values(tile + row, patch, threadIdx.x % WARP, v);
#pragma unroll
    for (int n = 0; n < PATCH; ++n) {
      read_grads(tile + row, patch, n, g);
      sums[n / 4][n % 4] += g[0] * v[0] + g[1] * v[1] + g[2] * v[2] + g[3] * v[3];
    }
  }
}
#endif

// `places` has for each element of each patch its place among the `size` gradients, or -1. Each
// share adds to its own row of `gradients`.
extern "C" __global__ __launch_bounds__(WARPS * WARP) void whole_flow_weights(
    const Real* __restrict__ tape, int tiles, int tape_columns, const int* __restrict__ patches,
    const int* __restrict__ places, Real* gradients, i64 size) {
  __shared__ Real shares[WARPS][PATCH][PATCH + 1];
  const Patch patch = reinterpret_cast<const Patch*>(patches)[blockIdx.x];
  const int warp = threadIdx.x / WARP;
  Real sums[8][4] = {};
  for (int tile = blockIdx.y * WARPS + warp; tile < tiles; tile += gridDim.y * WARPS) {
    add_tile(tape + i64(tile) * tape_columns * ROWS, patch, sums);
  }
#pragma unroll
  for (int i = 0; i < PATCH; ++i) {
    const int2 at = position(i / 4, i % 4);
    shares[warp][at.x][at.y] = sums[i / 4][i % 4];
  }
  __syncthreads();

  constexpr int EACH = PATCH / WARPS;
  const int k = threadIdx.x % WARP;
  gradients += blockIdx.y * size;
  int place[EACH];
  Real total[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    place[i] = places[(i64(blockIdx.x) * PATCH + warp * EACH + i) * PATCH + k];
    total[i] = place[i] < 0 ? Real(0) : gradients[place[i]];
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
#pragma unroll
    for (int other = 0; other < WARPS; ++other) total[i] += shares[other][warp * EACH + i][k];
    if (place[i] >= 0) gradients[place[i]] = total[i];
  }
}
