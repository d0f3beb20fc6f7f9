// Moves values between memory and threads. AXES is the set of axes along which a tensor varies.
#pragma once
#include "pack.cuh"
#include "values.cuh"

namespace ck {

// How the PACK elements of a pack lie in memory.
enum Access {
  PACKED,     // side by side and aligned: one access
  REPEATED,   // all at one address
  SCATTERED,  // anywhere
};

template <Axes AXES>
__device__ __forceinline__ Index offset(const Point& point, const Strides& strides) {
  // Slowest first, so that a thread's elements share the leading part of the sum.
  Index sum = 0;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) {
    if (axis == INNER_RANK && (AXES & ALL_Y)) sum += point.at[FLAT_Y] * strides.at[FLAT_Y];
    if (axis == 0 && (AXES & ALL_X)) sum += point.at[FLAT_X] * strides.at[FLAT_X];
    const Index stride = axis == 0 && (AXES & UNIT_STRIDE) ? 1 : strides.at[axis];
    if (AXES >> axis & 1) sum += point.at[axis] * stride;
  }
  return sum;
}

template <class T> __device__ __forceinline__ Real to_real(T x) { return Real(x); }
// A conversion instruction runs at an eighth of the speed of this: 2^23 + x has x as its last bits.
__device__ __forceinline__ Real to_real(unsigned char x) {
  return __int_as_float(0x4b000000 | x) - 8388608.0f;
}

// Reads N neighbours in one access.
template <int N, class T> __device__ __forceinline__ void read_pack(const T* from, Real* to) {
  const auto pack = *reinterpret_cast<const Pack<T, N>*>(from);
#pragma unroll
  for (int i = 0; i < N; ++i) to[i] = to_real(pack.item[i]);
}
// One instruction both picks a byte of a word and puts it below 2^23.
template <int N> __device__ __forceinline__ void read_pack(const unsigned char* from, Real* to) {
  if constexpr (N % 4 == 0) {
    const auto words = *reinterpret_cast<const Pack<unsigned, N / 4>*>(from);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      to[i] = __uint_as_float(__byte_perm(words.item[i / 4], 0x4b000000, 0x7540 + i % 4)) - 8388608.0f;
    }
  } else {
    read_pack<N, unsigned char>(from, to);
  }
}

// A dim whose phases lie in a tensor's channels: after every PERIOD elements, the address jumps.
template <Axes AXES, int PERIOD, int SHIFT> struct Jump {
  const Strides& index;  // A point's offset under these is its index along the dim.
  Index distance;

  __device__ __forceinline__ Index at(const Point& point) const {
    return quotient(offset<AXES>(point, index) + SHIFT, PERIOD) * distance;
  }
};

// A pool's tap has a shorter way to this.
template <Axes AXES, class Place, class T>
__device__ __forceinline__ const T* address_of(const Place& place, int row, int column,
                                               const T* data, const Strides& strides) {
  return data + offset<AXES>(place.source(row, column), strides);
}

// `place` is a Tile, or one tap of a window over it.
template <Axes AXES, Access ACCESS, class Place, class T, class... Jumps>
__device__ __forceinline__ auto read(const Place& place, const T* data, const Strides& strides,
                                     const Jumps&... jumps) {
  using Result = ValuesOver<AXES>;
  constexpr int RUN = Result::WIDTH == 1 || ACCESS == SCATTERED ? 1 : PACK;
  Result result;
#pragma unroll
  for (int row = 0; row < Result::HEIGHT; ++row) {
#pragma unroll
    for (int column = 0; column < Result::WIDTH; column += RUN) {
      const Point point = place.source(row, column);
      const T* from = sizeof...(Jumps) == 0
                          ? address_of<AXES>(place, row, column, data, strides)
                          : data + (offset<AXES>(point, strides) + ... + jumps.at(point));
      Real* to = &result.item[row][column];
      read_pack<ACCESS == PACKED ? RUN : 1>(from, to);
#pragma unroll
      for (int i = 1; i < (ACCESS == PACKED ? 1 : RUN); ++i) to[i] = to[0];
    }
  }
  return result;
}

// Each element's offset under `strides`, as a number. It tells which of tied elements is first.
template <Axes AXES, class Place>
__device__ __forceinline__ auto position(const Place& place, const Strides& strides) {
  using Result = ValuesOver<AXES>;
  Result result;
#pragma unroll
  for (int row = 0; row < Result::HEIGHT; ++row) {
#pragma unroll
    for (int column = 0; column < Result::WIDTH; ++column) {
      result.item[row][column] = Real(offset<AXES>(place.source(row, column), strides));
    }
  }
  return result;
}

// Many threads hold an element that is constant along some axes. The one at their start writes it.
template <Axes AXES> __device__ __forceinline__ bool is_writer(const Point& point) {
  constexpr Axes OWNED = AXES | (AXES & ALL_X ? INNER_AXES : 0) | (AXES & ALL_Y ? OUTER_AXES : 0);
  bool first = true;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    if (!(OWNED >> axis & 1)) first = first && point.at[axis] == 0;
  }
  return first;
}

template <Axes AXES, Access ACCESS, class T, class Source>
__device__ __forceinline__ void write(const Tile& tile, T* data, const Strides& strides,
                                      const Source& values) {
  using Shape = ValuesOver<AXES>;
  constexpr int RUN = Shape::WIDTH > 1 && ACCESS == PACKED ? PACK : 1;
#pragma unroll
  for (int row = 0; row < Shape::HEIGHT; ++row) {
#pragma unroll
    for (int column = 0; column < Shape::WIDTH; column += RUN) {
      const Point point = tile.target(row, column);
      Real run[RUN];
#pragma unroll
      for (int i = 0; i < RUN; ++i) run[i] = values.at(row, column + i);
      const bool is_own = OVERLAP == 0 || local_y(row) < OWN_Y;
      if (is_own && tile.has(row, column) && is_writer<AXES>(point)) {
        store<RUN>(data + offset<AXES>(point, strides), run);
      }
    }
  }
}

// Adds one for the whole launch, as batch norm's num_batches_tracked needs.
__device__ __forceinline__ void count_launch(i64* counter) {
  if (blockIdx.x == 0 && threadIdx.x == 0) ++*counter;
}

}  // namespace ck
