// Reads through an index map: pads, flips, rolls, resizes and adaptive pools, and their gradients.
//
// A map acts on one axis. It lists the inputs that an output reads, and the outputs that read an
// input. The gradient gathers over the second list, so there are no atomics.
#pragma once
#include "window.cuh"

namespace ck {
namespace index_map {

#define CK_MAP __device__ __forceinline__

struct Sizes {
  Index inputs, outputs, amount;
  Real scale;
};

// Evenly spaced indices.
struct Run {
  Index first, count, step = 1;
  CK_MAP Index at(int tap) const { return first + tap * step; }
};

// SOURCES and USERS bound the lengths of the two lists, or are 0 if the sizes decide.
struct Copying : Sizes {
  static constexpr int SOURCES = 1, USERS = 0;
  CK_MAP Real weight(Index, Index) const { return 1; }
};

// The next four put `amount` elements before the first input.

struct Shift : Copying {
  static constexpr int USERS = 1;
  CK_MAP Run sources(Index o) const { return {o - amount, o >= amount && o - amount < inputs}; }
  CK_MAP Run users(Index i) const { return {i + amount, i >= -amount && i + amount < outputs}; }
};

struct Replicate : Copying {
  CK_MAP Run sources(Index o) const { return {o - amount, 1}; }  // Taps clamps it.
  CK_MAP Run users(Index i) const {
    const Index first = i == 0 ? 0 : i + amount;
    return {first, (i == inputs - 1 ? outputs : i + amount + 1) - first};
  }
};

struct Reflect : Copying {
  struct Images {
    Index first, second, third, count;
    CK_MAP Index at(int tap) const { return tap == 0 ? first : tap == 1 ? second : third; }
  };

  CK_MAP Run sources(Index o) const {
    const Index i = max(o - amount, amount - o);
    return {min(i, 2 * (inputs - 1) - i), 1};
  }
  CK_MAP Images users(Index i) const {
    const Index left = amount - i, right = amount + 2 * (inputs - 1) - i;
    const bool has_left = i > 0 && left >= 0, has_right = i < inputs - 1 && right < outputs;
    return {i + amount, has_left ? left : right, right, 1 + has_left + has_right};
  }
};

// It goes at most once around on either side.
struct Wrap : Copying {
  CK_MAP Run sources(Index o) const {
    const Index i = o - amount;
    return {i < 0 ? i + inputs : i >= inputs ? i - inputs : i, 1};
  }
  CK_MAP Run users(Index i) const {
    const Index first = i + amount - (i + amount >= inputs ? inputs : 0);
    return {first, 1 + (first + inputs < outputs) + (first + 2 * inputs < outputs), inputs};
  }
};

struct Flip : Copying {
  static constexpr int USERS = 1;
  CK_MAP Run sources(Index o) const { return {inputs - 1 - o, 1}; }
  CK_MAP Run users(Index i) const { return sources(i); }
};

// The first output whose first source is `i` or later. Rounding decides that, so a guess is mended.
template <class Map> CK_MAP Index first_reaching(const Map& map, Index i) {
  if (i <= 0) return 0;
  if (i >= map.inputs) return map.outputs;
  Index o = Index(fmin(map.guess(i), Real(map.outputs)));
  while (o > 0 && map.sources(o - 1).first >= i) --o;
  while (o < map.outputs && map.sources(o).first < i) ++o;
  return o;
}

// `scale` is the inputs per output. torch computes these positions in float32 for every dtype.
template <bool CENTERED> struct Nearest : Copying {
  CK_MAP Run sources(Index o) const {
    return {min(Index((float(o) + (CENTERED ? 0.5f : 0.0f)) * float(scale)), inputs - 1), 1};
  }
  CK_MAP Real guess(Index i) const { return Real(i) * op::quick_reciprocal(scale) + Real(0.5); }
  CK_MAP Run users(Index i) const {
    const Index first = first_reaching(*this, i);
    return {first, first_reaching(*this, i + 1) - first};
  }
};

template <bool ALIGNS_CORNERS> struct Linear : Sizes {
  static constexpr int SOURCES = 2, USERS = 0;
  static constexpr Real HALF = ALIGNS_CORNERS ? 0 : 0.5;

  CK_MAP Real position(Index o) const { return fmax(fma(scale, Real(o) + HALF, -HALF), Real(0)); }
  CK_MAP Run sources(Index o) const {
    const Index first = min(Index(position(o)), inputs - 1);
    return {first, first == inputs - 1 ? 1 : 2};
  }
  CK_MAP Real guess(Index i) const {
    return (Real(i) + HALF) * op::quick_reciprocal(scale) + Real(0.5);
  }
  CK_MAP Run users(Index i) const {
    const Index first = first_reaching(*this, i - 1);
    return {first, first_reaching(*this, i + 1) - first};
  }
  CK_MAP Real weight(Index o, Index i) const {
    const Run run = sources(o);
    const Real past = position(o) - Real(run.first);
    return run.count == 1 ? Real(1) : i == run.first ? 1 - past : past;
  }
};

// The shares of `other` that overlap share `number` of `parts`: an adaptive pool's window, and
// with the sizes exchanged, the windows that hold an input. The sizes' product fits in an int.
CK_MAP Run overlapping(Index number, Index parts, Index other) {
  const Index first = unsigned(number * other) / unsigned(parts);
  return {first, Index(unsigned((number + 1) * other - 1) / unsigned(parts)) + 1 - first};
}

struct Average : Sizes {
  static constexpr int SOURCES = 0, USERS = 0;
  CK_MAP Run sources(Index o) const { return overlapping(o, outputs, inputs); }
  CK_MAP Run users(Index i) const { return overlapping(i, inputs, outputs); }
  CK_MAP Real weight(Index o, Index) const { return 1 / Real(sources(o).count); }
};

// An adaptive pool's windows side by side, each filled up to `amount` elements.
struct Windows : Copying {
  struct Places {
    Index input, inputs, windows, length, first, count;
    CK_MAP Index at(int tap) const {
      const Index window = min(first + tap, windows - 1);
      return window * length + input - overlapping(window, windows, inputs).first;
    }
  };

