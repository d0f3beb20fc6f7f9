// Dynamic shared memory, of any element type.
#pragma once

namespace ck {

// The start of the launch's `shared_mem` bytes, aligned for 128-bit accesses.
template <class T> __device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char ck_dynamic_shared[];
  return reinterpret_cast<T*>(ck_dynamic_shared);
}

}  // namespace ck
