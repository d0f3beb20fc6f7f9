// What a compiled kernel and the scheduler know of each other.
//
// Kernels see no libc header, as under NVRTC, and every name that is not CUDA's starts with __ck,
// so that a kernel may define any other for itself.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

namespace __ck {

using Size = decltype(sizeof(0));
using Bits = unsigned long long;

// Lanes meet only when they wait in the same operation with the same mask.
enum class Warp {
  sync, active_mask,
  shuffle, shuffle_up, shuffle_down, shuffle_xor,
  ballot, all, any, uniform, match_any, match_all,
  add, min_signed, max_signed, min_unsigned, max_unsigned, bit_and, bit_or, bit_xor,
};

}  // namespace __ck

#pragma GCC visibility push(default)
extern "C" {
// Waits for the lanes of `mask`. `operand` and `width` choose the source lane of a shuffle.
__ck::Bits __ck_warp(__ck::Warp operation, unsigned mask, __ck::Bits value, int operand, int width);
// Waits for the block, and returns how many threads passed a true `predicate`.
int __ck_barrier(bool predicate, int line);
void __ck_fence();
void __ck_yield();
void __ck_check_atomic(const volatile void* address, __ck::Size size);
void* __ck_copy(void* target, const void* source, __ck::Size size);
void* __ck_fill(void* target, int byte, __ck::Size size);
void* __ck_dynamic_shared();
long long __ck_clock();
int __ck_printf(const char* format, ...);
void __ck_inline_ptx(const char* text);
[[noreturn]] void __ck_fail(const char* message);
}
#pragma GCC visibility pop