  CK_MAP Run sources(Index o) const {
    const Run window = overlapping(o / amount, outputs / amount, inputs);
    return {window.first + o % amount, o % amount < window.count};
  }
  CK_MAP Places users(Index i) const {
    const Run holders = overlapping(i, inputs, outputs / amount);
    return {i, inputs, outputs / amount, amount, holders.first, holders.count};
  }
};

// The map of the gradient.
template <class Map> struct Transposed {
  static constexpr int SOURCES = Map::USERS;
  Map map;
  Index inputs;

  CK_MAP auto sources(Index i) const { return map.users(i); }
  CK_MAP Real weight(Index i, Index o) const { return map.weight(o, i); }
};

template <class Map> CK_MAP Transposed<Map> transposed(const Map& map) {
  return {map, map.outputs};
}

}  // namespace index_map

// A tile, or a tap of the window around this one, before any map has moved its points.
template <class Place> struct Unmoved {
  const Place& place;

  CK_MAP Point source(int row, int column) const { return place.source(row, column); }
  CK_MAP bool inside(int, int) const { return true; }
  CK_MAP Real weight(int, int) const { return 1; }
};

template <class Place> CK_MAP Unmoved<Place> unmoved(const Place& place) { return {place}; }

// The sources along AXIS of each of a thread's elements.
template <int AXIS, class Map> struct Taps {
  using Shape = ValuesOver<Axes(1) << AXIS>;
  static constexpr int HEIGHT = Shape::HEIGHT, WIDTH = Shape::WIDTH;
  Map map;
  Index output[HEIGHT * WIDTH];
  decltype(map.sources(0)) sources[HEIGHT * WIDTH];
  int count = Map::SOURCES;  // Of the longest list.

  template <class Place> CK_MAP Taps(const Place& place, const Map& map) : map(map) {
#pragma unroll
    for (int i = 0; i < HEIGHT * WIDTH; ++i) {
      output[i] = place.source(i / WIDTH, i % WIDTH).at[AXIS];
      sources[i] = map.sources(output[i]);
      if (Map::SOURCES == 0) count = max(count, int(sources[i].count));
    }
  }

  // `Place` at one tap. Past the end of its list, an element reads a neighbour, which is left out.
  template <class Place> struct Moved {
    Place place;
    const Taps& taps;
    int tap;

    CK_MAP static int slot(int row, int column) {
      return (HEIGHT == 1 ? 0 : row) * WIDTH + (WIDTH == 1 ? 0 : column);
    }
    CK_MAP Index index(int i) const {
      return max(Index(0), min(taps.sources[i].at(tap), taps.map.inputs - 1));
    }
    CK_MAP Point source(int row, int column) const {
      Point point = place.source(row, column);
      point.at[AXIS] = index(slot(row, column));
      return point;
    }
    CK_MAP bool inside(int row, int column) const {
      return place.inside(row, column) && tap < taps.sources[slot(row, column)].count;
    }
    CK_MAP Real weight(int row, int column) const {
      const int i = slot(row, column);
      return place.weight(row, column) * taps.map.weight(taps.output[i], index(i));
    }
  };

  template <class Place> CK_MAP Moved<Place> at(const Place& place, int tap) const {
    return {place, *this, tap};
  }
};

template <int AXIS, class Place, class Map>
CK_MAP Taps<AXIS, Map> taps_along(const Place& place, const Map& map) {
  return {place, map};
}

// The weighted sum over the taps. Where there is one at most, it is copied, or `fill` stays.
template <Axes AXES, bool COPIES> struct Resample {
  using Shape = ValuesOver<AXES>;
  Shape value;

  CK_MAP explicit Resample(Real fill) : value(filled<Shape>(fill)) {}

  template <class Place, class Source> CK_MAP void take(const Place& tap, const Source& values) {
#pragma unroll
    for (int i = 0; i < Shape::HEIGHT * Shape::WIDTH; ++i) {
      const int row = i / Shape::WIDTH, column = i % Shape::WIDTH;
      const Real x = values.at(row, column);
      Real& sum = value.item[row][column];
      const Real next = COPIES ? x : fma(tap.weight(row, column), x, sum);
      sum = tap.inside(row, column) ? next : sum;
    }
  }
};

#undef CK_MAP

}  // namespace ck
