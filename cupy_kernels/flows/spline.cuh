// The monotone rational-quadratic spline of Durkan and others (2019), for one element.
//
// With K bins, an element's parameters are K width logits, K height logits and K - 1 derivative
// logits, in a row. Nothing is kept for backward: it finds the bin again from the same row.
// `Row` is a pointer to it, or a type that can be indexed and advanced like one.
#pragma once
#include "numbers.cuh"

namespace ck {

// A value and the logarithm of its derivative, or the gradients of the two.
template <class C> struct Mapped {
  C value, log_det;
};

// Logits are at most 0 or softly clipped here, so the rounding of x log2(e) costs a few ulps of
// the terms that matter.
__device__ __forceinline__ float exp_of_logit(float x) { return __expf(x); }
__device__ __forceinline__ double exp_of_logit(double x) { return exp(x); }

template <class C> struct SplineSettings {
  C bound;
  C logit_scale, min_width, min_height, min_derivative;  // NflowsConvention
  C clip;                                                // ZukoConvention: 1 / |ln slope|
};

// A convention turns raw parameters into softmax logits and into derivatives at the knots.
struct NflowsConvention {
  static constexpr bool BOUNDED_LOGITS = false;

  template <class C> __device__ static C logit(C raw, const SplineSettings<C>& settings) {
    return raw * settings.logit_scale;
  }
  template <class C> __device__ static C logit_slope(C, const SplineSettings<C>& settings) {
    return settings.logit_scale;
  }
  template <class C> __device__ static C derivative(C raw, const SplineSettings<C>& settings) {
    return settings.min_derivative + softplus(raw);
  }
  template <class C> __device__ static C derivative_slope(C raw, C, const SplineSettings<C>&) {
    return sigmoid(raw);
  }
};

struct ZukoConvention {
  static constexpr bool BOUNDED_LOGITS = true;

