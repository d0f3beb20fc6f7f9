// Scalar types and functions. NVRTC has no <stdint.h>, <math.h> or <limits> to take them from.
#pragma once

namespace ck {

using i64 = long long;
using u64 = unsigned long long;

template <class T> struct ComputeType { using type = float; };
template <> struct ComputeType<double> { using type = double; };
template <> struct ComputeType<const double> { using type = double; };

// The type that arithmetic on stored T is done in: float, unless T is double.
template <class T> using Compute = typename ComputeType<T>::type;

template <class T> __device__ __forceinline__ T infinity() { return T(__int_as_float(0x7f800000)); }
template <class T> __device__ __forceinline__ T quiet_nan() { return T(__int_as_float(0x7fc00000)); }

template <class A, class B> __host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// log(1 + e^x), which neither overflows nor loses the small tail.
template <class T> __device__ __forceinline__ T softplus(T x) {
  return (x > T(0) ? x : T(0)) + log1p(exp(-fabs(x)));
}

template <class T> __device__ __forceinline__ T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }

// 1 / x within two ulps, for |x| under 2^126: one instruction where a division takes eight.
__device__ __forceinline__ float fast_reciprocal(float x) { return __fdividef(1.0f, x); }
__device__ __forceinline__ double fast_reciprocal(double x) { return 1.0 / x; }

}  // namespace ck
