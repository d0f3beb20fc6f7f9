// The half and bfloat16 types, their pairs and their conversions.
//
// NVIDIA's headers would serve, but they take longer to parse than a kernel takes to build, and
// a machine without a GPU may not have them.
#pragma once

extern "C" {
unsigned short __ck_narrow(double value, int fraction_bits, int rounding);
float __ck_widen_half(unsigned short bits);
}

#define __CK_ASSIGNMENT(T, op)                  \
  inline T operator op(const T& a, const T& b); \
  inline T& operator op##=(T& a, const T& b) { return a = a op b; }
#define __CK_ASSIGNMENTS(T) \
  __CK_ASSIGNMENT(T, +) __CK_ASSIGNMENT(T, -) __CK_ASSIGNMENT(T, *) __CK_ASSIGNMENT(T, /)

// Arithmetic in double, rounded once more, is correctly rounded for types this narrow.
#define __CK_OPERATOR(T, Pair, op)                                                      \
  inline T operator op(const T& a, const T& b) { return double(float(a)) op float(b); } \
  inline Pair operator op(const Pair& a, const Pair& b) { return {a.x op b.x, a.y op b.y}; }
#define __CK_COMPARISON(T, Pair, op)                                               \
  inline bool operator op(const T& a, const T& b) { return float(a) op float(b); } \
  inline bool operator op(const Pair& a, const Pair& b) { return a.x op b.x && a.y op b.y; }

#define __CK_FROM(T, From, FRACTION_BITS) \
  T(From value) : __x(__ck_narrow(value, FRACTION_BITS, __ck::rn)) {}

