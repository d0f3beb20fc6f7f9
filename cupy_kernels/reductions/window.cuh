// Pools and their gradients. Both loop over taps, and read at each tap's shifted points.
#pragma once
#include "pointwise.cuh"
#include "values.cuh"

namespace ck {

// One pooled axis. All but the sizes are constants of the source, and fold away.
struct Slide {
  int axis, kernel, stride, padding, dilation;
  bool ragged;  // Whether a window can reach outside the input.
  Index input_size, output_size;

  __device__ __forceinline__ Index start(Index output) const { return output * stride - padding; }
  __device__ __forceinline__ int span() const { return (kernel - 1) * dilation + 1; }
};

template <int DIMS> struct Window {
  Slide slide[DIMS];  // The last dim first.
  bool count_padding;
  int fixed_divisor;  // 0 if the divisor is the size of the window.

  // What the average divides by, for the window whose output is at `point`.
  __device__ __forceinline__ Real divisor(const Point& point) const {
    if (fixed_divisor != 0) return Real(fixed_divisor);
    Index count = 1;
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      const Slide& s = slide[dim];
      const Index margin = count_padding ? s.padding : 0, start = s.start(point.at[s.axis]);
      count *= s.ragged ? min(start + s.kernel, s.input_size + margin) - max(start, -margin)
                        : Index(s.kernel);
    }
    return Real(count);
  }
};

// Where a tap reads. One that falls outside reads the nearest element, which is then left out.
struct Reach {
  Point point;
  bool inside;
  int tap;  // Its number within the window, in row-major order.
};

// A tile of outputs, seen at one tap of each output's window.
template <int DIMS> struct Tap {
  const Tile& tile;
  const Window<DIMS>& window;
  int number;

  __device__ __forceinline__ Reach reach(int row, int column) const {
    Reach result = {tile.source(row, column), true, number};
    int rest = number;
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      const Slide& s = window.slide[dim];
      Index& at = result.point.at[s.axis];
      at = s.start(at) + rest % s.kernel * s.dilation;
      rest /= s.kernel;
      if (s.ragged) {
        result.inside = result.inside && at >= 0 && at < s.input_size;
        at = max(Index(0), min(at, s.input_size - 1));
      }
    }
    return result;
  }
  __device__ __forceinline__ Point source(int row, int column) const {
    return reach(row, column).point;
  }
};

// A tile of inputs, seen at one of the windows that can cover each input.
template <int DIMS> struct Cover {
  const Tile& tile;
  const Window<DIMS>& window;
  int number;

  __device__ __forceinline__ Reach reach(int row, int column) const {
    Reach result = {tile.source(row, column), true, 0};
    int rest = number, taps = 1;
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      const Slide& s = window.slide[dim];
      const int covers = ceil_div(s.span(), s.stride);
      Index& at = result.point.at[s.axis];
      // An unsigned division by a constant is shorter.
      const Index last = sizeof(Index) == 4 ? Index(unsigned(at + s.padding) / s.stride)
                                            : (at + s.padding) / s.stride;
      const Index output = last - rest % covers;
      const int distance = int(at - s.start(output));
      rest /= covers;
      result.inside = result.inside && output >= 0 && output < s.output_size &&
                      distance < s.span() && distance % s.dilation == 0;
      result.tap += distance / s.dilation * taps;
      taps *= s.kernel;
      at = max(Index(0), min(output, s.output_size - 1));
    }
    return result;
  }
  __device__ __forceinline__ Point source(int row, int column) const {
    return reach(row, column).point;
  }
};

template <class Shape> __device__ __forceinline__ Shape filled(Real value) {
  Shape result;
#pragma unroll
  for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
    result.item[i / Shape::WIDTH][i % Shape::WIDTH] = value;
  }
  return result;
}

// Each pool below gathers `value` over the taps. AXES is the set of axes along which it varies.

template <Axes AXES> struct MaxPool {
  using Shape = ValuesOver<AXES>;
  Shape value = filled<Shape>(-infinity<Real>());
  Shape winner = filled<Shape>(-1);  // The tap that the gradient goes to. Free if nobody reads it.

  template <int DIMS, class Source>
  __device__ __forceinline__ void take(const Tap<DIMS>& tap, const Source& values) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      if (!tap.reach(row, column).inside) continue;
      const Real x = values.at(row, column);
      Real &best = value.item[row][column], &best_tap = winner.item[row][column];
      // As in torch: the first of tied taps, but the last NaN.
      if (x > best || x != x || best_tap < 0) best_tap = Real(tap.number);
      best = op::Maximum::value(best, x);
    }
  }
};

template <Axes AXES> struct AvgPool {
  using Shape = ValuesOver<AXES>;
  Shape value = filled<Shape>(0);

  template <int DIMS, class Source>
  __device__ __forceinline__ void take(const Tap<DIMS>& tap, const Source& values) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      if (tap.reach(row, column).inside) value.item[row][column] += values.at(row, column);
    }
  }

  template <int DIMS>
  __device__ __forceinline__ void divide(const Tile& tile, const Window<DIMS>& window) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      value.item[row][column] /= window.divisor(tile.source(row, column));
    }
  }
};

// The gradient of either pool. Each input gathers from its windows, so there are no atomics.
template <Axes AXES> struct Unpool {
  using Shape = ValuesOver<AXES>;
  Shape value = filled<Shape>(0);

  template <int DIMS, class Gradient, class Winner>
  __device__ __forceinline__ void take(const Cover<DIMS>& cover, const Gradient& gradient,
                                       const Winner& winner) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      const Reach reach = cover.reach(row, column);
      const bool won = reach.inside && winner.at(row, column) == Real(reach.tap);
      value.item[row][column] += won ? gradient.at(row, column) : Real(0);
    }
  }

  template <int DIMS, class Gradient>
  __device__ __forceinline__ void take(const Cover<DIMS>& cover, const Gradient& gradient) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      const Reach reach = cover.reach(row, column);
      const Real share = gradient.at(row, column) * (1 / cover.window.divisor(reach.point));
      value.item[row][column] += reach.inside ? share : Real(0);
    }
  }
};

}  // namespace ck
