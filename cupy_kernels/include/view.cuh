// The parameter type for a tensor of any layout: what bridge.strided(tensor) arrives as.
#pragma once
#include "numbers.cuh"

namespace ck {

// Use View<const T, RANK> for an input. Strides count elements.
template <class T, int RANK> struct View {
  static_assert(RANK >= 1, "a View has at least one axis");

  T* data;
  i64 shape[RANK];
  i64 stride[RANK];

  __device__ __forceinline__ i64 size() const {
    i64 count = 1;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) count *= shape[axis];
    return count;
  }

  // The element at one index per axis: x(row, column).
  template <class... Index> __device__ __forceinline__ T& operator()(Index... index) const {
    static_assert(sizeof...(Index) == RANK, "give one index for each axis of the View");
    const i64 along[RANK] = {i64(index)...};
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) offset += along[axis] * stride[axis];
    return data[offset];
  }

  // The element at a position in row-major order: x[i] is x.flatten()[i].
  __device__ __forceinline__ T& operator[](i64 position) const {
    i64 offset = 0;
#pragma unroll
    for (int axis = RANK - 1; axis > 0; --axis) {
      offset += position % shape[axis] * stride[axis];
      position /= shape[axis];
    }
    return data[offset + position * stride[0]];
  }
};

}  // namespace ck
