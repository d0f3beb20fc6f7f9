// Moves values between memory and threads. AXES is the set of axes along which a tensor varies.
#pragma once
#include "pack.cuh"
#include "shared.cuh"
#include "values.cuh"

namespace ck {

// How the PACK elements of a pack lie in memory.
enum Access {
  PACKED,     // side by side and aligned: one access
  REPEATED,   // all at one address
  SCATTERED,  // anywhere
};

template <unsigned AXES>
__device__ __forceinline__ Index offset(const Point& point, const Strides& strides) {
  // Slowest first, so that a thread's elements share the leading part of the sum.
  Index sum = 0;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) {
    if (AXES >> axis & 1) sum += point.at[axis] * strides.at[axis];
  }
  return sum;
}

// `place` is a Tile, or one tap of a window over it.
template <unsigned AXES, Access ACCESS, class Place, class T>
__device__ __forceinline__ auto read(const Place& place, const T* data, const Strides& strides) {
  using Result = ValuesOver<AXES>;
  constexpr int RUN = Result::WIDTH == 1 || ACCESS == SCATTERED ? 1 : PACK;
  Result result;
#pragma unroll
  for (int row = 0; row < Result::HEIGHT; ++row) {
#pragma unroll
    for (int column = 0; column < Result::WIDTH; column += RUN) {
      const T* from = data + offset<AXES>(place.source(row, column), strides);
      Real* to = &result.item[row][column];
      if constexpr (ACCESS == PACKED) {
        load<RUN>(from, to);
      } else {
#pragma unroll
        for (int i = 0; i < RUN; ++i) to[i] = Real(*from);
      }
    }
  }
  return result;
}

// Each element's offset under `strides`, as a number. It tells which of tied elements is first.
template <unsigned AXES>
__device__ __forceinline__ auto position(const Tile& tile, const Strides& strides) {
  using Result = ValuesOver<AXES>;
  Result result;
#pragma unroll
  for (int row = 0; row < Result::HEIGHT; ++row) {
#pragma unroll
    for (int column = 0; column < Result::WIDTH; ++column) {
      result.item[row][column] = Real(offset<AXES>(tile.source(row, column), strides));
    }
  }
  return result;
}

// Many threads hold an element that is constant along some axes. The one at their start writes it.
template <unsigned AXES> __device__ __forceinline__ bool is_writer(const Point& point) {
  bool first = true;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    if (!(AXES >> axis & 1)) first = first && point.at[axis] == 0;
  }
  return first;
}

template <unsigned AXES, Access ACCESS, class T, class Source>
__device__ __forceinline__ void write(const Tile& tile, T* data, const Strides& strides,
                                      const Source& values) {
  using Shape = ValuesOver<AXES>;
  constexpr int RUN = Shape::WIDTH > 1 && ACCESS == PACKED ? PACK : 1;
#pragma unroll
  for (int row = 0; row < Shape::HEIGHT; ++row) {
#pragma unroll
    for (int column = 0; column < Shape::WIDTH; column += RUN) {
      const Point point = tile.point(tile.x(column), tile.y(row));
      Real run[RUN];
#pragma unroll
      for (int i = 0; i < RUN; ++i) run[i] = values.at(row, column + i);
      if (tile.holds(tile.x(column), tile.y(row)) && is_writer<AXES>(point)) {
        store<RUN>(data + offset<AXES>(point, strides), run);
      }
    }
  }
}

// A tensor that is contiguous along y goes through shared memory, where the tile lies with y
// fastest. Each pack of columns is shifted so that a warp meets 32 different banks either way.
__device__ __forceinline__ Real& staged(unsigned x, unsigned y) {
  constexpr int SHIFT = THREADS_X < 32 ? 32 / THREADS_X : 1;
  return dynamic_shared<Real>()[x * TILE_Y + y + x / PACK * SHIFT];
}

// On the far side of shared memory, threads take the tile in runs of RUN elements along y.
template <int RUN> struct Turn {
  static constexpr int COUNT = ceil_div(ROWS * COLUMNS, RUN);
  unsigned x, y;

  __device__ __forceinline__ explicit Turn(int turn) {
    constexpr unsigned RUNS = TILE_Y / RUN;
    if constexpr (THREADS % RUNS == 0) {
      x = turn * (THREADS / RUNS) + threadIdx.x / RUNS;
      y = threadIdx.x % RUNS * RUN;
    } else {
      x = (turn * THREADS + threadIdx.x) / RUNS;
      y = (turn * THREADS + threadIdx.x) % RUNS * RUN;
    }
  }
  __device__ __forceinline__ bool in_tile() const { return ROWS * COLUMNS % RUN == 0 || x < TILE_X; }
};

template <unsigned AXES, int RUN, class T>
__device__ __forceinline__ auto read_transposed(const Tile& tile, const T* data,
                                                const Strides& strides) {
  Real runs[Turn<RUN>::COUNT][RUN];
#pragma unroll
  for (int turn = 0; turn < Turn<RUN>::COUNT; ++turn) {
    const Turn<RUN> at(turn);
    const Index x = min(tile.origin[X] + Index(at.x), tile.space.extent[X] - 1);
    const Index y = min(tile.origin[Y] + Index(at.y), tile.space.extent[Y] - RUN);
    load<RUN>(data + offset<AXES>(tile.point(x, y), strides), runs[turn]);
  }
  __syncthreads();  // Shared memory may still be in use.
#pragma unroll
  for (int turn = 0; turn < Turn<RUN>::COUNT; ++turn) {
    const Turn<RUN> at(turn);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (at.in_tile()) staged(at.x, at.y + i) = runs[turn][i];
    }
  }
  __syncthreads();
  Values<ROWS, COLUMNS> result;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      result.item[row][column] = staged(local_x(column), local_y(row));
    }
  }
  return result;
}

template <unsigned AXES, int RUN, class T, class Source>
__device__ __forceinline__ void write_transposed(const Tile& tile, T* data, const Strides& strides,
                                                 const Source& values) {
  __syncthreads();  // Shared memory may still be in use.
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      staged(local_x(column), local_y(row)) = values.at(row, column);
    }
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < Turn<RUN>::COUNT; ++turn) {
    const Turn<RUN> at(turn);
    if (!at.in_tile()) break;
    const Index x = tile.origin[X] + Index(at.x), y = tile.origin[Y] + Index(at.y);
    const Point point = tile.point(x, y);
    Real run[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) run[i] = staged(at.x, at.y + i);
    if (tile.holds(x, y) && is_writer<AXES>(point)) {
      store<RUN>(data + offset<AXES>(point, strides), run);
    }
  }
}

// Adds one for the whole launch, as batch norm's num_batches_tracked needs.
__device__ __forceinline__ void count_launch(i64* counter) {
  if (blockIdx.x == 0 && threadIdx.x == 0) ++*counter;
}

}  // namespace ck
