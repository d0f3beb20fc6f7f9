// The scalar maths of one planar layer (Rezende and Mohamed, 2015), with its derivatives:
//
//   a = w.z + b,   z' = z + tanh(a) u_hat,   u_hat = u + shift w,
//
// where the shift makes w.u_hat = softplus(w.u) - 1, so that the layer is invertible.
#pragma once
#include "numbers.cuh"

namespace ck::planar {

// tanh for a result that is stored as T, with no branch. The exponential form is good to 2e-7. That
// loses the low bits of a small h, which a long u_hat magnifies, so a polynomial serves near 0: up
// to 0.6 for float32's last bits, or just h = a for the 15 bits that a 16-bit result gets.
template <class T, class C> __device__ __forceinline__ C activation(C a) {
  const auto exponential_form = [](C x) {
    return fma(C(-2), fast_reciprocal(exp2(C(2.88539008) * x) + C(1)), C(1));
  };
  if constexpr (sizeof(T) == 2) {
    const float large = exponential_form(a);
    return fabs(a) < 0.007f ? a : large;
  } else if constexpr (sizeof(T) == 4) {
    const float s = a * a;
    const float tail = fma(fma(0.01573968f, s, -0.05230396f), s, 0.13315298f);
    const float series = fma(tail, s, -0.33332768f);
    const float small = fma(series * s, a, a), large = copysign(exponential_form(fabs(a)), a);
    return s < 0.36f ? small : large;
  } else {
    return tanh(a);
  }
}

// log for a result that is stored as T. The intrinsic is good to 4e-7 near 1, and to 3 ulps beyond.
template <class T, class C> __device__ __forceinline__ C logarithm(C x) {
  if constexpr (sizeof(T) == 2) return __logf(x);
  else return log(x);
}

// What a layer derives from s = w.u and n = |w|^2. Where w = 0 it is a plain translation.
template <class C> struct Constraint {
  C shift;
  C slope;  // softplus(s) = 1 + w.u_hat: the determinant at a = 0.

  __device__ __forceinline__ Constraint(C s, C n)
      : shift(n == C(0) ? C(0) : (softplus(-s) - C(1)) / n),
        slope(n == C(0) ? C(1) : softplus(s)) {}
};

// Carries gradients through the constraint. With g = the gradient of u_hat,
//   grad u = g + by_s w,   grad w += shift g + by_s u + 2 by_n w.
template <class C> struct ConstraintGradient {
  C by_s, by_n;

  __device__ __forceinline__ ConstraintGradient(C s, C n, C g_dot_w, C grad_slope) {
    const C by_shift = n == C(0) ? C(0) : g_dot_w / n;
    by_s = n == C(0) ? C(0) : grad_slope * sigmoid(s) - by_shift * sigmoid(-s);
    by_n = -by_shift * Constraint<C>(s, n).shift;
  }
};

// 1 + (1 - h^2) w.u_hat for h = tanh(a), as a sum of two terms that cannot cancel.
template <class C> __device__ __forceinline__ C determinant(C h, C slope) {
  return fma(fma(-h, h, C(1)), slope, h * h);
}

// determinant(h, slope) + eps in two operations, for a layer that many rows share. It is measured
// from its least value, at h^2 = 0 or 1, so that here too nothing cancels.
template <class C> struct Determinant {
  C least_at, gain, least;

  __device__ __forceinline__ static Determinant of(C slope, C eps) {
    return {slope < C(1) ? C(0) : C(1), C(1) - slope, (slope < C(1) ? slope : C(1)) + eps};
  }
  __device__ __forceinline__ C operator()(C h) const {
    return fma(fma(h, h, -least_at), gain, least);
  }

  // No value is further from 1 than a factor of 2^octaves().
  __device__ __forceinline__ C octaves() const {
    return fmax(-__log2f(float(least)), __log2f(float(least + fabs(gain))));
  }
};

// The logarithm of a product, at the price of one logarithm unless the product leaves the range.
// It will be stored as T.
template <class C, class T = C> struct LogProduct {
  C logs = 0, product = 1;

  __device__ __forceinline__ void times(C factor) {
    const C next = product * factor;
    if (next > C(1e-30) && next < C(1e30)) {
      product = next;
    } else {
      logs += logarithm<T>(factor);
    }
  }
  // The same for several factors, with one test. Subnormals flush, so no excursion goes unseen.
  template <int N> __device__ __forceinline__ void times(const C (&factors)[N]) {
    C next = product;
#pragma unroll
    for (int i = 0; i < N; ++i) next *= factors[i];
    if (next > C(1e-30) && next < C(1e30)) {
      product = next;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) logs += logarithm<T>(factors[i]);
    }
  }
  __device__ __forceinline__ C value() const { return logs + logarithm<T>(product); }
};

