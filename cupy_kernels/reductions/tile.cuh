// Which elements a thread owns.
//
// A kernel's axes, fastest first, fall into three groups. The INNER and the OUTER axes are each
// flattened, to x and y, and a block covers a tile of that plane; the other axes are constant within
// a block. A thread holds ROWS x COLUMNS elements of the tile, in packs of PACK neighbours along x.
//
// With STRIPS, a thread's rows are neighbours along the first outer axis, so that windows which slide
// there share their work. y then counts that axis as if it were filled up to whole strips.
//
// The including file first defines Real, Index and the constants that tiling.py chose. Sizes and
// strides come at run time, so one kernel serves every shape with the same structure.
#pragma once
#include "numbers.cuh"

namespace ck {

constexpr int RANK = INNER_RANK + OUTER_RANK + BLOCK_RANK;
constexpr int THREADS = THREADS_X * THREADS_Y;
constexpr int TILE_X = THREADS_X * COLUMNS;
constexpr int TILE_Y = THREADS_Y * ROWS;
// A tile's last OVERLAP rows are also the first of the next. transpose.cuh says why.
constexpr int OWN_Y = TILE_Y - OVERLAP;

// A tensor with one stride for a whole group is indexed by x or y itself, which saves dividing.
constexpr int FLAT_X = RANK, FLAT_Y = RANK + 1;

// A set of axes has bit i set for axis i.
using Axes = u64;
constexpr Axes NO_AXES = 0;
constexpr Axes ALL_X = Axes(1) << FLAT_X, ALL_Y = Axes(1) << FLAT_Y;
// Beside INNER_0, it promises a stride of one there.
constexpr Axes UNIT_STRIDE = ALL_Y << 1;
constexpr Axes INNER_AXES = ((Axes(1) << INNER_RANK) - 1) | ALL_X;
constexpr Axes OUTER_AXES = (((Axes(1) << OUTER_RANK) - 1) << INNER_RANK) | ALL_Y;

enum Along { X, Y };

// Of a number that is not negative. An unsigned division by a constant is shorter.
__device__ __forceinline__ Index quotient(Index number, int constant) {
  return sizeof(Index) == 4 ? Index(unsigned(number) / constant) : Index(u64(number) / constant);
}

// Division as a multiplication and a shift (Granlund and Montgomery), of non-negative numbers.
struct Divisor {
  Index size, magic, shift;

  // Returns number % size, and leaves number / size.
  __device__ __forceinline__ Index split(Index& number) const {
    const Index high = sizeof(Index) == 4 ? Index(__umulhi(unsigned(number), unsigned(magic)))
                                          : Index(__umul64hi(u64(number), u64(magic)));
    const Index quotient = sizeof(Index) == 4 ? Index((unsigned(high) + unsigned(number)) >> shift)
                                              : Index((u64(high) + u64(number)) >> shift);
    const Index remainder = number - quotient * size;
    number = quotient;
    return remainder;
  }
};

struct Space {
  Divisor axis[RANK];
  Divisor tiles[2];  // How many blocks lie side by side along x and along y.
  Divisor strips;    // How many lie along the first outer axis.
  Index extent[2];
  Index sweep;      // How far one block walks along the group that it loops over, if any.
  Index backwards;  // Whether to start at the end, which the previous kernel left in the L2 cache.
};

// One number for each axis, then for x and y.
struct Point {
  Index at[RANK + 2];
};
using Strides = Point;

__device__ __forceinline__ int thread_x() { return threadIdx.x % THREADS_X; }
__device__ __forceinline__ int thread_y() { return threadIdx.x / THREADS_X; }

// Where in the tile a thread's column or row lies. Neighbouring threads hold neighbouring packs.
__device__ __forceinline__ int local_x(int column) {
  return (column / PACK * THREADS_X + thread_x()) * PACK + column % PACK;
}
__device__ __forceinline__ int local_y(int row) {
  return STRIPS ? thread_y() * ROWS + row : row * THREADS_Y + thread_y();
}

// Ends one use of shared memory, if the kernel has another: the next may overwrite it at once.
__device__ __forceinline__ void release_shared() {
  if constexpr (REUSES_SHARED) __syncthreads();
}

struct Tile {
  // A copy: in a loop, the compiler would take each reading of an argument for a new value.
  const Space space;
  Index origin[2];
  Point block;  // Only the axes of the block group are set.

  __device__ __forceinline__ explicit Tile(const Space& space) : space(space), block() {
    Index number = space.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    origin[X] = space.tiles[X].split(number) * TILE_X;
    origin[Y] = space.tiles[Y].split(number) * OWN_Y;
    unflatten<INNER_RANK + OUTER_RANK, BLOCK_RANK>(number, block);
  }

  template <int FIRST, int COUNT>
  __device__ __forceinline__ void unflatten(Index number, Point& point) const {
#pragma unroll
    for (int axis = FIRST; axis < FIRST + COUNT - 1; ++axis) {
      point.at[axis] = space.axis[axis].split(number);
    }
    point.at[FIRST + COUNT - 1] = number;
  }

