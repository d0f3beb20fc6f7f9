// float and double functions, with CUDA's overloads: `exp` of a float is a float.
#pragma once

namespace __ck {

// The type that a math function computes in: integers go as double. Other types have none.
float real(float);
double real(double);
double real(int);
double real(unsigned);
double real(long);
double real(unsigned long);
double real(long long);
double real(unsigned long long);
template <class... T> using Real = decltype((real(T()) + ...));

constexpr double pi = 3.141592653589793238;

}  // namespace __ck

// `name` and `name`f are the C library's; the overloads for float and for integers follow.
#define __CK_UNARY(Float, Double, name)             \
  extern "C" Float name##f(float) noexcept;         \
  extern "C" Double name(double) noexcept;          \
  inline Float name(float x) { return name##f(x); } \
  template <class T, class R = __ck::Real<T>> inline auto name(T x) { return name(R(x)); }
#define __CK_REAL(name) __CK_UNARY(float, double, name)
#define __CK_BINARY_OVERLOADS(name)                             \
  inline float name(float x, float y) { return name##f(x, y); } \
  template <class A, class B, class R = __ck::Real<A, B>>       \
  inline R name(A x, B y) { return name(R(x), R(y)); }
#define __CK_BINARY(name)                          \
  extern "C" float name##f(float, float) noexcept; \
  extern "C" double name(double, double) noexcept; \
  __CK_BINARY_OVERLOADS(name)
// A function that the C library lacks, as a formula in the double x.
#define __CK_FORMULA(name, formula)                                \
  inline double name(double x) { return formula; }                 \
  inline float name##f(float x) { return float(name(double(x))); } \
  inline float name(float x) { return name##f(x); }

__CK_REAL(exp) __CK_REAL(exp2) __CK_REAL(exp10) __CK_REAL(expm1)
__CK_REAL(log) __CK_REAL(log2) __CK_REAL(log10) __CK_REAL(log1p) __CK_REAL(logb)
__CK_REAL(sin) __CK_REAL(cos) __CK_REAL(tan) __CK_REAL(asin) __CK_REAL(acos) __CK_REAL(atan)
__CK_REAL(sinh) __CK_REAL(cosh) __CK_REAL(tanh) __CK_REAL(asinh) __CK_REAL(acosh) __CK_REAL(atanh)
__CK_REAL(sqrt) __CK_REAL(cbrt) __CK_REAL(erf) __CK_REAL(erfc) __CK_REAL(tgamma) __CK_REAL(lgamma)
__CK_REAL(fabs) __CK_REAL(floor) __CK_REAL(ceil) __CK_REAL(trunc) __CK_REAL(round) __CK_REAL(rint)
__CK_REAL(nearbyint)
__CK_UNARY(long, long, lrint) __CK_UNARY(long, long, lround) __CK_UNARY(int, int, ilogb)
__CK_UNARY(long long, long long, llrint) __CK_UNARY(long long, long long, llround)
__CK_BINARY(pow) __CK_BINARY(atan2) __CK_BINARY(hypot) __CK_BINARY(fmod) __CK_BINARY(remainder)
__CK_BINARY(fdim) __CK_BINARY(copysign) __CK_BINARY(nextafter)

#define __CK_CLASSIFY(name)                                 \
  inline bool name(float x) { return __builtin_##name(x); } \
  inline bool name(double x) { return __builtin_##name(x); }
__CK_CLASSIFY(isnan) __CK_CLASSIFY(isinf) __CK_CLASSIFY(isfinite) __CK_CLASSIFY(signbit)

// A GPU takes -0 to be less than +0, which the C library need not.
#define __CK_EXTREME(name, wins)                                  \
  inline float name##f(float a, float b) { return wins ? a : b; } \
  inline double name(double a, double b) { return wins ? a : b; } \
  __CK_BINARY_OVERLOADS(name)
__CK_EXTREME(fmin, a < b || b != b || (a == b && __builtin_signbit(a)))
__CK_EXTREME(fmax, a > b || b != b || (a == b && __builtin_signbit(b)))

namespace __ck {

// sin(pi x), exactly 0 at the integers.
inline double sin_pi(double x) {
  const double whole = rint(x);
  return (fmod(whole, 2.0) == 0 ? 1 : -1) * sin(pi * (x - whole));
}

inline double scaled_erfc(double x) {
  if (!(x > 10)) return exp(x * x) * erfc(x);
  double fraction = x;  // Laplace's continued fraction, where erfc would underflow
  for (int term = 20; term > 0; --term) fraction = x + 0.5 * term / fraction;
  return 1 / (sqrt(pi) * fraction);
}

// Newton's method on log erfc, which is concave, so it converges from any start.
inline double inverse_erfc(double y) {
  if (y > 1) return -inverse_erfc(2 - y);
  if (!(y > 0)) return y == 0 ? __builtin_inf() : __builtin_nan("");
  double x = sqrt(-log(y));
  for (int step = 0; step < 8; ++step) {
    const double scaled = scaled_erfc(x);
    x += (log(scaled) - x * x - log(y)) * scaled * sqrt(pi) / 2;
  }
  return x;
}

inline double inverse_erf(double y) {
  if (!(fabs(y) < 0.5)) return copysign(inverse_erfc(1 - fabs(y)), y);
  double x = y;
  for (int step = 0; step < 6; ++step) x -= (erf(x) - y) * exp(x * x) * sqrt(pi) / 2;
  return x;
}

// Conversions to an integer saturate on a GPU. NaN gives 0, or the top bit if a type has 64 bits.
template <class Integer, class From>
inline Integer saturate(double x) {
  constexpr Integer top_bit = Integer(1) << (8 * sizeof(Integer) - 1);
  constexpr Integer lowest = top_bit < 0 ? top_bit : 0, highest = ~lowest;
  if (isnan(x)) return sizeof(Integer) == 8 || sizeof(From) == 8 ? top_bit : 0;
  return x <= lowest ? lowest : x >= highest ? highest : Integer(x);
}

}  // namespace __ck

__CK_FORMULA(rsqrt, 1 / sqrt(x))
__CK_FORMULA(rcbrt, 1 / cbrt(x))
__CK_FORMULA(sinpi, __ck::sin_pi(x))
__CK_FORMULA(cospi, __ck::sin_pi(0.5 - fabs(remainder(x, 2.0))))
__CK_FORMULA(erfcx, __ck::scaled_erfc(x))
__CK_FORMULA(erfinv, __ck::inverse_erf(x))
__CK_FORMULA(erfcinv, __ck::inverse_erfc(x))
__CK_FORMULA(normcdf, erfc(-x / sqrt(2.0)) / 2)
__CK_FORMULA(normcdfinv, -sqrt(2.0) * __ck::inverse_erfc(2 * x))

// Results that go through a pointer are stored here, where the store is checked.
#define __CK_OTHERS(T, suffix, builtin)                                                     \
  inline T fma##suffix(T a, T b, T c) { return __builtin_fma##builtin(a, b, c); }           \
  inline T ldexp##suffix(T x, int power) { return __builtin_ldexp##builtin(x, power); }     \
  inline T scalbn##suffix(T x, int power) { return __builtin_ldexp##builtin(x, power); }    \
  inline T rhypot##suffix(T x, T y) { return 1 / hypot(x, y); }                             \
  inline T norm3d##suffix(T x, T y, T z) { return hypot(hypot(x, y), z); }                  \
  inline T rnorm3d##suffix(T x, T y, T z) { return 1 / hypot(hypot(x, y), z); }             \
  inline void sincos##suffix(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); } \
  inline void sincospi##suffix(T x, T* sine, T* cosine) {                                   \
    *sine = sinpi(x), *cosine = cospi(x);                                                   \
  }                                                                                         \
  inline T modf##suffix(T x, T* whole) {                                                    \
    *whole = trunc(x);                                                                      \
    return copysign(isinf(x) ? T(0) : x - trunc(x), x);                                     \
  }                                                                                         \
  inline T frexp##suffix(T x, int* power) {                                                 \
    int exponent;                                                                           \
    const T fraction = __builtin_frexp##builtin(x, &exponent);                              \
    *power = exponent;                                                                      \
    return fraction;                                                                        \
  }
__CK_OTHERS(double, , )
__CK_OTHERS(float, , f)
__CK_OTHERS(float, f, f)

template <class A, class B, class C, class R = __ck::Real<A, B, C>>
inline R fma(A a, B b, C c) { return fma(R(a), R(b), R(c)); }
inline float pow(float x, int y) { return powf(x, float(y)); }
inline float nanf(const char*) { return __builtin_nanf(""); }
inline double nan(const char*) { return __builtin_nan(""); }
inline float abs(float x) { return fabsf(x); }
inline double abs(double x) { return fabs(x); }

#define __CK_REAL_MIN_MAX(Result, A, B)                              \
  inline Result min(A a, B b) { return fmin(Result(a), Result(b)); } \
  inline Result max(A a, B b) { return fmax(Result(a), Result(b)); }
__CK_REAL_MIN_MAX(float, float, float)
__CK_REAL_MIN_MAX(double, double, double)
__CK_REAL_MIN_MAX(double, float, double)
__CK_REAL_MIN_MAX(double, double, float)

// The fast intrinsics follow the GPU's formulas, and so share most of its error and its range.
inline float __expf(float x) { return exp2f(x * 1.442695041f); }
inline float __exp10f(float x) { return exp2f(x * 3.321928095f); }
inline float __log2f(float x) { return log2f(x); }
inline float __logf(float x) { return log2f(x) * 0.6931471806f; }
inline float __log10f(float x) { return log2f(x) * 0.3010299957f; }
inline float __powf(float x, float y) { return exp2f(y * log2f(x)); }
inline float __fdividef(float x, float y) {
  if (fabsf(y) > 0x1p126f) return x * copysignf(0, y);
  return fabsf(y) < 0x1p-126f ? x / y : x * (1 / y);
}
inline float fdividef(float x, float y) { return x / y; }
// The angle is first rounded to turns, so the error grows with it.
inline float __sinf(float x) { return sinpif(2 * (x * 0.1591549431f)); }
inline float __cosf(float x) { return cospif(2 * (x * 0.1591549431f)); }
inline float __tanf(float x) { return __fdividef(__sinf(x), __cosf(x)); }
inline float __tanhf(float x) { return tanhf(x); }
inline void __sincosf(float x, float* sine, float* cosine) {
  *sine = __sinf(x);
  *cosine = __cosf(x);
}
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }

#define __CK_REINTERPRET(name, To, From) \
  inline To name(From x) { return __builtin_bit_cast(To, x); }
__CK_REINTERPRET(__float_as_int, int, float)
__CK_REINTERPRET(__float_as_uint, unsigned, float)
__CK_REINTERPRET(__int_as_float, float, int)
__CK_REINTERPRET(__uint_as_float, float, unsigned)
__CK_REINTERPRET(__double_as_longlong, long long, double)
__CK_REINTERPRET(__longlong_as_double, double, long long)
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(__ck::Bits(high) << 32 | unsigned(low));
}

