// Products of float32 matrices on the tensor cores (sm_80 and later). The cores take narrower
// factors, so each is split into a high and a low part. The product of the low parts is dropped.
//
// A warp computes D (16 x 8) += A (16 x 8) B (8 x 8). Lane 4 g + t holds
//   a = A[g][t], A[g + 8][t], A[g][t + 4], A[g + 8][t + 4],     b = B[t][g], B[t + 4][g],
//   d = D[g][2 t], D[g][2 t + 1], D[g + 8][2 t], D[g + 8][2 t + 1].
//
// Both formats have the same members. `encode` does what can be done to a B ahead of its use. The
// low part of an infinity is NaN, so one `add_product` keeps the high parts' product apart.
#pragma once
#include "warp.cuh"

namespace ck::mma {

__device__ __forceinline__ float keep_bits(float x, unsigned mask) {
  return __uint_as_float(__float_as_uint(x) & mask);
}

#ifdef CK_EMULATOR
// The emulator has no tensor cores. D += A B, rounded towards zero as the cores do.
inline void emulate(const float (&a)[4], const float (&b)[2], float (&d)[4]) {
  const auto fetch = [](float2 pair, int lane) {
    const double moved = __shfl_sync(ALL_LANES, __builtin_bit_cast(double, pair), lane);
    return __builtin_bit_cast(float2, moved);
  };
  const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
  double sums[4] = {d[0], d[1], d[2], d[3]};
  for (int k = 0; k < 4; ++k) {
    const float2 rows[2] = {fetch({a[0], a[2]}, 4 * g + k), fetch({a[1], a[3]}, 4 * g + k)};
    const float2 columns[2] = {fetch({b[0], b[1]}, 8 * t + k), fetch({b[0], b[1]}, 8 * t + 4 + k)};
    for (int i = 0; i < 4; ++i) {
      const float2 row = rows[i / 2], column = columns[i % 2];
      sums[i] += double(row.x) * column.x + double(row.y) * column.y;
    }
  }
  for (int i = 0; i < 4; ++i) d[i] = __double2float_rz(sums[i]);
}
#endif

// Two parts of 11 bits, which come close to float32.
struct Tf32 {
  static constexpr unsigned BITS = 0xffffe000u;

  struct A {
    float high[4], low[4];

    // The factor about centres the low part on 0. Unlike adding to the bits, it keeps a NaN, and
    // rounding towards zero keeps the largest numbers finite.
    __device__ __forceinline__ static A of(const float (&a)[4]) {
      A parts;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        parts.high[i] = keep_bits(__fmul_rz(a[i], 1.00034f), BITS);
        parts.low[i] = a[i] - parts.high[i];
      }
      return parts;
    }
  };

  struct B {
    float high[2], low[2];

    __device__ __forceinline__ static void encode(float&, float&) {}
    __device__ __forceinline__ static B decode(float first, float second) {
      const auto round = [](float x) {
        return __uint_as_float((__float_as_uint(x) + 0x1000u) & BITS);
      };
      return {{round(first), round(second)}, {first - round(first), second - round(second)}};
    }
  };

  // The cores round towards zero, which would bias a long sum: large terms are added outside.
  __device__ __forceinline__ static void add_product(const A& a, const B& b, float (&d)[4]) {
    float term[4] = {};
    run(a.low, b.high, term);
    run(a.high, b.low, term);
    run(a.high, b.high, term);
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += term[i];
  }
  __device__ __forceinline__ static void add_product(const A& a, const B& b, float (&large)[4],
                                                     float (&small)[4]) {
    float term[4] = {};
    run(a.high, b.high, term);
    run(a.low, b.high, small);
    run(a.high, b.low, small);
#pragma unroll
    for (int i = 0; i < 4; ++i) large[i] += term[i];
  }

 private:
  __device__ __forceinline__ static void run(const float (&a)[4], const float (&b)[2],
                                             float (&d)[4]) {
#ifdef CK_EMULATOR
    const auto read = [](float x) { return keep_bits(x, BITS); };
    emulate({read(a[0]), read(a[1]), read(a[2]), read(a[3])}, {read(b[0]), read(b[1])}, d);
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#endif
  }
};

// Two parts of 8 bits, in half the time. That is ample for results that are stored in 16 bits.
struct Bf16 {
  // Each word holds a part of two neighbours along the sum.
  struct A {
    unsigned low[2], high[2];

    __device__ __forceinline__ static A of(const float (&a)[4]) {
      A parts;
#pragma unroll
      for (int i = 0; i < 2; ++i) split(a[i], a[i + 2], parts.high[i], parts.low[i]);
      return parts;
    }
  };

  struct B {
    unsigned high, low;

    __device__ __forceinline__ static void encode(float& first, float& second) {
      B parts;
      split(first, second, parts.high, parts.low);
      first = __uint_as_float(parts.high);
      second = __uint_as_float(parts.low);
    }
    __device__ __forceinline__ static B decode(float first, float second) {
      return {__float_as_uint(first), __float_as_uint(second)};
    }
  };

  __device__ __forceinline__ static void add_product(const A& a, const B& b, float (&d)[4]) {
    add_product(a, b, d, d);
  }
  __device__ __forceinline__ static void add_product(const A& a, const B& b, float (&large)[4],
                                                     float (&small)[4]) {
#ifdef CK_EMULATOR
    const auto run = [](const unsigned (&a)[2], unsigned b, float (&d)[4]) {
      emulate({lower(a[0]), lower(a[1]), upper(a[0]), upper(a[1])}, {lower(b), upper(b)}, d);
    };
    run(a.low, b.high, small);
    run(a.high, b.low, small);
    run(a.high, b.high, large);
#else
    // Both mixed products are one sum of twice the length.
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(small[0]), "+f"(small[1]), "+f"(small[2]), "+f"(small[3])
        : "r"(a.low[0]), "r"(a.low[1]), "r"(a.high[0]), "r"(a.high[1]), "r"(b.high), "r"(b.low));
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(large[0]), "+f"(large[1]), "+f"(large[2]), "+f"(large[3])
        : "r"(a.high[0]), "r"(a.high[1]), "r"(b.high));
#endif
  }

 private:
  __device__ __forceinline__ static float lower(unsigned word) {
    return __uint_as_float(word << 16);
  }
  __device__ __forceinline__ static float upper(unsigned word) {
    return __uint_as_float(word & 0xffff0000u);
  }

  __device__ __forceinline__ static unsigned round(float first, float second) {
#ifdef CK_EMULATOR
    const auto bits = [](float x) {
      return isnan(x) ? 0x7fffu : (__float_as_uint(x) + 0x8000u) >> 16;
    };
    return bits(first) | bits(second) << 16;
#else
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
#endif
  }

  __device__ __forceinline__ static void split(float first, float second, unsigned& high,
                                               unsigned& low) {
    high = round(first, second);
    low = round(first - lower(high), second - upper(high));
  }
};

template <int BYTES> struct FormatFor { using type = Tf32; };
template <> struct FormatFor<2> { using type = Bf16; };

// The format for results that are stored as T.
template <class T> using Format = typename FormatFor<sizeof(T)>::type;

}  // namespace ck::mma
