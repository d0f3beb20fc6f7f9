// The scalar maths of one radial layer, in either direction.
//
// With d = x - center, both directions are x + pull * d, where pull depends on |d| alone. In terms
// of the radius r on the layer's input side, gamma = alpha + beta > 0 and q = 1 / (alpha + r):
//   across d the layer stretches by  s = 1 + beta q         = (r + gamma) q
//   along d it stretches by          t = 1 + alpha beta q^2 = (r (r + 2 alpha) + alpha gamma) q^2
// The forms on the right cannot cancel.
#pragma once
#include "numbers.cuh"

namespace ck {

// log(1 + excess), given also 1 + excess without cancellation: accurate near 1 and near 0.
template <class T> __device__ __forceinline__ T log_of_stretch(T excess, T stretch) {
  return excess > T(-0.5) ? log1p(excess) : log(stretch);
}

// A raw alpha or gamma, held where the reciprocal of its softplus still leaves room to multiply.
template <class T> __device__ __forceinline__ T held(T raw) {
  constexpr T LOWEST = sizeof(T) == 8 ? -690 : -69;
  return raw < LOWEST ? LOWEST : raw;
}

template <class T> struct RadialGradient {
  T distance, alpha, gamma;
};

template <class T, bool INVERTED> struct RadialStep {
  T alpha, gamma, r;

  // The step that a point takes from `distance` away from the center.
  __device__ __forceinline__ static RadialStep at(T alpha, T gamma, T distance) {
    if constexpr (!INVERTED) return {alpha, gamma, distance};
    // The positive root of r^2 + k r - alpha distance, rationalised where it would cancel.
    const T k = gamma - distance;
    const T sum = sqrt(k * k + T(4) * alpha * distance) + fabs(k);
    return {alpha, gamma, k > T(0) ? T(2) * alpha * distance / sum : T(0.5) * sum};
  }

  __device__ __forceinline__ T pull() const {
    if constexpr (INVERTED) return (alpha - gamma) * fast_reciprocal(r + gamma);
    return (gamma - alpha) * fast_reciprocal(alpha + r);
  }

  __device__ __forceinline__ T along(T q) const {
    return r * q * ((r + T(2) * alpha) * q) + alpha * q * (gamma * q);
  }

  __device__ __forceinline__ T log_det(int dim) const {
    const T q = fast_reciprocal(alpha + r);
    const T excess = (gamma - alpha) * q;
    const T sum = T(dim - 1) * log_of_stretch(excess, (r + gamma) * q) +
                  log_of_stretch(alpha * q * excess, along(q));
    return INVERTED ? -sum : sum;
  }

  // A held alpha or gamma matters only to an r of its own size, where both stretches go as
  // gamma / alpha. This is what log_det() then lacks.
  __device__ __forceinline__ T lost_log_det(int dim, T raw_alpha, T raw_gamma) const {
    constexpr T NEAR = 1 << 30;
    const T of_alpha = r < alpha * NEAR ? held(raw_alpha) - raw_alpha : T(0);
    const T of_gamma = r < gamma * NEAR ? held(raw_gamma) - raw_gamma : T(0);
    return T(INVERTED ? -dim : dim) * (of_alpha - of_gamma);
  }

  // The chain rule from the gradients of pull() and log_det().
  __device__ __forceinline__ RadialGradient<T> backward(T grad_pull, T grad_log_det,
                                                        int dim) const {
    const T q = fast_reciprocal(alpha + r), p = fast_reciprocal(r + gamma);
    const T excess = (gamma - alpha) * q, s = (r + gamma) * q;
    const T over_t = fast_reciprocal(along(q));

    const T grad_sum = INVERTED ? -grad_log_det : grad_log_det;
    const T grad_log_s = T(dim - 1) * grad_sum;
    const T grad_t = grad_sum * over_t;
    // s = 1 + excess and t = 1 + alpha q excess; the pull is s - 1, or 1 / s - 1 when inverted.
    const T over_s = (alpha + r) * p;
    const T grad_s = grad_log_s * over_s + (INVERTED ? -grad_pull * over_s * over_s : grad_pull);
    const T grad_excess = grad_s + grad_t * (alpha * q);

    // The order of the factors keeps the products in range when alpha is tiny.
    const T grad_r = -excess * (q * (grad_excess + grad_t * (alpha * q)));
    const T grad_alpha = q * (grad_t * excess * r * q - grad_excess * s);
    const T grad_gamma = q * grad_excess;
    if constexpr (!INVERTED) return {grad_r, grad_alpha, grad_gamma};
    // r is defined by r s = distance, whose slope in r is t. At the center, t may be next to 0.
    const T grad_distance = r == T(0) ? T(0) : grad_r * over_t;
    const T moved = grad_distance * r * q;
    return {grad_distance, grad_alpha + moved * s, grad_gamma - moved};
  }
};

}  // namespace ck