namespace __ck {

enum Rounding { rn, rz, ru, rd };

extern "C" int __ck_set_rounding(int rounding);

// Passing the values through volatile variables keeps the arithmetic between the two calls.
template <Rounding rounding, class Operation, class... T>
inline auto rounded(Operation operation, T... operands) {
  if constexpr (rounding == rn) {
    return operation(operands...);
  } else {
    __ck_set_rounding(rounding);
    volatile auto result = [&](volatile T... held) { return operation(held...); }(operands...);
    __ck_set_rounding(rn);
    return result;
  }
}

}  // namespace __ck

#define __CK_ROUNDED(Result, name, mode, parameters, formula, ...)                            \
  inline Result name##_##mode parameters {                                                    \
    return __ck::rounded<__ck::mode>([] parameters { return Result(formula); }, __VA_ARGS__); \
  }
#define __CK_NEAREST(Result, name, mode, parameters, formula, ...) \
  inline Result name##_##mode parameters { return Result(formula); }
#define __CK_ARITHMETIC(DEFINE, T, prefix, mode)        \
  DEFINE(T, prefix##add, mode, (T a, T b), a + b, a, b) \
  DEFINE(T, prefix##sub, mode, (T a, T b), a - b, a, b) \
  DEFINE(T, prefix##mul, mode, (T a, T b), a * b, a, b) \
  DEFINE(T, prefix##div, mode, (T a, T b), a / b, a, b) \
  DEFINE(T, prefix##rcp, mode, (T a), 1 / a, a)         \
  DEFINE(T, prefix##sqrt, mode, (T a), sqrt(a), a)
#define __CK_TO_INTEGER(Integer, name, T, whole) \
  inline Integer name(T x) { return __ck::saturate<Integer, T>(whole(double(x))); }
#define __CK_TO_INTEGERS(T, prefix, mode, whole)            \
  __CK_TO_INTEGER(int, prefix##2int_##mode, T, whole)       \
  __CK_TO_INTEGER(unsigned, prefix##2uint_##mode, T, whole) \
  __CK_TO_INTEGER(long long, prefix##2ll_##mode, T, whole)  \
  __CK_TO_INTEGER(__ck::Bits, prefix##2ull_##mode, T, whole)
#define __CK_ROUNDING_MODE(DEFINE, mode, whole)                                      \
  __CK_ARITHMETIC(DEFINE, float, __f, mode)                                          \
  __CK_ARITHMETIC(DEFINE, double, __d, mode)                                         \
  __CK_TO_INTEGERS(float, __float, mode, whole)                                      \
  __CK_TO_INTEGERS(double, __double, mode, whole)                                    \
  DEFINE(float, __fmaf, mode, (float a, float b, float c), fma(a, b, c), a, b, c)    \
  DEFINE(double, __fma, mode, (double a, double b, double c), fma(a, b, c), a, b, c) \
  DEFINE(float, __double2float, mode, (double a), a, a)                              \
  DEFINE(float, __int2float, mode, (int a), a, a)                                    \
  DEFINE(float, __uint2float, mode, (unsigned a), a, a)                              \
  DEFINE(float, __ll2float, mode, (long long a), a, a)                               \
  DEFINE(float, __ull2float, mode, (__ck::Bits a), a, a)                             \
  DEFINE(double, __ll2double, mode, (long long a), a, a)                             \
  DEFINE(double, __ull2double, mode, (__ck::Bits a), a, a)
__CK_ROUNDING_MODE(__CK_NEAREST, rn, rint)
__CK_ROUNDING_MODE(__CK_ROUNDED, rz, trunc)
__CK_ROUNDING_MODE(__CK_ROUNDED, ru, ceil)
__CK_ROUNDING_MODE(__CK_ROUNDED, rd, floor)
inline double __int2double_rn(int x) { return x; }
inline double __uint2double_rn(unsigned x) { return x; }
