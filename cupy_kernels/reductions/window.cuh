// Pools and their gradients. Both loop over taps, and read at each tap's shifted points.
//
// Where the windows of one thread meet at an element, they come to the same expression for it, so
// the compiler loads it and works on it once.
#pragma once
#include "access.cuh"
#include "pointwise.cuh"

namespace ck {

#define CK_WINDOW __device__ __forceinline__

// How the taps of a window that reaches outside the input find an element to read.
enum Edges {
  FLUSH,    // No window does.
  MOVED,    // The window is moved in by whole taps, so all its addresses follow from the first.
  CLAMPED,  // Each tap is moved to the nearest element, so neighbouring windows share their loads.
};

// One tap of an output's window, along one axis.
struct Choice {
  Index anchor;  // It reads here, plus an advance that is the same for all windows.
  bool inside;
  int number;  // Within the window. A first tap before the input has that of the first inside.
};

// One of the windows that can cover an input, along one axis.
struct Reach {
  Index output;  // For a window that does not exist, the nearest one that does.
  bool inside;
  int number;  // Of the input within the window.
};

// One pooled axis. The last window ends at most OVERHANG elements past the input.
template <int AXIS_, int KERNEL_, int STRIDE, int PADDING, int DILATION, int OVERHANG, Edges EDGES>
struct Slide {
  static constexpr int AXIS = AXIS_, KERNEL = KERNEL_, SPAN = (KERNEL - 1) * DILATION + 1;
  static constexpr int COVERS = ceil_div(SPAN, STRIDE);
  // Whether the taps outside only repeat others of their window, which does a maximum no harm.
  static constexpr bool REPEATS = EDGES == CLAMPED && DILATION == 1;
  static constexpr int RUN = Tile::run_along(AXIS);
  using Shape = ValuesOver<Axes(1) << AXIS>;
  static constexpr int SLOTS = Shape::HEIGHT * Shape::WIDTH;

  Index input_size, output_size;
  Index runs[SLOTS];  // A thread's element in some slot has the index runs * RUN + slot % RUN.

  CK_WINDOW Slide(const Tile& tile, Index input_size, Index output_size)
      : input_size(input_size), output_size(output_size) {
#pragma unroll
    for (int i = 0; i < SLOTS; ++i) {
      runs[i] = tile.runs_before<AXIS>(i / Shape::WIDTH, i % Shape::WIDTH);
    }
  }

  static CK_WINDOW int slot(int row, int column) {
    return Shape::HEIGHT > 1 ? row : Shape::WIDTH > 1 ? column : 0;
  }
  static CK_WINDOW int advance(int step) { return EDGES == CLAMPED ? 0 : step * DILATION; }
  static CK_WINDOW Index start(Index output) { return output * STRIDE - PADDING; }
  static CK_WINDOW int taps_in(Index length) {
    return int(quotient(max(Index(0), length) + DILATION - 1, DILATION));
  }
  CK_WINDOW Index index(int slot) const { return runs[slot] * RUN + slot % RUN; }

  CK_WINDOW Choice choice(int slot, int step) const {
    const Index first = start(index(slot));
    const int taps_before = PADDING == 0 ? 0 : taps_in(-first);
    if constexpr (EDGES == FLUSH) {
      return {first, true, step};
    } else if constexpr (EDGES == MOVED) {
      const int moves = taps_before - taps_in(first + SPAN - input_size), tap = step + moves;
      const bool may_leave = advance(step) < OVERHANG || SPAN - 1 - advance(step) < PADDING;
      return {first + moves * DILATION, !may_leave || unsigned(tap) < unsigned(KERNEL),
              step == 0 ? taps_before : tap};
    } else {
      // Only the taps at the ends of a run can lie outside, unless the run itself is cut short.
      constexpr bool MAY_BE_CUT = AXIS == INNER_RANK && !WHOLE_STRIPS;
      constexpr int LAST_INSIDE = (RUN - 1) * STRIDE + SPAN - 1 - PADDING - OVERHANG;
      const int rest = slot % RUN * STRIDE + step * DILATION - PADDING;
      const Index at = runs[slot] * (RUN * STRIDE) + rest;
      const bool may_precede = rest < 0, may_follow = MAY_BE_CUT || rest > LAST_INSIDE;
      Index nearest = may_precede ? max(at, Index(0)) : at;
      nearest = may_follow ? min(nearest, input_size - 1) : nearest;
      const int number = REPEATS ? step + int(nearest - at) : step == 0 ? taps_before : step;
      // Evenly spaced addresses would be derived from each other, and not seen to be equal.
      const bool is_strip = STRIPS && AXIS == INNER_RANK;
      return {is_strip ? min(nearest, input_size - 1) : nearest, nearest == at, number};
    }
  }