  __device__ __forceinline__ Point point(Index x, Index y) const {
    Point result = block;
    result.at[FLAT_X] = x;
    result.at[FLAT_Y] = y;
    unflatten<0, INNER_RANK>(x, result);
    unflatten<INNER_RANK, OUTER_RANK>(y, result);
    return result;
  }

  __device__ __forceinline__ Index x(int column) const { return origin[X] + local_x(column); }
  __device__ __forceinline__ Index y(int row) const { return origin[Y] + local_y(row); }

  __device__ __forceinline__ bool holds(Index x, Index y) const {
    return x < space.extent[X] && y < space.extent[Y];
  }

  // The point of a thread's element. One past the edge repeats the last pack or row, so that loads
  // need no branch; stores and reductions leave such elements out.
  __device__ __forceinline__ Point source(int row, int column) const {
    const Index x = pack_start(column) + column % PACK;
    if constexpr (!STRIPS) return point(x, min(y(row), space.extent[Y] - 1));
    Point result = point(x, 0);
    const Strip own = strip();
    const Index size = space.axis[INNER_RANK].size, at = own.number * ROWS + row;
    result.at[INNER_RANK] = WHOLE_STRIPS ? at : min(at, size - 1);
    result.at[FLAT_Y] = own.line * size + result.at[INNER_RANK];
    if constexpr (OUTER_RANK > 1) unflatten<INNER_RANK + 1, OUTER_RANK - 1>(own.line, result);
    return result;
  }

  // Whether a thread's element lies inside the tensor, and the point to store it at if so.
  __device__ __forceinline__ bool has(int row, int column) const {
    if constexpr (!STRIPS) return holds(x(column), y(row));
    return holds(x(column), y(0)) && (WHOLE_STRIPS || row < rows_in_strip());
  }
  __device__ __forceinline__ Point target(int row, int column) const {
    if constexpr (!STRIPS) return point(x(column), y(row));
    Point result = source(0, column);
    result.at[INNER_RANK] += row;
    result.at[FLAT_Y] += row;
    return result;
  }

  // A thread's elements lie along an axis in runs of this many neighbours, from a multiple of it.
  __host__ __device__ static constexpr int run_along(int axis) {
    return STRIPS && axis == INNER_RANK ? ROWS : INNER_RANK == 1 && axis == 0 ? PACK : 1;
  }
  template <int AXIS> __device__ __forceinline__ Index runs_before(int row, int column) const {
    if constexpr (STRIPS && AXIS == INNER_RANK) return strip().number;
    return quotient(source(row, column - column % run_along(AXIS)).at[AXIS], run_along(AXIS));
  }

  // How many of this thread's columns or rows lie inside the tensor. They are its first ones.
  template <Along ALONG> __device__ __forceinline__ int count() const {
    if constexpr (STRIPS && ALONG == Y) return y(0) < space.extent[Y] ? rows_in_strip() : 0;
    constexpr int STEP = ALONG == X ? THREADS_X * PACK : THREADS_Y;
    constexpr int TILE = ALONG == X ? TILE_X : TILE_Y;
    const Index left = space.extent[ALONG] - (ALONG == X ? x(0) : y(0));
    const unsigned inside = unsigned(max(Index(0), min(left, Index(TILE))));
    return int((inside + STEP - 1) / STEP) * (ALONG == X ? PACK : 1);
  }

 private:
  struct Strip {
    Index line, number;  // Which line along the first outer axis, and which strip of that.
  };

  __device__ __forceinline__ Index pack_start(int column) const {
    return min(x(column - column % PACK), space.extent[X] - PACK);
  }
  __device__ __forceinline__ Strip strip() const {
    Index line = quotient(min(y(0), space.extent[Y] - ROWS), ROWS);
    const Index number = space.strips.split(line);
    return {line, number};
  }
  __device__ __forceinline__ int rows_in_strip() const {
    if constexpr (WHOLE_STRIPS) return ROWS;
    return int(min(space.axis[INNER_RANK].size - strip().number * ROWS, Index(ROWS)));
  }
};

// Walks a tile along one group: for (Sweep<Y> step(tile); step.more(); step.advance()) ...
// The first axis of the block group numbers the blocks that share the walk.
template <Along ALONG> struct Sweep : Tile {
  Index end;

  __device__ __forceinline__ explicit Sweep(const Tile& tile) : Tile(tile) {
    Index& share = block.at[INNER_RANK + OUTER_RANK];
    origin[ALONG] = share * space.sweep;
    share = 0;  // No other block walks these elements, so this one writes them.
    end = origin[ALONG] + min(space.sweep, space.extent[ALONG] - origin[ALONG]);
  }
  __device__ __forceinline__ bool more() const { return origin[ALONG] < end; }
  __device__ __forceinline__ void advance() { origin[ALONG] += ALONG == X ? TILE_X : TILE_Y; }
};

}  // namespace ck
