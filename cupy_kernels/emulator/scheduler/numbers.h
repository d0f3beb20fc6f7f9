// Rounding modes, and conversions of half and bfloat16 that are too long to compile in each kernel.
#pragma once

#include <fenv.h>
#include <string.h>

#include "state.h"

enum Rounding { nearest, towards_zero, up, down };  // in the order of __ck::Rounding

EXPORT int __ck_set_rounding(int rounding) {
  constexpr int MODES[] = {FE_TONEAREST, FE_TOWARDZERO, FE_UPWARD, FE_DOWNWARD};
  return fesetround(MODES[rounding]);
}

// CuPy compiles with -ftz=true.
static void flush_subnormals_to_zero() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

// Rounds to a 16-bit float with `fraction_bits`: 10 for half, 7 for bfloat16.
EXPORT unsigned short __ck_narrow(double value, int fraction_bits, int rounding) {
  if (value != value) return 0x7fff;
  Bits bits;
  memcpy(&bits, &value, sizeof bits);
  const unsigned sign = bits >> 48 & 0x8000;
  const unsigned infinity = 0x7fff >> fraction_bits << fraction_bits;
  if (value == 0) return sign;
  if (__builtin_isinf(value)) return sign | infinity;

  const int bias = (1 << (14 - fraction_bits)) - 1;
  int exponent = int(bits >> 52 & 0x7ff) - 1023 + bias;
  int dropped = 52 - fraction_bits;
  if (exponent < 1) {  // subnormal
    dropped = dropped + 1 - exponent < 60 ? dropped + 1 - exponent : 60;
    exponent = 1;
  }
  const Bits significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
  const Bits rest = significand & ((1ull << dropped) - 1), half = 1ull << (dropped - 1);
  // The leading one, and any carry from rounding, add into the exponent.
  unsigned result = ((exponent - 1) << fraction_bits) + (significand >> dropped);
  const bool away = rounding == (sign ? down : up);
  result += rounding == nearest ? rest + (result & 1) > half : away && rest;
  if (result >= infinity) result = rounding == nearest || away ? infinity : infinity - 1;
  return sign | result;
}

EXPORT float __ck_widen_half(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size;
  if (exponent == 31) {
    size = fraction ? __builtin_nanf("") : __builtin_inff();
  } else if (exponent == 0) {
    size = fraction * 0x1p-24f;
  } else {
    size = (1024 + fraction) * 0x1p-25f * (1 << exponent);
  }
  return bits & 0x8000 ? -size : size;
}