  // The window that lies `back` before the last that starts at or before an input.
  CK_WINDOW Reach reach(int slot, int back) const {
    // Where a run is whole strides long, each element's place in its windows is a constant.
    constexpr bool IN_PHASE = RUN % STRIDE == 0;
    const Index shifted = (IN_PHASE ? slot % RUN : index(slot)) + PADDING;
    const Index strides = quotient(shifted, STRIDE);
    const int distance = int(shifted - strides * STRIDE) + back * STRIDE;
    const Index output = (IN_PHASE ? runs[slot] * (RUN / STRIDE) : 0) + (strides - back);
    const bool may_precede = IN_PHASE ? strides < back : back > 0;
    const Index nearest = min(may_precede ? max(output, Index(0)) : output, output_size - 1);
    const bool is_tap = (distance < SPAN) & (distance % DILATION == 0);
    return {nearest, is_tap && nearest == output, distance / DILATION};
  }

  // What an average divides by along this axis.
  template <bool COUNTS_PADDING>
  static constexpr bool IS_EVEN = COUNTS_PADDING ? OVERHANG == PADDING : OVERHANG == 0;
  template <bool COUNTS_PADDING> CK_WINDOW int length(Index output) const {
    constexpr Index MARGIN = COUNTS_PADDING ? PADDING : 0;
    if constexpr (IS_EVEN<COUNTS_PADDING>) return KERNEL;
    return int(min(start(output) + KERNEL, input_size + MARGIN) - max(start(output), -MARGIN));
  }
};

// The last dim comes first.
template <class... Slides> struct Window : Slides... {
  const Tile& tile;

  CK_WINDOW Window(const Tile& tile, const Slides&... slides) : Slides(slides)..., tile(tile) {}
};

// How an average is taken. DIVISOR is 0 if it is the size of the window.
template <bool COUNTS_PADDING, int DIVISOR> struct Averaging {
  // One over what is divided by, for the window of the given outputs.
  template <class... Slides, class... Output>
  static CK_WINDOW Real share(const Window<Slides...>& window, Output... output) {
    if constexpr (DIVISOR != 0) {
      return 1 / Real(DIVISOR);
    } else if constexpr ((Slides::template IS_EVEN<COUNTS_PADDING> && ...)) {
      return 1 / Real((Slides::KERNEL * ...));
    } else {
      const int size =
          (static_cast<const Slides&>(window).template length<COUNTS_PADDING>(output) * ...);
      return op::quick_reciprocal(Real(size));
    }
  }
};

// Returns the lowest digit of a number, and leaves the others.
CK_WINDOW int next_digit(int& number, int base) {
  const int digit = unsigned(number) % base;
  number = unsigned(number) / base;
  return digit;
}

template <class Slide> struct Choices {
  int step;
  Choice choices[Slide::SLOTS];

  CK_WINDOW Choices(const Slide& slide, int step) : step(step) {
#pragma unroll
    for (int i = 0; i < Slide::SLOTS; ++i) choices[i] = slide.choice(i, step);
  }
};

// A tile of outputs, seen at one tap of each output's window. The taps lie in lines along the last
// dim. Each of them reads some element, so no load needs a test.
template <class Last, class... Others> struct Tap : Choices<Last>, Choices<Others>... {
  const Window<Last, Others...>& window;

  CK_WINDOW Tap(const Window<Last, Others...>& window, int line, int within)
      : Choices<Last>(window, within),
        Choices<Others>(window, next_digit(line, Others::KERNEL))...,
        window(window) {}

  template <class Slide> CK_WINDOW int step() const { return Choices<Slide>::step; }
  template <class Slide> CK_WINDOW const Choice& along(int row, int column) const {
    return Choices<Slide>::choices[Slide::slot(row, column)];
  }
  CK_WINDOW bool starts_line() const { return step<Last>() == 0; }
  CK_WINDOW bool ends_line() const { return step<Last>() == Last::KERNEL - 1; }
  CK_WINDOW bool in_first_line() const { return ((step<Others>() == 0) && ...); }

  CK_WINDOW Point anchor(int row, int column) const {
    Point point = window.tile.source(row, column);
    point.at[Last::AXIS] = along<Last>(row, column).anchor;
    ((point.at[Others::AXIS] = along<Others>(row, column).anchor), ...);
    return point;
  }
  template <class... Slides> CK_WINDOW Point advance() const {
    Point point = {};
    ((point.at[Slides::AXIS] = Slides::advance(step<Slides>())), ...);
    return point;
  }
  CK_WINDOW Point source(int row, int column) const {
    Point point = anchor(row, column);
    point.at[Last::AXIS] += Last::advance(step<Last>());
    ((point.at[Others::AXIS] += Others::advance(step<Others>())), ...);
    return point;
  }
};

// In three sums, so that the compiler shares the first between lines and the second within one.
template <Axes AXES, class Last, class... Others, class T>
CK_WINDOW const T* address_of(const Tap<Last, Others...>& tap, int row, int column, const T* data,
                              const Strides& strides) {
  const T* first = data + offset<AXES>(tap.anchor(row, column), strides);
  const T* line = first + offset<AXES>(tap.template advance<Others...>(), strides);
  return line + offset<AXES>(tap.template advance<Last>(), strides);
}

template <class Slide> struct Reaches {
  int back;
  Reach reaches[Slide::SLOTS];

  CK_WINDOW Reaches(const Slide& slide, int back) : back(back) {
#pragma unroll
    for (int i = 0; i < Slide::SLOTS; ++i) reaches[i] = slide.reach(i, back);
  }
};

// A tile of inputs, seen at one of the windows that can cover each input.
template <class Last, class... Others> struct Cover : Reaches<Last>, Reaches<Others>... {
  const Window<Last, Others...>& window;

  CK_WINDOW Cover(const Window<Last, Others...>& window, int line, int within)
      : Reaches<Last>(window, within),
        Reaches<Others>(window, next_digit(line, Others::COVERS))...,
        window(window) {}

  template <class Slide> CK_WINDOW const Reach& along(int row, int column) const {
    return Reaches<Slide>::reaches[Slide::slot(row, column)];
  }
  CK_WINDOW bool is_first() const {
    return (Reaches<Last>::back | ... | Reaches<Others>::back) == 0;
  }
  CK_WINDOW bool inside(int row, int column) const {
    return (along<Last>(row, column).inside & ... & along<Others>(row, column).inside);
  }
  // The input's number within the window, in row-major order.
  CK_WINDOW int number(int row, int column) const {
    int number = along<Last>(row, column).number, taps = Last::KERNEL;
    ((number += along<Others>(row, column).number * taps, taps *= Others::KERNEL), ...);
    return number;
  }
  template <class Average> CK_WINDOW Real share(int row, int column) const {
    return Average::share(window, along<Last>(row, column).output,
                          along<Others>(row, column).output...);
  }
  CK_WINDOW Point source(int row, int column) const {
    Point point = window.tile.source(row, column);
    point.at[Last::AXIS] = along<Last>(row, column).output;
    ((point.at[Others::AXIS] = along<Others>(row, column).output), ...);
    return point;
  }
};

template <class Shape> CK_WINDOW Shape filled(Real value) {
  Shape result;
#pragma unroll
  for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
    result.item[i / Shape::WIDTH][i % Shape::WIDTH] = value;
  }
  return result;
}

