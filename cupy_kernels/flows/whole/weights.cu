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

// Each `add_tiles` takes `count` tiles that lie `stride` apart.
#if TENSOR_CORES
// The sum runs over rows, in any order: so a lane takes four that lie side by side.
// It makes STRIPS strips of 8 inputs.
template <int STRIPS>
__device__ __forceinline__ void add_strips(const float* tile, int count, i64 stride, Patch patch,
                                           float (&sums)[8][4]) {
  const int lane = threadIdx.x % WARP, g = lane / 4;
  const float* next_grads = tile + (patch.grads * ROWS + 4 * lane);
  const float* next_values = tile + (patch.values * ROWS + 4 * lane);
  float grads[4][4] = {}, values[4][4];
#pragma unroll
  for (int i = 0; i < 16; ++i) values[i / 4][i % 4] = 1;
  // A tile is read at the end of the turn before, so that all its loads are under way at once.
  const auto read = [&] {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (count > 0 && g + 8 * i < patch.outputs) load<4>(next_grads + 8 * i * ROWS, grads[i]);
      if (i >= STRIPS) continue;
      if (count > 0 && g + 8 * i < patch.inputs) load<4>(next_values + 8 * i * ROWS, values[i]);
    }
    next_grads += stride;
    next_values += stride;
  };
#pragma unroll 1
  for (read(); count-- > 0; read()) {
#pragma unroll
    for (int r = 0; r < 4; r += 2) {
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const float *upper = grads[2 * m], *lower = grads[2 * m + 1];
        const auto a = mma::Tf32::A::of({upper[r], lower[r], upper[r + 1], lower[r + 1]});
#pragma unroll
        for (int i = 0; i < STRIPS; ++i) {
          const auto b = mma::Tf32::B::decode(values[i][r], values[i][r + 1]);
          mma::Tf32::add_product(a, b, sums[4 * m + i]);
        }
      }
    }
  }
}

// Many patches hold little but biases.
__device__ __forceinline__ void add_tiles(const float* tile, int count, i64 stride, Patch patch,
                                          float (&sums)[8][4]) {
  if (patch.inputs < 8) add_strips<1>(tile, count, stride, patch, sums);
  else add_strips<4>(tile, count, stride, patch, sums);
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

__device__ __forceinline__ void add_tiles(const Real* tile, int count, i64 stride, Patch patch,
                                          Real (&sums)[8][4]) {
  const int k = threadIdx.x % WARP;
#pragma unroll 1
  for (int quarter = 0; quarter < 4 * count; ++quarter) {
    const Real* rows = tile + quarter / 4 * stride + quarter % 4 * 4;
    Real v[4] = {1, 1, 1, 1};
    if (k < patch.inputs) load<4>(rows + (patch.values + k) * ROWS, v);
#pragma unroll
    for (int n = 0; n < PATCH; ++n) {
      Real g[4] = {};
      if (n < patch.outputs) load<4>(rows + (patch.grads + n) * ROWS, g);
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
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  Real sums[8][4] = {};
  const int first = blockIdx.y * WARPS + warp, all_warps = gridDim.y * WARPS;
  const i64 tile_size = i64(tape_columns) * ROWS;
  add_tiles(tape + first * tile_size, ceil_div(tiles - first, all_warps), all_warps * tile_size,
            patch, sums);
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
