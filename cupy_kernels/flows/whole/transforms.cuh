// The map of one element by its parameters, chosen at run time among those of description.py.
//
// Each has `parameters`, `forward(x, raw)`, and `backward(x, raw, grad)`, which returns the gradient
// of x and replaces the raw parameters by theirs.
#pragma once
#include "../spline.cuh"
#include "tile.cuh"

namespace ck::whole {

// SCALES of description.py, and then each of the kernel's SPLINES.
enum Transform { EXP, RAW, SOFTPLUS_SCALE, SIGMOID_SCALE, EXP_SIGMOID, FIRST_SPLINE };
enum Flag { INVERSE = 1, DIVIDES = 2, WRAPS = 4 };

struct AffineMap {
  static constexpr int parameters = 2;
  int kind;
  bool inverse, shrinks;
  Real number, floor, ceiling;

  struct Scale {
    Real value, log, log_slope;
  };

  __device__ __forceinline__ Scale scale_of(Real a) const {
    if (kind == EXP) {
      const Real shrink = number == 0 ? Real(1) : 1 / (1 + number * fabs(a));
      return {exp(a * shrink), a * shrink, shrink * shrink};
    }
    if (kind == EXP_SIGMOID) {
      const Real gate = sigmoid(a), logarithm = number * (gate - Real(0.5));
      return {exp(logarithm), logarithm, number * gate * (1 - gate)};
    }
    Real value = a, slope = 1;
    if (kind == SOFTPLUS_SCALE) {
      value = softplus(a) + floor;
      slope = sigmoid(a);
      if (value > ceiling) {
        value = ceiling;
        slope = 0;
      }
    } else if (kind == SIGMOID_SCALE) {
      const Real gate = sigmoid(a + number);
      value = gate + floor;
      slope = gate * (1 - gate);
    }
    return {value, log(fabs(value)), slope / value};
  }

  __device__ __forceinline__ Real scaled(Real x, Scale scale) const {
    return shrinks ? x / scale.value : x * scale.value;
  }

  __device__ __forceinline__ Mapped<Real> forward(Real x, Cells raw) const {
    const Scale scale = scale_of(raw[1]);
    const Real y = inverse ? scaled(x - raw[0], scale) : scaled(x, scale) + raw[0];
    return {y, shrinks ? -scale.log : scale.log};
  }

  __device__ __forceinline__ Real backward(Real x, Cells raw, Mapped<Real> grad) const {
    const Scale scale = scale_of(raw[1]);
    const Real grad_x = scaled(grad.value, scale);
    const Real grad_log = grad_x * (inverse ? x - raw[0] : x) + grad.log_det;
    raw[0] = inverse ? -grad_x : grad.value;
    raw[1] = (shrinks ? -grad_log : grad_log) * scale.log_slope;
    return grad_x;
  }
};

template <int BINS, class Convention, bool INVERTED> struct SplineMap {
  using Map = Spline<Real, BINS, Convention, INVERTED>;
  static constexpr int parameters = Map::PARAMETERS;
  SplineSettings<Real> settings;
  bool wraps;

  __device__ __forceinline__ Real wrapped(Real x) const {
    if (__builtin_expect(!wraps, true)) return x;
    const Real rest = fmod(x, 2 * settings.bound);
    return (rest < 0 ? rest + 2 * settings.bound : rest) - settings.bound;
  }

  __device__ __forceinline__ Mapped<Real> forward(Real x, Cells raw) const {
    const Mapped<Real> y = Map::forward(INVERTED ? x : wrapped(x), raw, settings);
    return {INVERTED ? wrapped(y.value) : y.value, y.log_det};
  }
  __device__ __forceinline__ Real backward(Real x, Cells raw, Mapped<Real> grad) const {
    return Map::backward(INVERTED ? x : wrapped(x), raw, grad, settings);
  }
};

// The splines that the kernel is compiled for, since their bins must be in registers.
template <int BINS, class Convention> struct Bins {};
template <class... Kinds> struct Splines {};

template <class F>
__device__ __forceinline__ void with_spline(Splines<>, int, int, SplineSettings<Real>, F) {}

template <int BINS, class Convention, class... Rest, class F>
__device__ __forceinline__ void with_spline(Splines<Bins<BINS, Convention>, Rest...>, int index,
                                            int flags, SplineSettings<Real> settings, F f) {
  if (index > 0) with_spline(Splines<Rest...>{}, index - 1, flags, settings, f);
  else if (flags & INVERSE) f(SplineMap<BINS, Convention, true>{settings, bool(flags & WRAPS)});
  else f(SplineMap<BINS, Convention, false>{settings, bool(flags & WRAPS)});
}

// Call f(map) with the map that the instruction names.
template <class F>
__device__ __forceinline__ void with_map(const Instruction& i, const Real* numbers, F f) {
  const bool inverse = i.flags & INVERSE, divides = i.flags & DIVIDES;
  if (i.function < FIRST_SPLINE) {
    f(AffineMap{i.function, inverse, inverse != divides, numbers[0], numbers[1], numbers[2]});
  } else {
    const auto settings = *reinterpret_cast<const SplineSettings<Real>*>(numbers);
    with_spline(Splines<SPLINES>{}, i.function - FIRST_SPLINE, i.flags, settings, f);
  }
}

}  // namespace ck::whole
