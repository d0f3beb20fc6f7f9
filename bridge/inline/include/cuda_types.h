// CUDA's keywords and types, as host code sees them.
#pragma once

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct uint3 { unsigned x, y, z; };
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
};
#include "vectors.h"

namespace __ck {

// A 16-bit float with `fraction_bits` after the point, rounded to nearest.
unsigned short narrow(double value, int fraction_bits);
float widen(unsigned short bits, int fraction_bits);

// What nvcc declares for the host. Only the CUDA source uses this namespace.
namespace nvcc {
#define __CK_MIN_MAX(Result, A, B)                                                   \
  inline Result min(A a, B b) { return b != b || (Result)a < (Result)b ? a : b; }    \
  inline Result max(A a, B b) { return b != b || (Result)a > (Result)b ? a : b; }
#define __CK_PAIRS(Narrow, Wide)                                     \
  __CK_MIN_MAX(Narrow, Narrow, Narrow) __CK_MIN_MAX(Wide, Wide, Wide) \
  __CK_MIN_MAX(Wide, Narrow, Wide) __CK_MIN_MAX(Wide, Wide, Narrow)
__CK_PAIRS(int, unsigned)
__CK_PAIRS(long, unsigned long)
__CK_PAIRS(long long, unsigned long long)
__CK_PAIRS(float, double)
__CK_MIN_MAX(long, int, long) __CK_MIN_MAX(long, long, int)
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
}  // namespace nvcc

}  // namespace __ck

#define __CK_NARROW(T, name, FRACTION_BITS)                                          \
  struct T {                                                                         \
    unsigned short __x;                                                              \
    T() = default;                                                                   \
    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>  \
    T(Number value) : __x(__ck::narrow(value, FRACTION_BITS)) {}                     \
    operator float() const { return __ck::widen(__x, FRACTION_BITS); }               \
  };                                                                                 \
  struct alignas(4) T##2 { T x, y; };                                                \
  inline T __float2##name(float value) { return value; }                             \
  inline T __float2##name##_rn(float value) { return value; }                        \
  inline T##2 __float2##name##2_rn(float value) { return {value, value}; }           \
  inline float __##name##2float(T value) { return value; }                           \
  inline unsigned short __##name##_as_ushort(T value) { return value.__x; }          \
  inline T __ushort_as_##name(unsigned short bits) { return __builtin_bit_cast(T, bits); }
__CK_NARROW(__half, half, 10)
__CK_NARROW(__nv_bfloat16, bfloat16, 7)
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

using __nv_fp8_storage_t = unsigned char;
struct __nv_fp8_e4m3 { __nv_fp8_storage_t __x; };
struct __nv_fp8_e5m2 { __nv_fp8_storage_t __x; };

// Host code only allocates cuRAND's states.
typedef struct alignas(8) curandStateXORWOW { char __state[48]; } curandState, curandState_t;
typedef struct alignas(16) curandStatePhilox4_32_10 {
  char __state[64];
} curandStatePhilox4_32_10_t;

// For the aliases and using-directives of a file's kernels.
namespace cooperative_groups {}
namespace cub {}
namespace nvcuda::wmma {}
