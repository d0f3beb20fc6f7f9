// Reductions along x or y: within a thread, then a warp, then the block. The order is fixed, so
// results repeat bit for bit.
#pragma once
#include "reducers.cuh"
#include "shared.cuh"
#include "values.cuh"
#include "warp.cuh"

namespace ck {

// Merges over the lanes whose numbers differ only in the bits from FIRST up to, but not, END.
template <int FIRST, int END, class Reducer>
__device__ __forceinline__ Reducer merge_lanes(Reducer state) {
#pragma unroll
  for (int distance = FIRST; distance < END; distance *= 2) {
    state = Reducer::merge(state, shuffle_xor(state, distance));
  }
  if constexpr (FIRST < END && Reducer::SIZE > 1) {
    // merge(a, b) and merge(b, a) round differently. All lanes take the first one's result, which
    // is the one that gets stored: backward must recompute exactly what forward computed.
    const int first = threadIdx.x % WARP & ~(END - FIRST);
#pragma unroll
    for (int i = 0; i < Reducer::SIZE; ++i) {
      state.word[i] = __shfl_sync(ALL_LANES, state.word[i], first);
    }
  }
  return state;
}

// One reducer's state for each of a thread's rows (reducing along x) or columns (along y).
template <class Reducer, Along ALONG> struct Reduction {
  static constexpr int LINES = ALONG == X ? ROWS : COLUMNS;
  static constexpr int LENGTH = ALONG == X ? COLUMNS : ROWS;
  using Result = Values<ALONG == X ? ROWS : 1, ALONG == X ? 1 : COLUMNS>;
  Reducer state[LINES];

  __device__ __forceinline__ Reduction() {
#pragma unroll
    for (int line = 0; line < LINES; ++line) state[line] = Reducer::empty();
  }

  // The whole reduction, where one tile covers it.
  template <class... Source>
  __device__ __forceinline__ Reduction(const Tile& tile, const Source&... values) {
#pragma unroll
    for (int line = 0; line < LINES; ++line) state[line] = of_line(tile, line, values...);
    merge_threads();
  }

  template <class... Source>
  __device__ __forceinline__ void take(const Tile& tile, const Source&... values) {
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      state[line] = Reducer::merge(state[line], of_line(tile, line, values...));
    }
  }

  // Takes states that an earlier kernel left, given word by word.
  template <class... Word>
  __device__ __forceinline__ void take_states(const Tile& tile, const Word&... words) {
    const int count = tile.count<ALONG>();
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) {
        const Reducer part = {{element(words, line, i)...}};
        if (i < count) state[line] = Reducer::merge(state[line], part);
      }
    }
  }

  // Afterwards every thread of a line holds the same state. All threads of the block call it.
  __device__ __forceinline__ void merge_threads() {
    constexpr int LANES_X = THREADS_X < WARP ? THREADS_X : WARP;
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      state[line] = ALONG == X ? merge_lanes<1, LANES_X>(state[line])
                               : merge_lanes<LANES_X, WARP>(state[line]);
    }
    if constexpr (ALONG == X && THREADS_X > WARP) merge_warps_along_x();
    if constexpr (ALONG == Y && THREADS_Y > 1) merge_warps_along_y();
  }

  // Finish::value of each state: result<Moments::Mean>().
  template <class Finish> __device__ __forceinline__ Result result() const {
    Result values;
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      values.item[ALONG == X ? line : 0][ALONG == X ? 0 : line] = Finish::value(state[line]);
    }
    return values;
  }

 private:
  template <class Source>
  static __device__ __forceinline__ Real element(const Source& values, int line, int i) {
    return ALONG == X ? values.at(line, i) : values.at(i, line);
  }

  template <class Source>
  static __device__ __forceinline__ Values<1, LENGTH> elements(const Source& values, int line) {
    Values<1, LENGTH> result;
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) result.item[0][i] = element(values, line, i);
    return result;
  }

  template <class... Source>
  static __device__ __forceinline__ Reducer of_line(const Tile& tile, int line,
                                                    const Source&... values) {
    return Reducer::of(elements(values, line).item[0]..., tile.count<ALONG>());
  }

  __device__ __forceinline__ void merge_warps_along_x() {
    constexpr int WARPS = THREADS_X / WARP;
    Reducer* of_warp = dynamic_shared<Reducer>() + thread_y() * LINES * WARPS;
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      if (threadIdx.x % WARP == 0) of_warp[line * WARPS + thread_x() / WARP] = state[line];
    }
    __syncthreads();
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      state[line] = merge_lanes<1, WARPS>(of_warp[line * WARPS + threadIdx.x % WARPS]);
    }
    release_shared();
  }

  // Each column is merged by one thread, and then read by all that hold it.
  __device__ __forceinline__ void merge_warps_along_y() {
    constexpr int BAND = THREADS_X < WARP ? WARP : THREADS_X;  // These threads have merged already.
    Reducer* of_band = dynamic_shared<Reducer>();
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      if (threadIdx.x % BAND < THREADS_X) {
        of_band[threadIdx.x / BAND * TILE_X + line * THREADS_X + thread_x()] = state[line];
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x; column < TILE_X; column += THREADS) {
      Reducer merged = of_band[column];
      for (int band = 1; band < THREADS / BAND; ++band) {
        merged = Reducer::merge(merged, of_band[band * TILE_X + column]);
      }
      of_band[column] = merged;
    }
    __syncthreads();
#pragma unroll
    for (int line = 0; line < LINES; ++line) state[line] = of_band[line * THREADS_X + thread_x()];
    release_shared();
  }
};

// Finishes to one word of the state, for a later kernel to merge.
template <int I> struct Word {
  template <class Reducer> static __device__ __forceinline__ Real value(const Reducer& state) {
    return state.word[I];
  }
};

// A reduction over dims of size one, as a pointwise op.
template <class Reducer, class Finish> struct Alone {
  template <class... Operand> static __device__ __forceinline__ Real value(Operand... x) {
    return Finish::value(Reducer::of(Values<1, 1>{{{x}}}.item[0]..., 1));
  }
};

}  // namespace ck
