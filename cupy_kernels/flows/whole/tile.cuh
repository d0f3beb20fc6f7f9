// A block's tile of 16 rows, in shared memory, and the instructions that work on it.
//
// Each number of a row, be it a feature, a hidden unit or a gradient, has a column. layout.py gives
// out the columns, and instructions.py marks the instructions that must wait for earlier ones.
#pragma once
#include "pack.cuh"
#include "shared.cuh"
#include "warp.cuh"

namespace ck::whole {

constexpr unsigned ROWS = 16, PAGE = 32, LANES = WARP;
constexpr int NONE = -1;

// The members of `Op` in instructions.py, which says what each reads and writes.
enum Op : unsigned char {
  DENSE, TRANSFORM, GATHER, ACTIVATE, SUM, GATE, SAVE, RELAY,
  DENSE_BACK, TRANSFORM_BACK, SCATTER, ACTIVATE_BACK, PASS_BACK, GATE_BACK, RESTORE, CLEAR,
};

struct alignas(16) Instruction {
  Op op;
  bool waits;              // For every instruction before it.
  unsigned char function;  // An activation or a transform.
  unsigned char flags;     // A transform's; or in a relay, a product's early pairs of slabs.
  int count;               // It makes this many columns,
  int out, in, other;      // here, out of these.
  int depth;               // How many columns a product sums over.
  int table;               // Where its list of columns starts, or its place on the tape.
  int numbers;             // Where its weights or constants start.
};

// Two of every four columns swap the halves of their rows, so that the four columns that a warp
// reads for the tensor cores lie in different banks.
__device__ __forceinline__ Real* cell(Real* cells, int column, unsigned row) {
  return cells + (column * ROWS + (row ^ (column & 2) << 2));
}

// Consecutive columns of one row, as an array.
struct Cells {
  Real* cells;
  int column;
  unsigned row;

  // Written so that the compiler sees that every fourth column has the same swap.
  __device__ __forceinline__ Real& operator[](int i) const {
    return cell(cells, column + (i & 3), row)[(i & ~3) * int(ROWS)];
  }
  __device__ __forceinline__ Cells operator+(int i) const { return {cells, column + i, row}; }
};

// The threads that run an instruction. A thread's row never changes.
struct Team {
  Real* cells;
  unsigned lane, warp, warps;

  // The shuffle tells the compiler that a warp's lanes branch alike. It also keeps the address in
  // a register, which would else be derived again and again, each time from a slow special one.
  __device__ __forceinline__ static Team block() {
    const unsigned first = __shfl_sync(ALL_LANES, threadIdx.x, 0);
    return {dynamic_shared<Real>() + first % LANES, threadIdx.x % LANES, first / LANES,
            blockDim.x / LANES};
  }

  // Many instructions occupy only the first warp. That should not always be the same one, since it
  // would share its scheduler with the first warps of other blocks.
  __device__ __forceinline__ Team rotated(int turn) const {
    return {cells, lane, (warp + turn) & (warps - 1), warps};
  }

  __device__ __forceinline__ unsigned thread() const { return warp * LANES + lane; }
  __device__ __forceinline__ unsigned row() const { return lane % ROWS; }
  __device__ __forceinline__ Real& operator[](int column) const {
    return *cell(cells, column, row());
  }
  __device__ __forceinline__ Cells from(int column) const { return {cells, column, row()}; }

  // Call f(column) for this thread's share of `count` columns, in its own row.
  template <class F> __device__ __forceinline__ void each(int count, F f) const {
#pragma unroll 1
    for (int column = thread() / ROWS; column < count; column += 2 * warps) f(column);
  }

  // Call f(column, row) for this thread's share of the columns' groups of four rows.
  template <class F> __device__ __forceinline__ void each_four(int count, F f) const {
#pragma unroll 2
    for (int column = thread() / 4; column < count; column += 8 * warps) f(column, lane % 4 * 4);
  }
};

// Call f(instruction, team) for each instruction. They come into shared memory a page at a time.
template <class F>
__device__ __forceinline__ void run(Team block, const Instruction* program, unsigned length, F f) {
  __shared__ Instruction page[PAGE];
#pragma unroll 1
  for (unsigned first = 0; first < length; first += PAGE) {
    const unsigned count = min(PAGE, length - first);
    __syncthreads();
    if (block.thread() < count) page[block.lane] = program[first + block.lane];
    __syncthreads();
#pragma unroll 1
    for (unsigned turn = 0; turn < count; ++turn) {
      const Instruction now = page[turn];
      if (now.waits) __syncthreads();
      f(now, block.rotated(turn));
    }
  }
  __syncthreads();
}

// Copy columns to the tile's part of a tape. Rows past the batch's end become zeros.
__device__ __forceinline__ void save(const Instruction& i, Team team, Real* tape, unsigned rows) {
  team.each_four(i.count, [&](int column, unsigned row) {
    Real values[4];
    load<4>(cell(team.cells, i.in + column, row), values);
#pragma unroll
    for (int r = 0; r < 4; ++r) values[r] = row + r < rows ? values[r] : Real(0);
    store<4>(tape + ((i.table + column) * ROWS + row), values);
  });
}

__device__ __forceinline__ void restore(const Instruction& i, Team team, const Real* tape) {
  team.each_four(i.count, [&](int column, unsigned row) {
    Real values[4];
    load<4>(tape + ((i.table + column) * ROWS + row), values);
    store<4>(cell(team.cells, i.out + column, row), values);
  });
}

__device__ __forceinline__ void clear(const Instruction& i, Team team) {
  const Real zeros[4] = {};
  team.each_four(i.count, [&](int column, unsigned row) {
    store<4>(cell(team.cells, i.out + column, row), zeros);
  });
}

}  // namespace ck::whole
