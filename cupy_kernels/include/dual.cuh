// Dual numbers, which give the derivatives of the functions of `bridge.elementwise`. A dual of
// duals gives second derivatives. Kinks and ties are as in torch.
//
// All of this is in the global namespace, beside the math functions that it overloads.
#pragma once
#include "runtime/standard.cuh"

// A value that does not depend on the chosen argument has no slope, rather than a slope of zero,
// which an infinite derivative further on would turn into NaN. The compiler folds the flag away.
template <class V> struct CkDual {
  V value, slope;
  bool varies;

  CkDual() = default;
  __device__ CkDual(double constant) : value(constant), slope(0), varies(false) {}
  __device__ CkDual(V value, V slope, bool varies) : value(value), slope(slope), varies(varies) {}
  __device__ explicit operator int() const { return int(value); }

  // A function of a and b, from its value and its derivatives by each.
  static __device__ __forceinline__ CkDual of(V value, CkDual a, V by_a, CkDual b, V by_b) {
    const V from_a = by_a * a.slope, from_b = by_b * b.slope;
    const V slope = a.varies ? (b.varies ? from_a + from_b : from_a) : b.varies ? from_b : V(0);
    return {value, slope, a.varies || b.varies};
  }

#define CK_ARITHMETIC(op, by_a, by_b)                                                \
  friend __device__ __forceinline__ CkDual operator op(CkDual a, CkDual b) {         \
    const V y = a.value op b.value;                                                  \
    return of(y, a, by_a, b, by_b);                                                  \
  }                                                                                  \
  __device__ __forceinline__ CkDual& operator op##=(CkDual b) { return *this = *this op b; }
  CK_ARITHMETIC(+, V(1), V(1))
  CK_ARITHMETIC(-, V(1), V(-1))
  CK_ARITHMETIC(*, b.value, a.value)
  CK_ARITHMETIC(/, 1 / b.value, -y / b.value)
  __device__ __forceinline__ CkDual operator-() const { return {-value, -slope, varies}; }
  __device__ __forceinline__ CkDual operator+() const { return *this; }

#define CK_COMPARISON(op)                                                  \
  friend __device__ __forceinline__ bool operator op(CkDual a, CkDual b) { \
    return a.value op b.value;                                             \
  }
  CK_COMPARISON(==) CK_COMPARISON(!=) CK_COMPARISON(<) CK_COMPARISON(<=) CK_COMPARISON(>)
  CK_COMPARISON(>=)
};

#define CK_DUAL template <class V> __device__ __forceinline__
#define CK_IN_STD(name) namespace std { using ::name; }
#define CK_ALIAS(alias, name) \
  CK_DUAL CkDual<V> alias(CkDual<V> a) { return name(a); }