#define __CK_NARROW_TYPES(T, Pair, FRACTION_BITS, widened)                              \
  struct T##_raw { unsigned short x; };                                                 \
  struct alignas(4) Pair##_raw { unsigned short x, y; };                                \
  struct T {                                                                            \
    unsigned short __x;                                                                 \
    T() = default;                                                                      \
    constexpr T(T##_raw raw) : __x(raw.x) {}                                            \
    __CK_FROM(T, float, FRACTION_BITS)                                                  \
    __CK_FROM(T, double, FRACTION_BITS)                                                 \
    __CK_FROM(T, int, FRACTION_BITS)                                                    \
    __CK_FROM(T, unsigned, FRACTION_BITS)                                               \
    __CK_FROM(T, long, FRACTION_BITS)                                                   \
    __CK_FROM(T, unsigned long, FRACTION_BITS)                                          \
    __CK_FROM(T, long long, FRACTION_BITS)                                              \
    __CK_FROM(T, unsigned long long, FRACTION_BITS)                                     \
    template <class Other, class = typename Other::__ck_narrow_type>                    \
    explicit T(Other other) : T(float(other)) {}                                        \
    operator float() const { return widened; }                                          \
    /* Templates, so that the type stays trivially copyable. */                         \
    template <class = void> T(const volatile T& other) : __x(other.__x) {}              \
    template <class = void> void operator=(const T& other) volatile { __x = other.__x; }\
    operator T##_raw() const { return {__x}; }                                          \
    using __ck_narrow_type = void;                                                      \
  };                                                                                    \
  struct alignas(4) Pair {                                                              \
    T x, y;                                                                             \
    Pair() = default;                                                                   \
    constexpr Pair(const T& x, const T& y) : x(x), y(y) {}                              \
    constexpr Pair(Pair##_raw raw) : x(T##_raw{raw.x}), y(T##_raw{raw.y}) {}            \
    operator Pair##_raw() const { return {x.__x, y.__x}; }                              \
  };                                                                                    \
  __CK_ASSIGNMENTS(T) __CK_ASSIGNMENTS(Pair)                                            \
  __CK_OPERATOR(T, Pair, +) __CK_OPERATOR(T, Pair, -)                                   \
  __CK_OPERATOR(T, Pair, *) __CK_OPERATOR(T, Pair, /)                                   \
  __CK_COMPARISON(T, Pair, ==) __CK_COMPARISON(T, Pair, !=) __CK_COMPARISON(T, Pair, <) \
  __CK_COMPARISON(T, Pair, <=) __CK_COMPARISON(T, Pair, >) __CK_COMPARISON(T, Pair, >=) \
  inline T operator+(const T& a) { return a; }                                          \
  inline T operator-(const T& a) { return T##_raw{(unsigned short)(a.__x ^ 0x8000)}; }  \
  inline Pair operator-(const Pair& a) { return {-a.x, -a.y}; }                         \
  inline T& operator++(T& a) { return a += T(1); }                                      \
  inline T& operator--(T& a) { return a -= T(1); }

__CK_NARROW_TYPES(__half, __half2, 10, __ck_widen_half(__x))
__CK_NARROW_TYPES(__nv_bfloat16, __nv_bfloat162, 7, __builtin_bit_cast(float, unsigned(__x) << 16))

#define __CK_NARROW_ROUNDING(T, name, FRACTION_BITS, mode, whole) \
  inline T __float2##name##_##mode(float x) {                     \
    return T##_raw{__ck_narrow(x, FRACTION_BITS, __ck::mode)};    \
  }                                                               \
  inline T __int2##name##_##mode(int x) {                         \
    return T##_raw{__ck_narrow(x, FRACTION_BITS, __ck::mode)};    \
  }                                                               \
  inline T __uint2##name##_##mode(unsigned x) {                   \
    return T##_raw{__ck_narrow(x, FRACTION_BITS, __ck::mode)};    \
  }                                                               \
  __CK_TO_INTEGERS(T, __##name, mode, whole)

#define __CK_NARROW_CONVERSIONS(T, Pair, name, FRACTION_BITS)                 \
  __CK_NARROW_ROUNDING(T, name, FRACTION_BITS, rn, rint)                      \
  __CK_NARROW_ROUNDING(T, name, FRACTION_BITS, rz, trunc)                     \
  __CK_NARROW_ROUNDING(T, name, FRACTION_BITS, ru, ceil)                      \
  __CK_NARROW_ROUNDING(T, name, FRACTION_BITS, rd, floor)                     \
  inline T __float2##name(float x) { return x; }                              \
  inline T __double2##name(double x) { return x; }                            \
  inline T __ll2##name##_rn(long long x) { return x; }                        \
  inline T __ull2##name##_rn(unsigned long long x) { return x; }              \
  inline T __short2##name##_rn(short x) { return x; }                         \
  inline T __ushort2##name##_rn(unsigned short x) { return x; }               \
  inline float __##name##2float(T x) { return x; }                            \
  inline short __##name##_as_short(T x) { return x.__x; }                     \
  inline unsigned short __##name##_as_ushort(T x) { return x.__x; }           \
  inline T __ushort_as_##name(unsigned short bits) { return T##_raw{bits}; }  \
  inline T __short_as_##name(short bits) { return __ushort_as_##name(bits); } \
  inline Pair make_##name##2(T x, T y) { return {x, y}; }                     \
  inline Pair __halves2##name##2(T x, T y) { return {x, y}; }                 \
  inline Pair __##name##2##name##2(T x) { return {x, x}; }                    \
  inline Pair __float2##name##2_rn(float x) { return {x, x}; }                \
  inline Pair __floats2##name##2_rn(float x, float y) { return {x, y}; }      \
  inline Pair __float22##name##2_rn(float2 v) { return {v.x, v.y}; }          \
  inline float2 __##name##22float2(Pair v) { return {v.x, v.y}; }             \
  inline float __low2float(Pair v) { return v.x; }                            \
  inline float __high2float(Pair v) { return v.y; }                           \
  inline T __low2##name(Pair v) { return v.x; }                               \
  inline T __high2##name(Pair v) { return v.y; }                              \
  inline Pair __low2##name##2(Pair v) { return {v.x, v.x}; }                  \
  inline Pair __high2##name##2(Pair v) { return {v.y, v.y}; }                 \
  inline Pair __lows2##name##2(Pair a, Pair b) { return {a.x, b.x}; }         \
  inline Pair __highs2##name##2(Pair a, Pair b) { return {a.y, b.y}; }        \
  inline Pair __lowhigh2highlow(Pair v) { return {v.y, v.x}; }

__CK_NARROW_CONVERSIONS(__half, __half2, half, 10)
__CK_NARROW_CONVERSIONS(__nv_bfloat16, __nv_bfloat162, bfloat16, 7)