// Each pool below gathers `value` over the taps. AXES is the set of axes along which it varies.
// They finish each line of taps first, since a thread's windows may have lines in common.

template <Axes AXES> struct MaxPool {
  using Shape = ValuesOver<AXES>;
  Shape value = {}, line_value = {};
  // The tap that the gradient goes to. Free if nobody reads it.
  Shape winner = {}, line_winner = {};

  template <class Last, class... Others, class Source>
  CK_WINDOW void take(const Tap<Last, Others...>& tap, const Source& values) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      const Choice& choice = tap.template along<Last>(row, column);
      contest(line_value.item[row][column], line_winner.item[row][column], values.at(row, column),
              Real(choice.number), tap.starts_line(), Last::REPEATS || choice.inside);
    }
    if (tap.ends_line()) end_line(tap);
  }

 private:
  template <class Last, class... Others> CK_WINDOW void end_line(const Tap<Last, Others...>& tap) {
    const Choices<Last> first(tap.window, 0);
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      const bool counts =
          (true & ... & (Others::REPEATS || tap.template along<Others>(row, column).inside));
      [[maybe_unused]] int taps = Last::KERNEL;
      int line = 0;
      ((line += tap.template along<Others>(row, column).number * taps, taps *= Others::KERNEL), ...);
      // A first line that lies outside stands for the first tap inside, which wins if all are -inf.
      const Real within = counts || !tap.in_first_line()
                              ? line_winner.item[row][column]
                              : Real(first.choices[Last::slot(row, column)].number);
      contest(value.item[row][column], winner.item[row][column], line_value.item[row][column],
              within + Real(line), tap.in_first_line(), counts);
    }
  }

  // As in torch, the first of tied taps wins, but the last NaN.
  static CK_WINDOW void contest(Real& best, Real& best_tap, Real x, Real tap, bool is_first,
                                bool counts) {
    const Real entry = counts ? x : -infinity<Real>();
    best_tap = is_first | (entry > best) | (entry != entry) ? tap : best_tap;
    best = is_first ? entry : op::Maximum::value(best, entry);
  }
};

