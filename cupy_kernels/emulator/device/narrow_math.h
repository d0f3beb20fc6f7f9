// Arithmetic, comparisons and math functions of half and bfloat16, and of their pairs.
#pragma once

// Each formula is in the doubles a, b and c, and is rounded once.
#define __CK_NARROW_1(T, Pair, name, pair_name, formula) \
  inline T name(T x) {                                   \
    const double a = float(x);                           \
    return formula;                                      \
  }                                                      \
  inline Pair pair_name(Pair a) { return {name(a.x), name(a.y)}; }
#define __CK_NARROW_2(T, Pair, name, pair_name, formula) \
  inline T name(T x, T y) {                              \
    const double a = float(x), b = float(y);             \
    return formula;                                      \
  }                                                      \
  inline Pair pair_name(Pair a, Pair b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define __CK_NARROW_3(T, Pair, name, pair_name, formula)   \
  inline T name(T x, T y, T z) {                           \
    const double a = float(x), b = float(y), c = float(z); \
    return formula;                                        \
  }                                                        \
  inline Pair pair_name(Pair a, Pair b, Pair c) {          \
    return {name(a.x, b.x, c.x), name(a.y, b.y, c.y)};     \
  }
#define __CK_NARROW_FUNCTION(T, Pair, name) __CK_NARROW_1(T, Pair, h##name, h2##name, name(a))
#define __CK_NARROW_OPERATION(T, Pair, name, op)                  \
  __CK_NARROW_2(T, Pair, __h##name, __h##name##2, a op b)         \
  __CK_NARROW_2(T, Pair, __h##name##_rn, __h##name##2_rn, a op b) \
  __CK_NARROW_2(T, Pair, __h##name##_sat, __h##name##2_sat, __saturatef(a op b))
#define __CK_NARROW_TEST(T, Pair, name, formula)                 \
  inline bool __h##name(T a, T b) { return formula; }            \
  inline Pair __h##name##2(Pair a, Pair b) {                     \
    return {int(__h##name(a.x, b.x)), int(__h##name(a.y, b.y))}; \
  }                                                              \
  inline bool __hb##name##2(Pair a, Pair b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }

#define __CK_NARROW_MATH(T, Pair)                                                    \
  __CK_NARROW_OPERATION(T, Pair, add, +)                                             \
  __CK_NARROW_OPERATION(T, Pair, sub, -)                                             \
  __CK_NARROW_OPERATION(T, Pair, mul, *)                                             \
  __CK_NARROW_2(T, Pair, __hdiv, __h2div, a / b)                                     \
  __CK_NARROW_2(T, Pair, __hmax, __hmax2, fmax(a, b))                                \
  __CK_NARROW_2(T, Pair, __hmin, __hmin2, fmin(a, b))                                \
  __CK_NARROW_2(T, Pair, __hmax_nan, __hmax2_nan,                                    \
                a != a || b != b ? a + b : fmax(a, b))                               \
  __CK_NARROW_2(T, Pair, __hmin_nan, __hmin2_nan,                                    \
                a != a || b != b ? a + b : fmin(a, b))                               \
  __CK_NARROW_3(T, Pair, __hfma, __hfma2, a * b + c)                                 \
  __CK_NARROW_3(T, Pair, __hfma_sat, __hfma2_sat, __saturatef(a * b + c))            \
  __CK_NARROW_3(T, Pair, __hfma_relu, __hfma2_relu, a * b + c < 0 ? 0 : a * b + c)   \
  __CK_NARROW_1(T, Pair, __hneg, __hneg2, -a)                                        \
  __CK_NARROW_1(T, Pair, __habs, __habs2, fabs(a))                                   \
  __CK_NARROW_1(T, Pair, hrcp, h2rcp, 1 / a)                                         \
  __CK_NARROW_1(T, Pair, htanh_approx, h2tanh_approx, tanh(a))                       \
  __CK_NARROW_FUNCTION(T, Pair, exp) __CK_NARROW_FUNCTION(T, Pair, exp2)             \
  __CK_NARROW_FUNCTION(T, Pair, exp10) __CK_NARROW_FUNCTION(T, Pair, log)            \
  __CK_NARROW_FUNCTION(T, Pair, log2) __CK_NARROW_FUNCTION(T, Pair, log10)           \
  __CK_NARROW_FUNCTION(T, Pair, sqrt) __CK_NARROW_FUNCTION(T, Pair, rsqrt)           \
  __CK_NARROW_FUNCTION(T, Pair, sin) __CK_NARROW_FUNCTION(T, Pair, cos)              \
  __CK_NARROW_FUNCTION(T, Pair, tanh) __CK_NARROW_FUNCTION(T, Pair, floor)           \
  __CK_NARROW_FUNCTION(T, Pair, ceil) __CK_NARROW_FUNCTION(T, Pair, trunc)           \
  __CK_NARROW_FUNCTION(T, Pair, rint)                                                \
  __CK_NARROW_TEST(T, Pair, eq, a == b) __CK_NARROW_TEST(T, Pair, neu, a != b)       \
  __CK_NARROW_TEST(T, Pair, ne, a < b || a > b)                                      \
  __CK_NARROW_TEST(T, Pair, equ, !(a < b || a > b))                                  \
  __CK_NARROW_TEST(T, Pair, lt, a < b) __CK_NARROW_TEST(T, Pair, ltu, !(a >= b))     \
  __CK_NARROW_TEST(T, Pair, le, a <= b) __CK_NARROW_TEST(T, Pair, leu, !(a > b))     \
  __CK_NARROW_TEST(T, Pair, gt, a > b) __CK_NARROW_TEST(T, Pair, gtu, !(a <= b))     \
  __CK_NARROW_TEST(T, Pair, ge, a >= b) __CK_NARROW_TEST(T, Pair, geu, !(a < b))     \
  inline bool __hisnan(T a) { return isnan(float(a)); }                              \
  inline Pair __hisnan2(Pair a) { return {int(__hisnan(a.x)), int(__hisnan(a.y))}; } \
  inline int __hisinf(T a) { return __builtin_isinf_sign(float(a)); }

__CK_NARROW_MATH(__half, __half2)
__CK_NARROW_MATH(__nv_bfloat16, __nv_bfloat162)
