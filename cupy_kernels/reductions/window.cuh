// Pools and their gradients. Both loop over taps, and read at each tap's shifted points.
#pragma once
#include "access.cuh"
#include "pointwise.cuh"

namespace ck {

enum Edges {
  FLUSH,    // Every window lies within the input.
  RAGGED,   // Some reach outside, but could be moved in by whole taps.
  CRAMPED,  // The input is too short for that.
};

// One pooled axis. All but the sizes are constants of the source, and fold away.
struct Slide {
  int axis, kernel, stride, padding, dilation;
  Edges edges;
  Index input_size, output_size;

  __device__ __forceinline__ Index start(Index output) const { return output * stride - padding; }
  __device__ __forceinline__ int span() const { return (kernel - 1) * dilation + 1; }
  // By how many taps an output's window is moved up.
  __device__ __forceinline__ int moves(Index output) const {
    if (edges != RAGGED) return 0;
    const unsigned before = max(Index(0), -start(output));
    const unsigned after = max(Index(0), start(output) + span() - input_size);
    return int((before + dilation - 1) / dilation) - int((after + dilation - 1) / dilation);
  }
};

template <int DIMS> struct Window {
  Slide slide[DIMS];  // The last dim first.
  bool count_padding;
  int fixed_divisor;  // 0 if the divisor is the size of the window.

  // One over what the average divides by, for the window whose output is at `point`.
  __device__ __forceinline__ Real share(const Point& point) const {
    if (fixed_divisor != 0) return 1 / Real(fixed_divisor);
    int count = 1;
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      const Slide& s = slide[dim];
      const Index margin = count_padding ? s.padding : 0, start = s.start(point.at[s.axis]);
      const Index end = min(start + s.kernel, s.input_size + margin);
      count *= s.edges == FLUSH ? s.kernel : int(end - max(start, -margin));
    }
    return op::quick_reciprocal(Real(count));
  }
};

// Whether a tap counts, and its number within the window, in row-major order.
struct Choice {
  bool inside;
  int tap;
};

// A tile of outputs, seen at one tap of each output's window. The taps lie in lines along the last
// dim. A window that reaches outside is moved in, and the taps that this gains are left out. So all
// of a window's addresses follow from its first, and no load needs a test.
template <int DIMS> struct Tap {
  const Tile& tile;
  const Window<DIMS>& window;
  int line, within;

  __device__ __forceinline__ int step(int dim) const {
    int rest = line;
#pragma unroll
    for (int faster = 1; faster < DIMS - 1; ++faster) {
      if (faster < dim) rest /= window.slide[faster].kernel;
    }
    return dim == 0 ? within : dim == DIMS - 1 ? rest : rest % window.slide[dim].kernel;
  }

  // The tap's point is anchor + advance: the part that depends on the element, and the rest.
  __device__ __forceinline__ Point anchor(int row, int column) const {
    Point point = tile.source(row, column);
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      const Slide& s = window.slide[dim];
      Index& at = point.at[s.axis];
      at = s.edges == CRAMPED ? max(Index(0), min(s.start(at) + step(dim) * s.dilation, s.input_size - 1))
                              : s.start(at) + s.moves(at) * s.dilation;
    }
    return point;
  }
  __device__ __forceinline__ Point advance(int first_dim, int end_dim) const {
    Point point = {};
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      const Slide& s = window.slide[dim];
      const bool counts = s.edges != CRAMPED && dim >= first_dim && dim < end_dim;
      if (counts) point.at[s.axis] = step(dim) * s.dilation;
    }
    return point;
  }
  __device__ __forceinline__ Point source(int row, int column) const {
    Point point = anchor(row, column);
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) point.at[axis] += advance(0, DIMS).at[axis];
    return point;
  }

  __device__ __forceinline__ Choice choice(int row, int column) const {
    const Point point = tile.source(row, column);
    Choice result = {true, 0};
#pragma unroll
    for (int dim = DIMS - 1; dim >= 0; --dim) {
      const Slide& s = window.slide[dim];
      const int tap = step(dim) + s.moves(point.at[s.axis]);
      const Index at = s.start(point.at[s.axis]) + tap * s.dilation;
      if (s.edges == RAGGED) result.inside &= unsigned(tap) < unsigned(s.kernel);
      if (s.edges == CRAMPED) result.inside &= at >= 0 && at < s.input_size;
      result.tap = result.tap * s.kernel + tap;
    }
    return result;
  }
};

// In three sums, so that the compiler shares the first between lines and the second within one.
template <Axes AXES, int DIMS, class T>
__device__ __forceinline__ const T* address_of(const Tap<DIMS>& tap, int row, int column,
                                               const T* data, const Strides& strides) {
  const T* first = data + offset<AXES>(tap.anchor(row, column), strides);
  const T* line = first + offset<AXES>(tap.advance(1, DIMS), strides);
  return line + offset<AXES>(tap.advance(0, 1), strides);
}

// Where a gradient is read. For a window that does not exist, that is the nearest one that does.
struct Reach {
  Point point;
  bool inside;
  int tap;  // The input's number within the window.
};

// A tile of inputs, seen at one of the windows that can cover each input.
template <int DIMS> struct Cover {
  const Tile& tile;
  const Window<DIMS>& window;
  int line, within;

  __device__ __forceinline__ Reach reach(int row, int column) const {
    Reach result = {tile.source(row, column), true, 0};
    int rest = line, taps = 1;
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      const Slide& s = window.slide[dim];
      const int covers = ceil_div(s.span(), s.stride);
      Index& at = result.point.at[s.axis];
      // An unsigned division by a constant is shorter.
      const Index last = sizeof(Index) == 4 ? Index(unsigned(at + s.padding) / s.stride)
                                            : (at + s.padding) / s.stride;
      const Index output = last - (dim == 0 ? within : rest % covers);
      const int distance = int(at - s.start(output));
      if (dim > 0) rest /= covers;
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
      const Choice choice = tap.choice(row, column);
      const Real x = values.at(row, column);
      Real &best = value.item[row][column], &best_tap = winner.item[row][column];
      // As in torch: the first of tied taps, but the last NaN.
      const bool wins = choice.inside & ((x > best) | (x != x) | (best_tap < 0));
      best_tap = wins ? Real(choice.tap) : best_tap;
      best = op::Maximum::value(best, choice.inside ? x : -infinity<Real>());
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
      Real& sum = value.item[row][column];
      sum = tap.choice(row, column).inside ? sum + values.at(row, column) : sum;
    }
  }

  template <int DIMS>
  __device__ __forceinline__ void divide(const Tile& tile, const Window<DIMS>& window) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      value.item[row][column] *= window.share(tile.source(row, column));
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
      const Real share = gradient.at(row, column) * cover.window.share(reach.point);
      value.item[row][column] += reach.inside ? share : Real(0);
    }
  }
};

}  // namespace ck
