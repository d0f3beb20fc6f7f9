// A thread's share of one value of the chain, and pointwise ops on such shares.
#pragma once
#include "tile.cuh"

namespace ck {

// A value that is constant along y has one row, and one that is constant along x has one column:
// work on a bias or a statistic is done once per thread, not once per element.
template <int HEIGHT_, int WIDTH_> struct Values {
  static constexpr int HEIGHT = HEIGHT_, WIDTH = WIDTH_;
  Real item[HEIGHT][WIDTH];

  __device__ __forceinline__ Real at(int row, int column) const {
    return item[HEIGHT == 1 ? 0 : row][WIDTH == 1 ? 0 : column];
  }
};

// The shape of a value that varies along a set of axes.
template <Axes AXES>
using ValuesOver = Values<(AXES & OUTER_AXES) ? ROWS : 1, (AXES & INNER_AXES) ? COLUMNS : 1>;

__device__ __forceinline__ Values<1, 1> number(double value) { return {{{Real(value)}}}; }

// Op::value on each element, with broadcasting: map<op::Add>(x, bias).
template <class Op, class... Operand> __device__ __forceinline__ auto map(const Operand&... x) {
  constexpr int HEIGHT = ((Operand::HEIGHT > 1) || ...) ? ROWS : 1;
  constexpr int WIDTH = ((Operand::WIDTH > 1) || ...) ? COLUMNS : 1;
  Values<HEIGHT, WIDTH> result;
#pragma unroll
  for (int row = 0; row < HEIGHT; ++row) {
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) {
      result.item[row][column] = Op::value(x.at(row, column)...);
    }
  }
  return result;
}

}  // namespace ck
