#line 2 "standard.cuh"
// Stands in for the C and C++ headers, in front of a file that was written for nvcc.
// Its own names start with an underscore, out of the way of the file's macros.
#ifndef CK_STANDARD
#define CK_STANDARD

#ifdef CK_EMULATOR
#include <c_limits.h>
#else
#include <cuda/std/cfloat>
#include <cuda/std/climits>
#include <cuda/std/cstdint>
#endif

typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned long ulong;
typedef long ssize_t;

#ifndef CUDA_VERSION
#define CUDA_VERSION (1000 * __CUDACC_VER_MAJOR__ + 10 * __CUDACC_VER_MINOR__)
#endif
#ifndef CUDART_VERSION
#define CUDART_VERSION CUDA_VERSION
#endif
#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#ifndef HUGE_VAL
#define HUGE_VAL double(INFINITY)
#define HUGE_VALF INFINITY
#endif
#ifndef M_PI
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
#endif

// int64_t is long under nvcc, and long long in libcu++: let the two mix.
#define _CK_MIXED(_Result, _Left, _Right)                                                      \
  __device__ inline _Result min(_Left _a, _Right _b) { return min((_Result)_a, (_Result)_b); } \
  __device__ inline _Result max(_Left _a, _Right _b) { return max((_Result)_a, (_Result)_b); }
_CK_MIXED(long long, long, long long)
_CK_MIXED(long long, long long, long)
_CK_MIXED(unsigned long long, unsigned long, unsigned long long)
_CK_MIXED(unsigned long long, unsigned long long, unsigned long)

// CUB 3 dropped the functors that most files use.
#if defined(CUB_VERSION) && CUB_VERSION >= 300000
namespace cub {
using Sum = ::cuda::std::plus<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;
}  // namespace cub
#endif

namespace std {

using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::size_t, ::ptrdiff_t, ::intptr_t, ::uintptr_t, ::printf, ::memcpy, ::memset;
using ::abs, ::isnan, ::isinf, ::isfinite, ::signbit;
using ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::pow, ::sqrt, ::cbrt, ::hypot;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh, ::asinh;
using ::acosh, ::atanh, ::erf, ::erfc, ::tgamma, ::lgamma, ::fabs, ::floor, ::ceil, ::trunc;
using ::round, ::lround, ::llround, ::rint, ::lrint, ::nearbyint, ::fmod, ::remainder, ::fmin;
using ::fmax, ::fdim, ::fma, ::copysign, ::nextafter, ::ldexp, ::frexp, ::modf;
using ::expf, ::logf, ::powf, ::sqrtf, ::sinf, ::cosf, ::tanhf, ::erff, ::fabsf, ::floorf, ::ceilf;
using ::roundf, ::fminf, ::fmaxf, ::fmaf;

template <class _T, _T _Value> struct integral_constant {
  static constexpr _T value = _Value;
  constexpr operator _T() const { return _Value; }
};
template <bool _Value> using bool_constant = integral_constant<bool, _Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <class, class> struct is_same : false_type {};
template <class _T> struct is_same<_T, _T> : true_type {};
template <class _T, class _U> constexpr bool is_same_v = is_same<_T, _U>::value;

template <bool, class = void> struct enable_if {};
template <class _T> struct enable_if<true, _T> { using type = _T; };
template <bool _If, class _T = void> using enable_if_t = typename enable_if<_If, _T>::type;

template <bool, class _T, class> struct conditional { using type = _T; };
template <class _T, class _U> struct conditional<false, _T, _U> { using type = _U; };
template <bool _If, class _T, class _U>
using conditional_t = typename conditional<_If, _T, _U>::type;

template <class _T> constexpr _T min(_T _a, _T _b) { return _b < _a ? _b : _a; }
template <class _T> constexpr _T max(_T _a, _T _b) { return _a < _b ? _b : _a; }
template <class _T, class _U>
using _Longs = enable_if_t<is_same_v<_T, long> ? is_same_v<_U, long long>
                                               : is_same_v<_T, long long> && is_same_v<_U, long>,
                           long long>;
template <class _T, class _U> constexpr _Longs<_T, _U> min(_T _a, _U _b) {
  return _b < _a ? _b : _a;
}
template <class _T, class _U> constexpr _Longs<_T, _U> max(_T _a, _U _b) {
  return _a < _b ? _b : _a;
}
template <class _T> constexpr _T clamp(_T _x, _T _low, _T _high) {
  return _x < _low ? _low : _high < _x ? _high : _x;
}
template <class _T> constexpr void swap(_T& _a, _T& _b) {
  _T _old = _a;
  _a = _b;
  _b = _old;
}

// An integer's. Other types have no `_T(1) << 1`, and so are refused rather than given zeros.
template <class _T> struct numeric_limits {
  static constexpr bool is_integer = true, has_infinity = false, is_signed = _T(-1) < _T(0);
  static constexpr int digits = 8 * sizeof(_T) - is_signed;
  static constexpr _T max() { return _T(((_T(1) << (digits - 1)) - 1) * 2 + 1); }
  static constexpr _T min() { return is_signed ? -max() - 1 : 0; }
  static constexpr _T lowest() { return min(); }
  static constexpr _T epsilon() { return _T(0) << 1; }
  static constexpr _T infinity() { return _T(0) << 1; }
};
template <class _T> struct numeric_limits<const _T> : numeric_limits<_T> {};
#define _CK_LIMITS(_T, _Digits, _Min, _Max, _Epsilon)                                 \
  template <> struct numeric_limits<_T> {                                             \
    static constexpr bool is_integer = false, has_infinity = true, is_signed = true;  \
    static constexpr int digits = _Digits;                                            \
    static constexpr _T max() { return _Max; }                                        \
    static constexpr _T min() { return _Min; }                                        \
    static constexpr _T lowest() { return -_Max; }                                    \
    static constexpr _T epsilon() { return _Epsilon; }                                \
    static constexpr _T infinity() { return INFINITY; }                               \
    static constexpr _T quiet_NaN() { return NAN; }                                   \
  };
_CK_LIMITS(float, 24, FLT_MIN, FLT_MAX, FLT_EPSILON)
_CK_LIMITS(double, 53, DBL_MIN, DBL_MAX, DBL_EPSILON)

}  // namespace std

#endif
