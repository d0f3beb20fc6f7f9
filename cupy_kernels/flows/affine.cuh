// The affine map of a coupling layer, for one element, with the interface of ck::Spline.
//
// The parameters are (shift, a), and y = x exp(a / (1 + clip |a|)) + shift. The soft clip, which
// is zuko's, keeps the scale between slope and 1 / slope.
#pragma once
#include "spline.cuh"

namespace ck {

template <class C, bool INVERTED> struct Affine {
  using Settings = SplineSettings<C>;  // Only `clip` is read.
  static constexpr int PARAMETERS = 2;

  __device__ static Mapped<C> forward(C input, const C* raw, const Settings& settings) {
    const C log_scale = raw[1] / (1 + fabs(raw[1]) * settings.clip);
    if constexpr (INVERTED) return {(input - raw[0]) * exp(-log_scale), -log_scale};
    return {input * exp(log_scale) + raw[0], log_scale};
  }

  // Return the input's gradient, and replace the raw parameters by theirs.
  __device__ static C backward(C input, C* raw, Mapped<C> grad, const Settings& settings) {
    const C shrink = 1 / (1 + fabs(raw[1]) * settings.clip);
    const C grad_input = grad.value * exp(INVERTED ? -raw[1] * shrink : raw[1] * shrink);
    const C grad_log_scale = INVERTED ? -grad_input * (input - raw[0]) - grad.log_det
                                     : grad_input * input + grad.log_det;
    raw[0] = INVERTED ? -grad_input : grad.value;
    raw[1] = grad_log_scale * shrink * shrink;
    return grad_input;
  }
};

}  // namespace ck