// N such logarithms, of factors with a common bound. One test of the bound then serves them all.
template <class C, class T, int N> struct LogProducts {
  LogProduct<C, T> each[N];
  C octaves = 0;

  // Call it before each round of `times`, with the most by which those may move a product.
  __device__ __forceinline__ void make_room(C more) {
    octaves += more;
    if (octaves > C(120)) {
#pragma unroll
      for (int i = 0; i < N; ++i) each[i] = {each[i].value(), C(1)};
      octaves = more;
    }
  }
  __device__ __forceinline__ void times(int i, C factor) { each[i].product *= factor; }
  __device__ __forceinline__ C value(int i) const { return each[i].value(); }
};

// The a with a + (slope - 1) tanh(a) = t, which inverts the layer when t = w.z' + b.
//
// The left side is odd, and for a > 0 concave if slope > 1 and convex if not. So Newton's method
// approaches the root from one side if it starts at the bracket's lower or upper end, respectively.
template <class C> __device__ __forceinline__ C solve(C t, C slope) {
  const C target = fabs(t), c = slope - C(1);
  if (!(target > C(0) && target < infinity<C>())) return t;
  const C linear = target / slope, saturated = target - c;
  C a = c > C(0) ? fmax(linear, saturated) : fmin(linear, saturated);
  // Near slope 0 the function is cubic, and both bounds are far off: a - tanh(a) > a^3 / 4.2.
  if (slope < C(0.25) && target < C(0.23)) a = fmin(a, cbrt(C(4.2) * target));
  const C low = fmin(a, target), high = fmax(a, target);
  const C tolerance = sizeof(C) == 4 ? C(1e-4) : C(4e-9);  // The next step is about its square.
  for (int iteration = 0; iteration < 64; ++iteration) {
    const C h = activation<C>(a);
    const C step = (target - fma(slope, h, a - h)) * fast_reciprocal(determinant(h, slope));
    a = fmin(fmax(a + step, low), high);
    // A step in the other direction is rounding noise.
    if (!((c > C(0) ? step : -step) > tolerance * fmin(a, C(1)))) break;
  }
  return copysign(a, t);
}

// One row's gradients in one layer. The layer adds `h u_hat` to its input x and takes w.x + b, so
//   grad x = g + by_dot w,   grad w = by_dot x,   grad b = by_dot,   grad u_hat = h g,
// where g is the gradient of its output, and h is tanh(a), negated in the inverse.
template <class C, bool Inverse> struct LayerGradient {
  C h, by_dot, by_slope;

  __device__ __forceinline__ LayerGradient(C a, C slope, C eps, C g_dot_u_hat, C grad_log_det) {
    const C t = activation<C>(a), dt = fma(-t, t, C(1)), det = determinant(t, slope);
    const C by_det = grad_log_det / (det + eps);
    const C by_a = dt * fma(C(2) * t * (C(1) - slope), by_det, g_dot_u_hat);
    // The inverse differentiates the equation in solve(): da/dt = 1/det, da/dslope = -tanh(a)/det.
    h = Inverse ? -t : t;
    by_dot = Inverse ? -by_a / det : by_a;
    by_slope = Inverse ? -dt * by_det - by_dot * t : dt * by_det;
  }
};

}  // namespace ck::planar