// The derivative is in x and in the result y.
#define CK_UNARY(name, ...)                                       \
  CK_DUAL CkDual<V> name(CkDual<V> a) {                           \
    const V x = a.value, y = name(x);                             \
    return {y, a.varies ? (__VA_ARGS__) * a.slope : V(0), a.varies}; \
  }                                                               \
  CK_ALIAS(name##f, name) CK_IN_STD(name)
CK_UNARY(exp, y)
CK_UNARY(exp2, y * V(M_LN2))
CK_UNARY(exp10, y * V(M_LN10))
CK_UNARY(expm1, exp(x))
CK_UNARY(log, 1 / x)
CK_UNARY(log2, V(M_LOG2E) / x)
CK_UNARY(log10, V(M_LOG10E) / x)
CK_UNARY(log1p, 1 / (1 + x))
CK_UNARY(sqrt, V(0.5) / y)
CK_UNARY(rsqrt, V(-0.5) * y * y * y)
CK_UNARY(cbrt, 1 / (3 * y * y))
CK_UNARY(sin, cos(x))
CK_UNARY(cos, -sin(x))
CK_UNARY(tan, 1 + y * y)
CK_UNARY(asin, rsqrt((1 - x) * (1 + x)))
CK_UNARY(acos, -rsqrt((1 - x) * (1 + x)))
CK_UNARY(atan, 1 / (1 + x * x))
CK_UNARY(sinh, cosh(x))
CK_UNARY(cosh, sinh(x))
CK_UNARY(tanh, (1 - y) * (1 + y))
CK_UNARY(asinh, rsqrt(x * x + 1))
CK_UNARY(acosh, rsqrt((x - 1) * (x + 1)))
CK_UNARY(atanh, 1 / ((1 - x) * (1 + x)))
CK_UNARY(erf, V(M_2_SQRTPI) * exp(-x * x))
CK_UNARY(erfc, V(-M_2_SQRTPI) * exp(-x * x))
CK_UNARY(erfinv, V(1 / M_2_SQRTPI) * exp(y * y))
CK_UNARY(normcdf, V(M_2_SQRTPI * M_SQRT1_2 / 2) * exp(x * x * V(-0.5)))
CK_UNARY(fabs, V((x > 0) - (x < 0)))
CK_ALIAS(abs, fabs) CK_IN_STD(abs)
CK_ALIAS(__expf, exp) CK_ALIAS(__logf, log) CK_ALIAS(__log2f, log2) CK_ALIAS(__sinf, sin)
CK_ALIAS(__cosf, cos) CK_ALIAS(__tanf, tan)

#define CK_STEP(name)                                                               \
  CK_DUAL CkDual<V> name(CkDual<V> a) { return {name(a.value), V(0), false}; }      \
  CK_ALIAS(name##f, name) CK_IN_STD(name)
CK_STEP(floor) CK_STEP(ceil) CK_STEP(trunc) CK_STEP(round) CK_STEP(rint) CK_STEP(nearbyint)

#define CK_TEST(name) CK_DUAL bool name(CkDual<V> a) { return name(a.value); } CK_IN_STD(name)
CK_TEST(isnan) CK_TEST(isinf) CK_TEST(isfinite) CK_TEST(signbit)

// Either operand may be a plain number.
#define CK_OF_TWO(name, ...)                                                               \
  CK_DUAL CkDual<V> name(CkDual<V> a, CkDual<V> b) { __VA_ARGS__; }                        \
  CK_DUAL CkDual<V> name(CkDual<V> a, double b) { return name(a, CkDual<V>(b)); }          \
  CK_DUAL CkDual<V> name(double a, CkDual<V> b) { return name(CkDual<V>(a), b); }
#define CK_BINARY(name, ...) \
  CK_OF_TWO(name, __VA_ARGS__) CK_OF_TWO(name##f, return name(a, b)) CK_IN_STD(name)
// The derivatives are in x, z and the result y.
#define CK_SMOOTH(name, by_x, by_z)                                   \
  CK_BINARY(name, const V x = a.value, z = b.value, y = name(x, z);   \
            return CkDual<V>::of(y, a, by_x, b, by_z))
CK_SMOOTH(pow, z == 0 ? V(0) : z * pow(x, z - 1), x == 0 && z >= 0 ? V(0) : y * log(x))
CK_SMOOTH(atan2, z / (x * x + z * z), -x / (x * x + z * z))
CK_SMOOTH(hypot, x / y, z / y)
CK_SMOOTH(fmod, V(1), -trunc(x / z))
CK_BINARY(fmax, return a >= b || isnan(b) ? a : b)
CK_BINARY(fmin, return a <= b || isnan(b) ? a : b)
CK_BINARY(copysign, return signbit(b) ? -fabs(a) : fabs(a))
CK_OF_TWO(max, return fmax(a, b))
CK_OF_TWO(min, return fmin(a, b))
CK_OF_TWO(__powf, return pow(a, b))
CK_OF_TWO(__fdividef, return a / b)
CK_DUAL CkDual<V> __saturatef(CkDual<V> a) { return fmin(fmax(a, 0), 1); }

template <class T> struct CkIsDual : std::false_type {};
template <class V> struct CkIsDual<CkDual<V>> : std::true_type {};
#define CK_FMA(name)                                                                           \
  template <class A, class B, class C,                                                         \
            class = std::enable_if_t<CkIsDual<A>::value || CkIsDual<B>::value ||               \
                                     CkIsDual<C>::value>>                                      \
  __device__ __forceinline__ auto name(A a, B b, C c) { return a * b + c; }
CK_FMA(fma) CK_FMA(fmaf) CK_IN_STD(fma)

namespace std {
template <class V> struct numeric_limits<CkDual<V>> : numeric_limits<V> {};
}

// For a parameter that is a plain number, and so has no derivative.
CK_DUAL V ck_plain(V x) { return x; }
CK_DUAL auto ck_plain(CkDual<V> x) { return ck_plain(x.value); }

// Function::call on an array of arguments, differentiated by the arguments BY in turn.
template <class Function, int... BY> struct CkDerivative : Function {};
template <class Function, int FIRST, int... REST> struct CkDerivative<Function, FIRST, REST...> {
  template <class V, int N> static __device__ __forceinline__ CkDual<V> dual(const V (&x)[N]) {
    CkDual<V> seeded[N];
#pragma unroll
    for (int i = 0; i < N; ++i) seeded[i] = {x[i], V(i == FIRST), i == FIRST};
    return CkDerivative<Function, REST...>::call(seeded);
  }
  template <class V, int N> static __device__ __forceinline__ V call(const V (&x)[N]) {
    return dual(x).slope;
  }
};
