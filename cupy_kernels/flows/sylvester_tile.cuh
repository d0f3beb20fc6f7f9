// Small matrix products over a tile of samples in shared memory.
//
//   BLOCK         threads per block
//   DIM, PADDED   features, and those rounded up to a multiple of 4
//   ROWS_EACH     rows in a thread's patch of the tile, which is 4 features wide
//   SLICES        parts into which a sum over the tile's rows is cut, to give every thread work
#pragma once
#include "pack.cuh"
#include "sylvester_folded.cuh"

using ck::i64;
using Stored = STORAGE;
using Real = ck::Compute<Stored>;

constexpr int FEATURES_EACH = 4;
constexpr int ACROSS = PADDED / FEATURES_EACH;  // Threads that share a row.
constexpr int DOWN = BLOCK / ACROSS;
constexpr int TILE_ROWS = DOWN * ROWS_EACH;
// An odd number of packs per row puts neighbouring rows in different banks.
constexpr int PITCH = (PADDED / 4 | 1) * 4;
static_assert(ACROSS * FEATURES_EACH == PADDED && ACROSS * DOWN == BLOCK);

using Tile = Real[TILE_ROWS][PITCH];

// A thread's place in a grid of COLUMNS by ROWS. A 128-bit load from shared memory takes half the
// time if the lanes ask for the same address in pairs. So each four lanes form a 2 x 2 square,
// which pairs them both in loads by row and in loads by column.
template <int COLUMNS, int ROWS> struct Place {
  int column, row;

  __device__ __forceinline__ explicit Place(unsigned index) {
    constexpr unsigned HEIGHT = ROWS % 2 == 0 ? 2 : 1;
    constexpr unsigned GAP = ROWS % 8 == 0 ? 4 : 1;  // Rows 4 apart are stored in different banks.
    const unsigned pair = index / (HEIGHT * COLUMNS);
    column = index / HEIGHT % COLUMNS;
    row = (pair / GAP * HEIGHT + index % HEIGHT) * GAP + pair % GAP;
  }
};

__device__ __forceinline__ Place<ACROSS, DOWN> place() { return Place<ACROSS, DOWN>(threadIdx.x); }

// The tile's row and feature at which this thread's patch has its i-th row and j-th column.
__device__ __forceinline__ int row_at(int i) { return i * DOWN + place().row; }
__device__ __forceinline__ int feature_at(int j) {
  return place().column * FEATURES_EACH + j;
}

// Call body(i, j) for every STEP-th column of every row of a patch.
template <int STEP = 1, class Body> __device__ __forceinline__ void over_patch(Body body) {
#pragma unroll
  for (int i = 0; i < ROWS_EACH; ++i) {
#pragma unroll
    for (int j = 0; j < FEATURES_EACH; j += STEP) body(i, j);
  }
}

// This thread's columns of one row of PADDED numbers.
struct Columns {
  Real at[FEATURES_EACH];

  __device__ __forceinline__ explicit Columns(const Real* row) {
    ck::load<4>(row + feature_at(0), at);
  }
};

// This thread's part of a tile, in registers.
struct Patch {
  Real at[ROWS_EACH][FEATURES_EACH];

  static constexpr int ACCESS = DIM % 4 == 0 ? 4 : DIM % 2 == 0 ? 2 : 1;

  // From the first `rows` rows of a (rows, DIM) array. The rest of the tile is zero.
  template <class T> __device__ __forceinline__ static Patch load(const T* from, int rows) {
    Patch patch = {};
    over_patch<ACCESS>([&](int i, int j) {
      if (row_at(i) < rows && (DIM == PADDED || feature_at(j) < DIM)) {
        ck::load<ACCESS>(from + row_at(i) * DIM + feature_at(j), patch.at[i] + j);
      }
    });
    return patch;
  }

  template <class T> __device__ __forceinline__ void store(T* to, int rows) const {
    over_patch<ACCESS>([&](int i, int j) {
      if (row_at(i) < rows && (DIM == PADDED || feature_at(j) < DIM)) {
        ck::store<ACCESS>(to + row_at(i) * DIM + feature_at(j), at[i] + j);
      }
    });
  }

  __device__ __forceinline__ void get(const Tile& tile) {
    over_patch<4>([&](int i, int j) { ck::load<4>(tile[row_at(i)] + feature_at(j), at[i] + j); });
  }

  __device__ __forceinline__ void put(Tile& tile) const {
    over_patch<4>([&](int i, int j) { ck::store<4>(tile[row_at(i)] + feature_at(j), at[i] + j); });
  }

  __device__ __forceinline__ void add(Real factor, const Patch& other) {
    over_patch([&](int i, int j) { at[i][j] += factor * other.at[i][j]; });
  }
};

// This thread's patch of tile @ matrix.
__device__ __forceinline__ Patch product(const Tile& tile, const Matrix& matrix) {
  Patch sum = {};
#pragma unroll 2
  for (int first = 0; first < PADDED; first += 4) {
    Real left[ROWS_EACH][4];
#pragma unroll
    for (int i = 0; i < ROWS_EACH; ++i) ck::load<4>(tile[row_at(i)] + first, left[i]);
#pragma unroll
    for (int k = 0; k < (DIM < 4 ? DIM : 4); ++k) {
      const Columns right(matrix[first + k]);
      over_patch([&](int i, int j) { sum.at[i][j] += left[i][k] * right.at[j]; });
    }
  }
  return sum;
}

constexpr int OUTER_TASKS = ACROSS * ACROSS;

// Add one 4 x 4 block of left^T @ right, summed over one slice of the rows, to `total`. `task` is
// under OUTER_TASKS and picks the block. A `fresh` total holds nothing yet.
__device__ __forceinline__ void add_outer_product(const Tile& left, const Tile& right, int task,
                                                  int slice, bool fresh, Matrix& total) {
  const Place<ACROSS, ACROSS> block(task);
  const int unit = 4 * block.row, feature = 4 * block.column;

  // Read early, so that the sum hides the wait.
  Real before[4][4] = {}, sum[4][4] = {};
  if (!fresh) {
#pragma unroll
    for (int i = 0; i < 4; ++i) ck::load<4>(total[unit + i] + feature, before[i]);
  }
#pragma unroll 8
  for (int turn = 0; turn < TILE_ROWS / SLICES; ++turn) {
    const int row = turn * SLICES + slice;
    Real a[4], b[4];
    ck::load<4>(left[row] + unit, a);
    ck::load<4>(right[row] + feature, b);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[i][j] += a[i] * b[j];
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) sum[i][j] += before[i][j];
    ck::store<4>(total[unit + i] + feature, sum[i]);
  }
}
