// A block's 16 rows of the batch, in shared memory, and the instructions that work on them.
//
// Each number of a row, be it a feature, a hidden unit or a gradient, has a column. layout.py
// gives out the columns, and instructions.py marks the instructions that must wait for earlier ones.
#pragma once
#include "pack.cuh"
#include "shared.cuh"
#include "warp.cuh"

namespace ck::whole {

constexpr int ROWS = 16;
constexpr int NONE = -1;

// The members of `Op` in instructions.py, which says what each reads and writes.
enum Op : unsigned char {
  SAVE, GATHER, DENSE, ACTIVATE, SUM, GATE, TRANSFORM,
  RESTORE, CLEAR, SCATTER, DENSE_BACK, ACTIVATE_BACK, PASS_BACK, GATE_BACK, TRANSFORM_BACK,
};

struct alignas(16) Instruction {
  Op op;
  bool waits;              // For every instruction before it.
  unsigned char function;  // An activation or a transform.
  unsigned char flags;
  int count;           // It makes this many columns,
  int out, in, other;  // here, out of these.
  int depth;           // How many columns a product sums over.
  int table;           // Where its list of columns starts, or its first column on the tape.
  int numbers;         // Where its weights or constants start.
};

// Two of every four columns swap the halves of their rows, so that the four columns that a warp
// reads for the tensor cores lie in different banks.
__device__ __forceinline__ Real* cell(int column, int row) {
  return dynamic_shared<Real>() + column * ROWS + (row ^ (column & 2) << 2);
}

// Consecutive columns of one row, as an array.
struct Cells {
  int column, row;

  // Written so that the compiler sees that every fourth column has the same swap.
  __device__ __forceinline__ Real& operator[](int i) const {
    return cell(column + (i & 3), row)[(i & ~3) * ROWS];
  }
  __device__ __forceinline__ Cells operator+(int i) const { return {column + i, row}; }
};

// The threads of a block, numbered anew for each instruction. Many instructions occupy only the
// first warp, and that should not be the same one, on the same scheduler, every time.
struct Team {
  int thread;

  __device__ __forceinline__ explicit Team(int turn)
      : thread((threadIdx.x + turn * WARP) & (blockDim.x - 1)) {}

  __device__ __forceinline__ static int row() { return threadIdx.x % ROWS; }
  __device__ __forceinline__ static Real& at(int column) { return *cell(column, row()); }

  // Call f(column) for this thread's share of `count` columns, in its own row.
  template <class F> __device__ __forceinline__ void each(int count, F f) const {
#pragma unroll 1
    for (int column = thread / ROWS; column < count; column += blockDim.x / ROWS) f(column);
  }

  // Call f(column, row) for this thread's share of the columns' groups of four rows.
  template <class F> __device__ __forceinline__ void each_four(int count, F f) const {
#pragma unroll 2
    for (int column = thread / 4; column < count; column += blockDim.x / 4) {
      f(column, thread % 4 * 4);
    }
  }
};

// Call f(instruction, team) for each instruction. The next is fetched while this one runs, so the
// program has one more at its end.
template <class F> __device__ __forceinline__ void run(const int* program, int length, F f) {
  const Instruction* instructions = reinterpret_cast<const Instruction*>(program);
  Instruction next = instructions[0];
  __syncthreads();
#pragma unroll 1
  for (int turn = 0; turn < length; ++turn) {
    const Instruction now = next;
    next = instructions[turn + 1];
    if (now.waits) __syncthreads();
    f(now, Team(turn));
  }
  __syncthreads();
}

// Copy columns to the block's part of a tape. Rows past the batch's end become zeros.
__device__ __forceinline__ void save(const Instruction& i, Team team, Real* tape, int rows) {
  team.each_four(i.count, [&](int column, int row) {
    Real values[4];
    load<4>(cell(i.in + column, row), values);
#pragma unroll
    for (int r = 0; r < 4; ++r) values[r] = row + r < rows ? values[r] : Real(0);
    store<4>(tape + (i.table + column) * ROWS + row, values);
  });
}

__device__ __forceinline__ void restore(const Instruction& i, Team team, const Real* tape) {
  team.each_four(i.count, [&](int column, int row) {
    Real values[4];
    load<4>(tape + (i.table + column) * ROWS + row, values);
    store<4>(cell(i.out + column, row), values);
  });
}

__device__ __forceinline__ void clear(const Instruction& i, Team team) {
  const Real zeros[4] = {};
  team.each_four(i.count, [&](int column, int row) { store<4>(cell(i.out + column, row), zeros); });
}

}  // namespace ck::whole
