// Pointwise ops, each with its value beside its gradient. Define Real before including this.
//
// grad0(g, operands...) is g times the derivative by the first operand, grad1 by the second. NaNs,
// ties and kinks are as in torch. Ops with no grad have their rule in reductions/ir/gradient.py.
#pragma once
#include "elementary.cuh"
#include "numbers.cuh"

namespace ck {
namespace op {

#define CK_OP static __device__ __forceinline__ Real

// Chains keep subnormals, for which 2^x and 1 / x would take several instructions. These take one,
// and serve where a subnormal cannot arise or cannot count.
#ifdef CK_EMULATOR
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
inline float quick_exp2(float x) { return flushed(exp2f(x)); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }
#else
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif
__device__ __forceinline__ double quick_reciprocal(double x) { return 1 / x; }

// For arguments at or below zero, where the error that grows with |x| has nothing left to spoil.
__device__ __forceinline__ float quick_exp(float x) { return quick_exp2(x * 1.44269504f); }
__device__ __forceinline__ double quick_exp(double x) { return exp(x); }

// The same as the square of e^(x / 2), which keeps subnormals: three instructions, where expf has eight.
__device__ __forceinline__ float squared_exp(float x) {
  const float root = quick_exp2(x * 0.72134752f);
  return root * root;
}
__device__ __forceinline__ double squared_exp(double x) { return exp(x); }

// Four times the value is never subnormal, so both quick functions serve.
__device__ __forceinline__ float logistic(float x) {
  return quick_reciprocal(quick_exp2(fmaf(x, -1.44269504f, -2.0f)) + 0.25f) * 0.25f;
}
__device__ __forceinline__ double logistic(double x) { return sigmoid(x); }

// The normal distribution function, within 1.5e-7. The polynomial is a weighted minimax fit to
// the log2 of the tail, and takes half the instructions of erff.
__device__ __forceinline__ float normal_cdf(float x) {
  const float t = fabsf(x);
  float p = fmaf(-6.0421295e-07f, t, 1.08431542e-05f);
  p = fmaf(fmaf(fmaf(p, t, -4.3670867e-05f), t, -4.89449158e-04f), t, 7.51896916e-03f);
  p = fmaf(fmaf(fmaf(p, t, -5.27944014e-02f), t, -0.459120783f), t, -1.15111337f);
  const float tail = quick_exp2(fmaf(p, t, -1.0f));
  return x > 0 ? 1 - tail : tail;
}
__device__ __forceinline__ double normal_cdf(double x) { return erfc(x * -0.7071067811865476) / 2; }

// log(1 + x) for x from 0 to 1, as a least-squares polynomial: log1pf is long, and branches.
__device__ __forceinline__ float unit_log1p(float x) {
  float p = fmaf(fmaf(0.00521882996f, x, -0.0294774547f), x, 0.0782410123f);
  p = fmaf(fmaf(fmaf(p, x, -0.136716493f), x, 0.191149112f), x, -0.248472968f);
  return x * fmaf(fmaf(fmaf(p, x, 0.333201123f), x, -0.499995962f), x, 1.0f);
}
__device__ __forceinline__ double unit_log1p(double x) { return log1p(x); }

// fmax and fmin drop a NaN; these keep it.
template <class T> __device__ __forceinline__ T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ __forceinline__ T smaller(T a, T b) { return a < b || a != a ? a : b; }
#if !defined(CK_EMULATOR) && __CUDA_ARCH__ >= 800
__device__ __forceinline__ float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// Arithmetic

struct Add {
  CK_OP value(Real a, Real b) { return a + b; }
  CK_OP identity() { return 0; }
};
struct Sub {
  CK_OP value(Real a, Real b) { return a - b; }
};
struct Mul {
  CK_OP value(Real a, Real b) { return a * b; }
  CK_OP identity() { return 1; }
};
struct Div {
  CK_OP value(Real a, Real b) { return a / b; }
};
struct Neg {
  CK_OP value(Real x) { return -x; }
};
struct Abs {
  CK_OP value(Real x) { return fabs(x); }
  CK_OP grad0(Real g, Real x) { return g * Real((x > 0) - (x < 0)); }
};
struct Reciprocal {
  CK_OP value(Real x) { return 1 / x; }
  CK_OP grad0(Real g, Real x) { return -g * (value(x) * value(x)); }
};
struct Sqrt {
  CK_OP value(Real x) { return sqrt(x); }
  CK_OP grad0(Real g, Real x) { return g / (2 * value(x)); }
};
struct Rsqrt {
  CK_OP value(Real x) { return rsqrt(x); }
  CK_OP grad0(Real g, Real x) { return Real(-0.5) * g * value(x) * value(x) * value(x); }
};
struct Exp {
  CK_OP value(Real x) { return exp(x); }
  CK_OP grad0(Real g, Real x) { return g * value(x); }
};
struct Log {
  CK_OP value(Real x) { return log(x); }
  CK_OP grad0(Real g, Real x) { return g / x; }
};
struct Pow {
  // The tests on the exponent fold away when it is a constant.
  CK_OP value(Real x, Real e) { return e == 1 ? x : e == 2 ? x * x : e == 3 ? x * x * x : pow(x, e); }
  CK_OP grad0(Real g, Real x, Real e) { return e == 0 ? Real(0) : g * (e * value(x, e - 1)); }
  CK_OP grad1(Real g, Real x, Real e) { return g * (x == 0 && e >= 0 ? 0 : value(x, e) * log(x)); }
};
// Exact at both ends.
struct Lerp {
  CK_OP value(Real a, Real b, Real w) { return fabs(w) < Real(0.5) ? fma(w, b - a, a) : fma(w - 1, b - a, b); }
  CK_OP grad2(Real g, Real a, Real b, Real) { return g * (b - a); }
};

// Bounds

struct Maximum {
  CK_OP value(Real a, Real b) { return larger(a, b); }
  CK_OP identity() { return -infinity<Real>(); }
  CK_OP grad0(Real g, Real a, Real b) { return a < b ? 0 : a == b ? g / 2 : g; }
  CK_OP grad1(Real g, Real a, Real b) { return grad0(g, b, a); }
};
struct Minimum {
  CK_OP value(Real a, Real b) { return smaller(a, b); }
  CK_OP identity() { return infinity<Real>(); }
  CK_OP grad0(Real g, Real a, Real b) { return Maximum::grad0(g, b, a); }
  CK_OP grad1(Real g, Real a, Real b) { return Maximum::grad0(g, a, b); }
};
struct ClampMin {
  CK_OP value(Real x, Real low) { return larger(x, low); }
  CK_OP grad0(Real g, Real x, Real low) { return x >= low ? g : 0; }
  CK_OP grad1(Real g, Real x, Real low) { return x < low ? g : 0; }
};
struct ClampMax {
  CK_OP value(Real x, Real high) { return smaller(x, high); }
  CK_OP grad0(Real g, Real x, Real high) { return x <= high ? g : 0; }
  CK_OP grad1(Real g, Real x, Real high) { return x > high ? g : 0; }
};
struct Clamp {
  CK_OP value(Real x, Real low, Real high) { return smaller(larger(x, low), high); }
  CK_OP grad0(Real g, Real x, Real low, Real high) { return x >= low && x <= high ? g : 0; }
  CK_OP grad1(Real g, Real x, Real low, Real high) { return x < low && low < high ? g : 0; }
  CK_OP grad2(Real g, Real x, Real low, Real high) { return x > high || high < low ? g : 0; }
};

// Activations

struct Relu {
  CK_OP value(Real x) { return larger(x, Real(0)); }
  CK_OP grad0(Real g, Real x) { return x <= 0 ? 0 : g; }
};
struct LeakyRelu {
  CK_OP value(Real x, Real slope) { return x > 0 ? x : x * slope; }
  CK_OP grad0(Real g, Real x, Real slope) { return x > 0 ? g : g * slope; }
};
struct Prelu : LeakyRelu {
  CK_OP grad1(Real g, Real x, Real) { return x > 0 ? 0 : g * x; }
};
struct Elu {
  CK_OP value(Real x, Real alpha) { return x > 0 ? x : alpha * expm1(x); }
  CK_OP grad0(Real g, Real x, Real alpha) { return x <= 0 ? g * alpha * exp(x) : g; }
};
struct Celu {
  CK_OP value(Real x, Real alpha) { return x > 0 ? x : alpha * expm1(x * (1 / alpha)); }
  CK_OP grad0(Real g, Real x, Real alpha) { return x <= 0 ? g * exp(x * (1 / alpha)) : g; }
};
struct Sigmoid {
  CK_OP value(Real x) { return logistic(x); }
  // The slope is even, and on the lower side s (1 - s) does not cancel.
  CK_OP grad0(Real g, Real x) {
    const Real s = logistic(-fabs(x));
    return g * fma(-s, s, s);
  }
};
struct Tanh {
  CK_OP value(Real x) { return tanh(x); }
  CK_OP grad0(Real g, Real x) { return g * fma(-value(x), value(x), Real(1)); }
};
struct Silu {
  CK_OP value(Real x) { return x * Sigmoid::value(x); }
  CK_OP grad0(Real g, Real x) {
    const Real s = Sigmoid::value(x);
    return g * s * fma(x, 1 - s, Real(1));
  }
};
struct Softplus {
  CK_OP value(Real x, Real beta, Real threshold) {
    const Real z = x * beta;
    return z > threshold ? x : (fmax(z, Real(0)) + unit_log1p(exp(-fabs(z)))) * (1 / beta);
  }
  CK_OP grad0(Real g, Real x, Real beta, Real threshold) {
    return x * beta > threshold ? g : g * Sigmoid::value(x * beta);
  }
};
struct Logsigmoid {
  CK_OP value(Real x) { return fmin(x, Real(0)) - unit_log1p(exp(-fabs(x))); }
  CK_OP grad0(Real g, Real x) { return g * Sigmoid::value(-x); }
};
struct Gelu {
  CK_OP value(Real x) { return x * normal_cdf(x); }
  CK_OP grad0(Real g, Real x) {
    return g * fma(x * Real(0.3989422804014327), quick_exp(Real(-0.5) * x * x), normal_cdf(x));
  }
};
// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
struct GeluTanh {
  static constexpr Real LINEAR = 1.5957691216057308, CUBIC = 1.5957691216057308 * 0.044715;
  CK_OP gate(Real x) { return Sigmoid::value(x * fma(x * x, Real(CUBIC), Real(LINEAR))); }
  CK_OP value(Real x) { return x * gate(x); }
  CK_OP grad0(Real g, Real x) {
    return g * gate(x) * fma(x * (1 - gate(x)), fma(x * x, 3 * CUBIC, Real(LINEAR)), Real(1));
  }
};
// With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2). Past 20 that rounds to 1.
struct Mish {
  CK_OP value(Real x) {
    const Real e = squared_exp(fmin(x, Real(20))), n = e * (e + 2);
    return x * (n * quick_reciprocal(n + 2));
  }
  CK_OP grad0(Real g, Real x) {
    const Real e = squared_exp(fmin(x, Real(20))), n = e * (e + 2), r = quick_reciprocal(n + 2);
    return x > 20 ? g : g * r * fma(4 * x, e * r * (e + 1), n);
  }
};
struct Hardtanh {
  CK_OP value(Real x, Real low, Real high) { return Clamp::value(x, low, high); }
  CK_OP grad0(Real g, Real x, Real low, Real high) { return x <= low || x >= high ? 0 : g; }
};
struct Hardsigmoid {
  CK_OP value(Real x) { return Clamp::value(x + 3, 0, 6) * (Real(1) / 6); }
  CK_OP grad0(Real g, Real x) { return x > -3 && x < 3 ? g * (Real(1) / 6) : 0; }
};
struct Hardswish {
  CK_OP value(Real x) { return x * Hardsigmoid::value(x); }
  CK_OP grad0(Real g, Real x) { return x <= -3 ? 0 : x < 3 ? g * fma(x, Real(1) / 3, Real(0.5)) : g; }
};
struct Hardshrink {
  CK_OP value(Real x, Real width) { return fabs(x) <= width ? 0 : x; }
  CK_OP grad0(Real g, Real x, Real width) { return value(x, width) == 0 ? 0 : g; }
};
struct Softshrink : Hardshrink {
  CK_OP value(Real x, Real width) { return x - Clamp::value(x, -width, width); }
};
struct Threshold {
  CK_OP value(Real x, Real limit, Real other) { return x <= limit ? other : x; }
  CK_OP grad0(Real g, Real x, Real limit, Real) { return x <= limit ? 0 : g; }
};

// Tests, which give 0 or 1, and choices

struct Equal {
  CK_OP value(Real a, Real b) { return a == b; }
};
struct NotEqual {
  CK_OP value(Real a, Real b) { return a != b; }
};
struct Less {
  CK_OP value(Real a, Real b) { return a < b; }
};
struct LessEqual {
  CK_OP value(Real a, Real b) { return a <= b; }
};
struct Greater {
  CK_OP value(Real a, Real b) { return a > b; }
};
struct GreaterEqual {
  CK_OP value(Real a, Real b) { return a >= b; }
};
struct IsNan {
  CK_OP value(Real x) { return x != x; }
};
struct IsInf {
  CK_OP value(Real x) { return fabs(x) == infinity<Real>(); }
};
struct IsFinite {
  CK_OP value(Real x) { return fabs(x) < infinity<Real>(); }
};
struct Not {
  CK_OP value(Real x) { return x == 0; }
};
struct And {
  CK_OP value(Real a, Real b) { return a != 0 && b != 0; }
};
struct Or {
  CK_OP value(Real a, Real b) { return a != 0 || b != 0; }
};
struct Xor {
  CK_OP value(Real a, Real b) { return (a != 0) != (b != 0); }
};
struct Where {
  CK_OP value(Real condition, Real then, Real otherwise) { return condition != 0 ? then : otherwise; }
};

// Parts of losses. As in torch, a failed assertion ends the CUDA context.

struct ClassIndex {
  CK_OP value(Real target, Real classes, Real ignore_index) {
    assert(target == ignore_index || (target >= 0 && target < classes));
    return target;
  }
};
struct BinaryCrossEntropy {
  CK_OP value(Real probability, Real target) {
    assert(probability >= 0 && probability <= 1 && target >= 0 && target <= 1);
    const Real lowest = -100;
    return (target - 1) * fmax(log1p(-probability), lowest) - target * fmax(log(probability), lowest);
  }
  CK_OP grad0(Real g, Real p, Real target) { return g * (p - target) / fmax((1 - p) * p, Real(1e-12)); }
  CK_OP grad1(Real g, Real p, Real) { return -g * log(p / (1 - p)); }
};
// The same from a logit, with a weight for the positive class. No small tail is left to cancel.
struct LogisticLoss {
  CK_OP value(Real x, Real target, Real weight) {
    const Real scale = fma(weight - 1, target, Real(1));
    return ((1 - target) * x - scale * fmin(x, Real(0))) + scale * unit_log1p(exp(-fabs(x)));
  }
  CK_OP grad0(Real g, Real x, Real target, Real weight) {
    return g * ((1 - target) * Sigmoid::value(x) - weight * target * Sigmoid::value(-x));
  }
  CK_OP grad1(Real g, Real x, Real, Real weight) { return -g * fma(weight - 1, Logsigmoid::value(x), x); }
  CK_OP grad2(Real g, Real x, Real target, Real) { return -g * target * Logsigmoid::value(x); }
};
struct Huber {
  CK_OP value(Real x, Real delta) { return fabs(x) < delta ? x * x / 2 : delta * (fabs(x) - delta / 2); }
  CK_OP grad0(Real g, Real x, Real delta) { return g * Clamp::value(x, -delta, delta); }
};

// Ops that only the generator and gradient.py use

template <class T> struct RoundTo {
  CK_OP value(Real x) { return Real(T(x)); }
};
// `then` where a and b are equal or both NaN, and `otherwise` elsewhere.
struct WhereSame {
  CK_OP value(Real a, Real b, Real then, Real otherwise) {
    return a == b || (a != a && b != b) ? then : otherwise;
  }
};
template <class Op, int OPERAND> struct Grad {
  template <class... Operand> CK_OP value(Real g, Operand... x) {
    if constexpr (OPERAND == 0) return Op::grad0(g, x...);
    else if constexpr (OPERAND == 1) return Op::grad1(g, x...);
    else return Op::grad2(g, x...);
  }
};

#undef CK_OP

}  // namespace op
}  // namespace ck