  template <class C> __device__ static C shrink(C raw, C clip) {
    return fast_reciprocal(C(1) + fabs(raw) * clip);
  }
  template <class C> __device__ static C logit(C raw, const SplineSettings<C>& settings) {
    return raw * shrink(raw, 2 * settings.clip);
  }
  template <class C> __device__ static C logit_slope(C raw, const SplineSettings<C>& settings) {
    const C factor = shrink(raw, 2 * settings.clip);
    return factor * factor;
  }
  template <class C> __device__ static C derivative(C raw, const SplineSettings<C>& settings) {
    return exp(raw * shrink(raw, settings.clip));
  }
  template <class C>
  __device__ static C derivative_slope(C raw, C derivative, const SplineSettings<C>& settings) {
    const C factor = shrink(raw, settings.clip);
    return derivative * factor * factor;
  }
};

// One bin's extent along the x or the y axis: a softmax cuts [-bound, bound] into K parts.
template <class C, int K, class Convention> struct BinExtent {
  C start, size;
  C offset;               // position - start, on the axis that was searched.
  C peak, inverse_total;  // The softmax is exp(logit - peak) * inverse_total.
  C below, share;         // Its sum over the earlier bins, and its value in this one.
  C spread;               // The length that the softmax shares out, after the minimum sizes.

  // With SEARCH, set `bin` to the one that holds `position`; otherwise measure the given bin.
  template <bool SEARCH, class Row>
  __device__ __forceinline__ void measure(Row raw, C min_fraction, C position, int& bin,
                                          const SplineSettings<C>& settings) {
    C weight[K];
#pragma unroll
    for (int i = 0; i < K; ++i) weight[i] = Convention::logit(raw[i], settings);
    peak = 0;
    if constexpr (!Convention::BOUNDED_LOGITS) {
      peak = weight[0];
#pragma unroll
      for (int i = 1; i < K; ++i) peak = fmax(peak, weight[i]);
    }
    C total = 0;
#pragma unroll
    for (int i = 0; i < K; ++i) {
      weight[i] = SEARCH ? exp(weight[i] - peak) : exp_of_logit(weight[i] - peak);
      total += weight[i];
    }
    inverse_total = fast_reciprocal(total);
    const C min_size = 2 * settings.bound * min_fraction;
    spread = 2 * settings.bound - K * min_size;
    const C length_per_weight = spread * inverse_total;

    // Selects rather than weight[bin], which would move the array out of registers.
    if constexpr (SEARCH) bin = 0;
    C running = 0, earlier = 0, own = weight[0];
#pragma unroll
    for (int i = 1; i < K; ++i) {
      running += weight[i - 1];
      const C knot = running * length_per_weight + (i * min_size - settings.bound);
      if (SEARCH ? knot <= position : i <= bin) {
        earlier = running;
        own = weight[i];
        if constexpr (SEARCH) bin = i;
      }
    }
    start = earlier * length_per_weight + (bin * min_size - settings.bound);
    size = own * length_per_weight + min_size;
    below = earlier * inverse_total;
    share = own * inverse_total;
    if constexpr (SEARCH) {
      offset = scaled_offset(weight, bin, position, settings.bound, min_size) * inverse_total;
    }
  }

  // (position - start) times the sum of the weights. In a narrow bin the two nearly cancel, and
  // the rounding of `start` would be most of the result's error, so this one sum is in double.
  __device__ __forceinline__ static C scaled_offset(const C (&weight)[K], int bin, double position,
                                                    double bound, double min_size) {
    double total = 0, earlier = 0;
#pragma unroll
    for (int i = 0; i < K; ++i) {
      if (i == bin) earlier = total;
      total += weight[i];
    }
    return C((position + bound - bin * min_size) * total - (2 * bound - K * min_size) * earlier);
  }

  // Replace the raw parameters by their gradients.
  template <class Row>
  __device__ __forceinline__ void backward(Row raw, int bin, C grad_start, C grad_size,
                                           const SplineSettings<C>& settings) const {
    const C scale = spread * inverse_total;
    const C before = scale * (grad_start * (1 - below) - grad_size * share);
    const C within = scale * (grad_size * (1 - share) - grad_start * below);
    const C after = scale * (-grad_start * below - grad_size * share);
#pragma unroll
    for (int i = 0; i < K; ++i) {
      const C weight = exp_of_logit(Convention::logit(raw[i], settings) - peak);
      const C factor = i < bin ? before : i == bin ? within : after;
      raw[i] = factor * weight * Convention::logit_slope(raw[i], settings);
    }
  }
};

template <class C, int K, class Convention, bool INVERTED> class Spline {
 public:
  using Settings = SplineSettings<C>;
  static constexpr int PARAMETERS = 3 * K - 1;

  template <class Row>
  __device__ static Mapped<C> forward(C input, Row raw, const Settings& settings) {
    if (fabs(input) >= settings.bound) return {input, C(0)};
    const Spline at(input, raw, settings);
    const C ratio = at.s * at.inverse_denominator;
    const C log_slope = log(ratio * ratio * at.bend);
    if constexpr (INVERTED) return {at.width.start + at.width.size * at.t, -log_slope};
    return {at.height.start + at.height.size * at.lower * at.inverse_denominator, log_slope};
  }

  // Return the input's gradient, and replace the raw parameters by theirs.
  template <class Row>
  __device__ static C backward(C input, Row raw, Mapped<C> grad, const Settings& settings) {
    if (fabs(input) >= settings.bound) {
#pragma unroll
      for (int i = 0; i < PARAMETERS; ++i) raw[i] = 0;
      return grad.value;
    }
    return Spline(input, raw, settings).pull_back(raw, grad, settings);
  }

 private:
  int bin;
  BinExtent<C, K, Convention> width, height;
  C inverse_width;
  C s, d0, d1;  // The bin's mean slope, and the derivatives at its ends.
  C t, u;       // The position in the bin, and 1 - t.
  // y = y0 + H lower / (lower + upper) and dy/dx = s^2 bend / (lower + upper)^2. Each of the three
  // is a sum of positive terms, so none cancels.
  C lower, upper, bend, inverse_denominator;

  // Rounding can leave a point just outside its bin. NaN stays NaN.
  __device__ static C unit_clamp(C x) { return x < 0 ? C(0) : x > 1 ? C(1) : x; }

  template <class Row>
  __device__ __forceinline__ Spline(C input, Row raw, const Settings& settings) {
    if constexpr (INVERTED) {
      height.template measure<true>(raw + K, settings.min_height, input, bin, settings);
      width.template measure<false>(raw, settings.min_width, input, bin, settings);
    } else {
      width.template measure<true>(raw, settings.min_width, input, bin, settings);
      height.template measure<false>(raw + K, settings.min_height, input, bin, settings);
    }
    const Row inner = raw + 2 * K;
    d0 = bin > 0 ? Convention::derivative(inner[bin - 1], settings) : C(1);
    d1 = bin < K - 1 ? Convention::derivative(inner[bin], settings) : C(1);
    inverse_width = fast_reciprocal(width.size);
    s = height.size * inverse_width;

    if constexpr (INVERTED) {
      solve(unit_clamp(height.offset / height.size));
    } else {
      t = unit_clamp(width.offset * inverse_width);
      u = 1 - t;
    }
    lower = t * (s * t + d0 * u);
    upper = u * (s * u + d1 * t);
    bend = d1 * t * t + 2 * s * t * u + d0 * u * u;
    inverse_denominator = fast_reciprocal(lower + upper);
  }

  // Find t from e = (y - y0) / H, in a form whose discriminant cannot go negative.
  __device__ __forceinline__ void solve(C e) {
    const C q = d0 * (1 - e) - d1 * e;
    const C product = 4 * s * s * e * (1 - e);
    const C sum = fabs(q) + sqrt(q * q + product);
    const C left = 2 * s * e;
    const C right = q < 0 ? product * fast_reciprocal(sum) : sum;
    const C inverse_whole = fast_reciprocal(left + right);
    t = left * inverse_whole;
    u = right * inverse_whole;
  }

  template <class Row>
  __device__ __forceinline__ C pull_back(Row raw, Mapped<C> grad, const Settings& settings) const {
    const C tu = t * u;
    const C inverse_bend = fast_reciprocal(bend);
    const C inverse_square = inverse_denominator * inverse_denominator;
    const C slope = s * s * bend * inverse_square;
    const C log_slope_by_x = 2 * inverse_width *
                             ((d1 * t + s * (u - t) - d0 * u) * inverse_bend -
                              (d0 + d1 - 2 * s) * (u - t) * inverse_denominator);

    // The gradients of x, y and ld of the forward map. The inverse is differentiated implicitly:
    // it moves the parameters as the forward map would under the opposite gradients.
    C grad_x, grad_y, grad_ld;
    if constexpr (INVERTED) {
      grad_x = -grad.value;
      grad_ld = -grad.log_det;
      grad_y = (grad_x - grad_ld * log_slope_by_x) / slope;
    } else {
      grad_y = grad.value;
      grad_ld = grad.log_det;
      grad_x = grad_y * slope + grad_ld * log_slope_by_x;
    }

    const C through_y = grad_y * height.size * tu * inverse_square;
    const C through_denominator = 2 * tu * inverse_denominator;
    const C grad_d0 = through_y * upper + grad_ld * (u * u * inverse_bend - through_denominator);
    const C grad_d1 = grad_ld * (t * t * inverse_bend - through_denominator) - through_y * lower;
    // Scaling s, d0 and d1 together leaves y as it is and adds the logarithm of the factor to ld.
    const C grad_log_s = grad_ld - d0 * grad_d0 - d1 * grad_d1;
    const C grad_width = -grad_x * t - grad_log_s * inverse_width;
    const C grad_height =
        grad_y * lower * inverse_denominator + grad_log_s * fast_reciprocal(height.size);
    width.backward(raw, bin, -grad_x, grad_width, settings);
    height.backward(raw + K, bin, grad_y, grad_height, settings);

    const Row inner = raw + 2 * K;
    const C left = bin > 0 ? Convention::derivative_slope(inner[bin - 1], d0, settings) : C(0);
    const C right = bin < K - 1 ? Convention::derivative_slope(inner[bin], d1, settings) : C(0);
#pragma unroll
    for (int i = 0; i < K - 1; ++i) inner[i] = 0;
    if (bin > 0) inner[bin - 1] = grad_d0 * left;
    if (bin < K - 1) inner[bin] = grad_d1 * right;
    return INVERTED ? -grad_y : grad_x;
  }
};

}  // namespace ck
