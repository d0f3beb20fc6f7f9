// The scalar maths of one planar layer (Rezende and Mohamed, 2015), with its derivatives:
//
//   a = w.z + b,   z' = z + tanh(a) u_hat,   u_hat = u + shift w,
//
// where the shift makes w.u_hat = softplus(w.u) - 1, so that the layer is invertible.
#pragma once
#include "numbers.cuh"

namespace ck::planar {

// What a layer derives from s = w.u and n = |w|^2. Where w = 0 it is a plain translation.
template <class C> struct Constraint {
  C shift;
  C slope;  // softplus(s) = 1 + w.u_hat: the determinant at a = 0.

  __device__ __forceinline__ Constraint(C s, C n)
      : shift(n == C(0) ? C(0) : (softplus(-s) - C(1)) / n), slope(n == C(0) ? C(1) : softplus(s)) {}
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

// The logarithm of a product, at the price of one logarithm unless the product leaves the range.
template <class C> struct LogProduct {
  C logs = 0, product = 1;

  __device__ __forceinline__ void times(C factor) {
    const C next = product * factor;
    if (next > C(1e-30) && next < C(1e30)) {
      product = next;
    } else {
      logs += log(factor);
    }
  }
  __device__ __forceinline__ C value() const { return logs + log(product); }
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
    const C h = tanh(a);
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
    const C t = tanh(a), dt = fma(-t, t, C(1)), det = determinant(t, slope);
    const C by_det = grad_log_det / (det + eps);
    const C by_a = dt * fma(C(2) * t * (C(1) - slope), by_det, g_dot_u_hat);
    // The inverse differentiates the equation in solve(): da/dt = 1/det, da/dslope = -tanh(a)/det.
    h = Inverse ? -t : t;
    by_dot = Inverse ? -by_a / det : by_a;
    by_slope = Inverse ? -dt * by_det - by_dot * t : dt * by_det;
  }
};

}  // namespace ck::planar
