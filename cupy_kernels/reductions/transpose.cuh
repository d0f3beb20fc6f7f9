// Reads and writes a tensor that is contiguous along y, not x, by way of shared memory.
#pragma once
#include "access.cuh"
#include "shared.cuh"

namespace ck {

// The tile lies in shared memory with y fastest. Each pack of columns is shifted, so that a warp
// meets 32 different banks from either side. The places of a thread's elements differ by constants.
__device__ __forceinline__ constexpr unsigned staged(unsigned x, unsigned y) {
  return x * TILE_Y + y + x / PACK * (THREADS_X < 32 ? 32 / THREADS_X : 1);
}

__device__ __forceinline__ Real& staged_element(int row, int column) {
  Real* first = dynamic_shared<Real>() + staged(local_x(0), local_y(0));
  return first[staged(column / PACK * THREADS_X * PACK + column % PACK, row * THREADS_Y)];
}

// On the tensor's side, threads take the tile in turns, each a run of RUN elements along y.
template <int RUN> struct Turn {
  static constexpr int COUNT = ceil_div(ROWS * COLUMNS, RUN);
  static constexpr unsigned RUNS = TILE_Y / RUN;
  // Usually a thread keeps its y and moves along x in equal steps, so its addresses do too.
  static constexpr bool REGULAR = THREADS % RUNS == 0;
  unsigned first_x, moved, y;

  __device__ __forceinline__ explicit Turn(int turn) {
    const unsigned number = threadIdx.x + (REGULAR ? 0 : turn * THREADS);
    first_x = number / RUNS;
    moved = REGULAR ? turn * (THREADS / RUNS) : 0;
    y = number % RUNS * RUN;
  }

  __device__ __forceinline__ bool in_tile() const {
    return ROWS * COLUMNS % RUN == 0 || first_x + moved < TILE_X;
  }
  __device__ __forceinline__ Real* shared() const {
    return dynamic_shared<Real>() + staged(first_x, y) + staged(moved, 0);
  }
  __device__ __forceinline__ bool in_tensor(const Tile& tile) const {
    const Index x = tile.origin[X] + Index(first_x + moved);
    return in_tile() && tile.holds(x, tile.origin[Y] + Index(y));
  }
  __device__ __forceinline__ Point point(const Tile& tile, unsigned along) const {
    return tile.point(tile.origin[X] + Index(first_x + along), tile.origin[Y] + Index(y));
  }
  template <Axes AXES, class T>
  __device__ __forceinline__ T* address(const Tile& tile, T* data, const Strides& strides) const {
    if constexpr (AXES & ALL_X) {
      return data + offset<AXES>(point(tile, 0), strides) + i64(strides.at[FLAT_X]) * int(moved);
    } else {
      return data + offset<AXES>(point(tile, moved), strides);
    }
  }
};

__device__ __forceinline__ bool is_whole(const Tile& tile) {
  return tile.holds(tile.origin[X] + TILE_X - 1, tile.origin[Y] + TILE_Y - 1);
}

// Calls move(turn, its number) for each turn that lies in the tensor. A guard costs more than the
// move that it guards, so tiles away from the edges go without.
template <int RUN, class Move>
__device__ __forceinline__ void for_each_turn(const Tile& tile, Move move) {
  if (is_whole(tile)) {
#pragma unroll
    for (int turn = 0; turn < Turn<RUN>::COUNT; ++turn) {
      if (Turn<RUN>(turn).in_tile()) move(Turn<RUN>(turn), turn);
    }
  } else {
#pragma unroll
    for (int turn = 0; turn < Turn<RUN>::COUNT; ++turn) {
      if (Turn<RUN>(turn).in_tensor(tile)) move(Turn<RUN>(turn), turn);
    }
  }
}

template <Axes AXES, int RUN, class T>
__device__ __forceinline__ auto read_transposed(const Tile& tile, const T* data,
                                                const Strides& strides) {
  Pack<T, RUN> runs[Turn<RUN>::COUNT] = {};
  for_each_turn<RUN>(tile, [&](const Turn<RUN>& at, int turn) {
    const T* from = at.template address<AXES>(tile, data, strides);
    runs[turn] = *reinterpret_cast<const Pack<T, RUN>*>(from);
  });
#pragma unroll
  for (int turn = 0; turn < Turn<RUN>::COUNT; ++turn) {
    const Turn<RUN> at(turn);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (at.in_tile()) at.shared()[i] = Real(runs[turn].item[i]);
    }
  }
  __syncthreads();
  Values<ROWS, COLUMNS> result;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      result.item[row][column] = staged_element(row, column);
    }
  }
  release_shared();
  return result;
}

// Where rows of the output do not start on a sector of 32 bytes, two tiles would each write a part
// of one, and memory would have to read it first: that costs up to a quarter of the speed. So tiles
// overlap by a sector, and each writes OWN_Y elements from the first boundary that it holds.
template <Axes AXES, int RUN, class T>
__device__ __forceinline__ void write_whole_sectors(const Tile& tile, T* data,
                                                    const Strides& strides) {
  static_assert(Turn<RUN>::REGULAR && OVERLAP * sizeof(T) >= 32);
  const auto to_boundary = [](const T* row) -> unsigned { return -u64(row) % 32 / sizeof(T); };
  const bool is_inside = tile.origin[Y] > 0 && is_whole(tile);
  if (is_inside && Turn<RUN>(0).y < OWN_Y) {
#pragma unroll
    for (int turn = 0; turn < Turn<RUN>::COUNT; ++turn) {
      const Turn<RUN> at(turn);
      T* to = at.template address<AXES>(tile, data, strides);
      const unsigned skip = to_boundary(to - at.y);
      if (at.in_tile()) store<RUN>(to + skip, at.shared() + skip);
    }
  } else if (!is_inside) {
#pragma unroll 4
    for (int turn = 0; turn < Turn<RUN>::COUNT; ++turn) {
      const Turn<RUN> at(turn);
      T* to = at.template address<AXES>(tile, data, strides);
      const unsigned skip = to_boundary(to - at.y);
      const bool is_own = (at.y >= skip || tile.origin[Y] == 0) && at.y < skip + OWN_Y;
      if (is_own && at.in_tensor(tile)) store<RUN>(to, at.shared());
    }
  }
}

template <Axes AXES, int RUN, class T, class Source>
__device__ __forceinline__ void write_transposed(const Tile& tile, T* data, const Strides& strides,
                                                 const Source& values) {
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      staged_element(row, column) = values.at(row, column);
    }
  }
  __syncthreads();
  if constexpr (OVERLAP > 0) {
    write_whole_sectors<AXES, RUN>(tile, data, strides);
  } else {
    for_each_turn<RUN>(tile, [&](const Turn<RUN>& at, int) {
      T* to = at.template address<AXES>(tile, data, strides);
      if (is_writer<AXES>(at.point(tile, at.moved))) store<RUN>(to, at.shared());
    });
  }
  release_shared();
}

}  // namespace ck