CK_WINDOW void accumulate(Real& sum, Real x, bool is_first, bool counts) {
  sum = is_first ? (counts ? x : 0) : counts ? sum + x : sum;
}

template <Axes AXES, class Average> struct AvgPool {
  using Shape = ValuesOver<AXES>;
  Shape value = {}, line_value = {};

  template <class Last, class... Others, class Source>
  CK_WINDOW void take(const Tap<Last, Others...>& tap, const Source& values) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      Real& line = line_value.item[row][column];
      accumulate(line, values.at(row, column), tap.starts_line(),
                 tap.template along<Last>(row, column).inside);
      const bool counts = (tap.ends_line() & ... & tap.template along<Others>(row, column).inside);
      accumulate(value.item[row][column], line, tap.in_first_line(), counts);
    }
  }

  template <class... Slides> CK_WINDOW void divide(const Window<Slides...>& window) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      value.item[row][column] *= Average::share(
          window, static_cast<const Slides&>(window).index(Slides::slot(row, column))...);
    }
  }
};

// The gradient of either pool. Each input gathers from its windows, so there are no atomics.
template <Axes AXES, class Average> struct Unpool {
  using Shape = ValuesOver<AXES>;
  Shape value = {};

  template <class Place, class Gradient, class Winner>
  CK_WINDOW void take(const Place& cover, const Gradient& gradient, const Winner& winner) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      const bool won =
          cover.inside(row, column) & (winner.at(row, column) == Real(cover.number(row, column)));
      accumulate(value.item[row][column], gradient.at(row, column), cover.is_first(), won);
    }
  }

  template <class Place, class Gradient>
  CK_WINDOW void take(const Place& cover, const Gradient& gradient) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      const Real share = gradient.at(row, column) * cover.template share<Average>(row, column);
      accumulate(value.item[row][column], share, cover.is_first(), cover.inside(row, column));
    }
  }
};

#undef CK_WINDOW

}  // namespace ck
