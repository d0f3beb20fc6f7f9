// Atomics. One thread runs at a time, so each is a plain update that the race check does not see.
#pragma once

#define __CK_UNCHECKED __attribute__((no_sanitize("kernel-address"), noinline))

namespace __ck {

template <class T> __CK_UNCHECKED T atomic_read(T* address) { return *address; }
template <class T> __CK_UNCHECKED void atomic_write(T* address, T value) { *address = value; }

template <class T> inline T plus(T a, T b) { return a + b; }
inline float2 plus(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
inline float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

}  // namespace __ck

#define __CK_ATOMIC_IN_SCOPE(name, updated, ...) \
  template <class T>                             \
  inline T name(T* address, __VA_ARGS__) {       \
    __ck_check_atomic(address, sizeof(T));       \
    const T old = __ck::atomic_read(address);    \
    __ck::atomic_write<T>(address, updated);     \
    return old;                                  \
  }
#define __CK_ATOMIC_WITH(name, ...)               \
  __CK_ATOMIC_IN_SCOPE(name, __VA_ARGS__)         \
  __CK_ATOMIC_IN_SCOPE(name##_block, __VA_ARGS__) \
  __CK_ATOMIC_IN_SCOPE(name##_system, __VA_ARGS__)
#define __CK_ATOMIC(name, updated) __CK_ATOMIC_WITH(name, updated, __ck::Exactly<T> value)

__CK_ATOMIC(atomicAdd, __ck::plus(old, value))
__CK_ATOMIC(atomicSub, old - value)
__CK_ATOMIC(atomicExch, value)
__CK_ATOMIC(atomicMin, value < old ? value : old)
__CK_ATOMIC(atomicMax, value > old ? value : old)
__CK_ATOMIC(atomicAnd, old & value)
__CK_ATOMIC(atomicOr, old | value)
__CK_ATOMIC(atomicXor, old ^ value)
__CK_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
__CK_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
__CK_ATOMIC_WITH(atomicCAS, old == expected ? value : old, __ck::Exactly<T> expected,
                 __ck::Exactly<T> value)
