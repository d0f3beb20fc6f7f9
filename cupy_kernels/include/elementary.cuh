// The functions of <math.h> as pointwise ops, in the form that pointwise.cuh describes.
#pragma once
#include "numbers.cuh"

namespace ck {
namespace op {

#define CK_OP static __device__ __forceinline__ Real

// Angles

struct Sin {
  CK_OP value(Real x) { return sin(x); }
  CK_OP grad0(Real g, Real x) { return g * cos(x); }
};
struct Cos {
  CK_OP value(Real x) { return cos(x); }
  CK_OP grad0(Real g, Real x) { return g * -sin(x); }
};
struct Tan {
  CK_OP value(Real x) { return tan(x); }
  CK_OP grad0(Real g, Real x) { return g * fma(value(x), value(x), Real(1)); }
};
struct Asin {
  CK_OP value(Real x) { return asin(x); }
  CK_OP grad0(Real g, Real x) { return g * rsqrt(fma(-x, x, Real(1))); }
};
struct Acos {
  CK_OP value(Real x) { return acos(x); }
  CK_OP grad0(Real g, Real x) { return -Asin::grad0(g, x); }
};
struct Atan {
  CK_OP value(Real x) { return atan(x); }
  CK_OP grad0(Real g, Real x) { return g / fma(x, x, Real(1)); }
};
struct Atan2 {
  CK_OP value(Real y, Real x) { return atan2(y, x); }
  CK_OP scale(Real y, Real x) {
    const Real square = fma(y, y, x * x);
    return square == 0 ? Real(0) : 1 / square;
  }
  CK_OP grad0(Real g, Real y, Real x) { return g * x * scale(y, x); }
  CK_OP grad1(Real g, Real y, Real x) { return g * -y * scale(y, x); }
};
struct Hypot {
  CK_OP value(Real a, Real b) { return hypot(a, b); }
  CK_OP grad0(Real g, Real a, Real b) { return g * (a / value(a, b)); }
  CK_OP grad1(Real g, Real a, Real b) { return g * (b / value(a, b)); }
};

// Hyperbolic functions

struct Sinh {
  CK_OP value(Real x) { return sinh(x); }
  CK_OP grad0(Real g, Real x) { return g * cosh(x); }
};
struct Cosh {
  CK_OP value(Real x) { return cosh(x); }
  CK_OP grad0(Real g, Real x) { return g * sinh(x); }
};
struct Asinh {
  CK_OP value(Real x) { return asinh(x); }
  CK_OP grad0(Real g, Real x) { return g * rsqrt(fma(x, x, Real(1))); }
};
struct Acosh {
  CK_OP value(Real x) { return acosh(x); }
  CK_OP grad0(Real g, Real x) { return g * rsqrt(fma(x, x, Real(-1))); }
};
struct Atanh {
  CK_OP value(Real x) { return atanh(x); }
  CK_OP grad0(Real g, Real x) { return g / fma(-x, x, Real(1)); }
};

// Powers and logarithms

constexpr Real LN_2 = 0.6931471805599453, LN_10 = 2.302585092994046;

struct Exp2 {
  CK_OP value(Real x) { return exp2(x); }
  CK_OP grad0(Real g, Real x) { return g * value(x) * LN_2; }
};
struct Expm1 {
  CK_OP value(Real x) { return expm1(x); }
  CK_OP grad0(Real g, Real x) { return g * exp(x); }
};
struct Log2 {
  CK_OP value(Real x) { return log2(x); }
  CK_OP grad0(Real g, Real x) { return g / (x * LN_2); }
};
struct Log10 {
  CK_OP value(Real x) { return log10(x); }
  CK_OP grad0(Real g, Real x) { return g / (x * LN_10); }
};
struct Log1p {
  CK_OP value(Real x) { return log1p(x); }
  CK_OP grad0(Real g, Real x) { return g / (1 + x); }
};
struct Logaddexp {
  CK_OP value(Real a, Real b) {
    const bool is_infinite = a == b && fabs(a) == infinity<Real>();
    return is_infinite ? a : fmax(a, b) + log1p(exp(-fabs(a - b)));
  }
  CK_OP grad0(Real g, Real a, Real b) { return g / (1 + exp(b - a)); }
  CK_OP grad1(Real g, Real a, Real b) { return grad0(g, b, a); }
};
struct Xlogy {
  CK_OP value(Real x, Real y) { return y != y ? y : x == 0 ? Real(0) : x * log(y); }
  CK_OP grad0(Real g, Real x, Real y) { return x == 0 && y <= 0 ? Real(0) : value(g, y); }
  CK_OP grad1(Real g, Real x, Real y) { return g * x / y; }
};

// The error function

constexpr Real ERF_SLOPE = 1.1283791670955126;  // 2 / sqrt(pi)

struct Erf {
  CK_OP value(Real x) { return erf(x); }
  CK_OP grad0(Real g, Real x) { return g * ERF_SLOPE * exp(-x * x); }
};
struct Erfc {
  CK_OP value(Real x) { return erfc(x); }
  CK_OP grad0(Real g, Real x) { return -Erf::grad0(g, x); }
};
struct Erfinv {
  CK_OP value(Real x) { return erfinv(x); }
  CK_OP grad0(Real g, Real x) { return g * (1 / ERF_SLOPE) * exp(value(x) * value(x)); }
};

// Steps. As in torch, they pass on a gradient of zeros, not none.

struct Sign {
  CK_OP value(Real x) { return Real((x > 0) - (x < 0)); }
};
struct Floor {
  CK_OP value(Real x) { return floor(x); }
};
struct Ceil {
  CK_OP value(Real x) { return ceil(x); }
};
struct Round {
  CK_OP value(Real x) { return rint(x); }
};
struct Trunc {
  CK_OP value(Real x) { return trunc(x); }
};
struct Frac {
  CK_OP value(Real x) { return x - trunc(x); }
};
struct Fmod {
  CK_OP value(Real a, Real b) { return fmod(a, b); }
  CK_OP grad0(Real g, Real, Real) { return g; }
  CK_OP grad1(Real g, Real a, Real b) { return -g * trunc(a / b); }
};
struct Remainder {
  CK_OP value(Real a, Real b) {
    const Real rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }
  CK_OP grad0(Real g, Real, Real) { return g; }
  CK_OP grad1(Real g, Real a, Real b) { return -g * (b == 0 ? a / b : rint((a - value(a, b)) / b)); }
};

#undef CK_OP

}  // namespace op
}  // namespace ck
