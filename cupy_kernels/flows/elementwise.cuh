// What the kernels of maps with parameters for each element share: the staging of those
// parameters, and the division of rows among blocks that lets one launch sum the log-det.
#pragma once
#include "numbers.cuh"
#include "warp.cuh"

namespace ck {

// WIDTH parameters for each of a warp's 32 elements, in shared memory.
//
// A thread's parameters lie side by side in a conditioner's output, so loading them directly
// would touch 32 cache lines per instruction. The warp copies the whole stretch instead.
template <class C, int WIDTH> struct ParameterTile {
  static constexpr int PITCH = WIDTH | 1;  // Odd, so that the 32 rows start in 32 banks.
  C cell[WARP * PITCH];

  __device__ static unsigned lane() { return threadIdx.x % WARP; }

  __device__ __forceinline__ C* row() { return cell + lane() * PITCH; }

  // Fill N columns from `count` rows of N that follow each other in memory. The whole warp calls.
  template <int N, class T>
  __device__ __forceinline__ void load_dense(int column, const T* __restrict__ from, int count) {
    from += lane();
    const int left = count * N - int(lane());
#pragma unroll 32
    for (int i = 0; i < N; ++i) {
      cell[column + position<N>(i)] = i * WARP < left ? C(from[i * WARP]) : C(0);
    }
  }

  template <int N, class T>
  __device__ __forceinline__ void store_dense(int column, T* __restrict__ to, int count) const {
    to += lane();
    const int left = count * N - int(lane());
#pragma unroll 32
    for (int i = 0; i < N; ++i) {
      if (i * WARP < left) to[i * WARP] = T(cell[column + position<N>(i)]);
    }
  }

  // Fill N columns of this thread's row. In images, neighbouring threads read neighbouring pixels.
  template <int N, class T>
  __device__ __forceinline__ void load_strided(int column, const T* __restrict__ from, i64 stride) {
#pragma unroll 32
    for (int i = 0; i < N; ++i) row()[column + i] = C(from[i * stride]);
  }

  template <class T> __device__ __forceinline__ void store_strided(T* __restrict__ to, i64 stride) {
#pragma unroll 32
    for (int i = 0; i < WIDTH; ++i) to[i * stride] = T(row()[i]);
  }

 private:
  // Where this lane's number from the warp's i-th access to rows of N belongs.
  template <int N> __device__ static unsigned position(int i) {
    const unsigned flat = i * WARP + lane();
    return flat + flat / N * (PITCH - N);
  }
};

// The up to 32 consecutive elements that a warp works on at once.
struct WarpElements {
  i64 first, mine;
  int count;
  bool active;

  // For a block whose threads take the elements from `begin`, and stop at `end`.
  __device__ __forceinline__ WarpElements(i64 begin, i64 end) {
    first = begin + threadIdx.x / WARP * WARP;
    mine = begin + threadIdx.x;
    count = end - first < WARP ? int(end - first) : WARP;
    active = mine < end;
  }
};

// Rows of elements whose log-dets add up. A block takes several short rows whole, or a long row,
// or one of the `parts` of a row when the rows are too few to fill the GPU.
struct Rows {
  i64 count, length, per_block, parts;

  __device__ __forceinline__ i64 first_row() const {
    return parts == 1 ? blockIdx.x * per_block : i64(blockIdx.x / unsigned(parts));
  }

  __device__ __forceinline__ void span_of_block(i64& begin, i64& end) const {
    const i64 row = first_row();
    begin = row * length;
    end = (row + per_block < count ? row + per_block : count) * length;
    if (parts > 1) {
      const i64 part_length = ceil_div(length, parts);
      begin += blockIdx.x % unsigned(parts) * part_length;
      if (begin + part_length < end) end = begin + part_length;
    }
  }

  // Add up the threads' terms by row, in a fixed order, onto `earlier` unless that is null. The
  // sums go to log_det (count), or to partials (count, parts) if rows are split. All threads call.
  template <int THREADS, class C, class T>
  __device__ __forceinline__ void write_sums(C term, C* scratch, const T* earlier, T* log_det,
                                             C* partials) const {
    const i64 first = first_row();
    const int rows = int(count - first < per_block ? count - first : per_block);
    const int terms = per_block == 1 ? THREADS : int(length);
    const auto write = [&](int row, C sum) {
      if (earlier && blockIdx.x % unsigned(parts) == 0) sum += C(earlier[first + row]);
      if (parts == 1) log_det[first + row] = T(sum);
      else partials[blockIdx.x] = sum;
    };
    if (terms == 1) {
      if (int(threadIdx.x) < rows) write(threadIdx.x, term);
      return;
    }

    scratch[threadIdx.x] = term;
    __syncthreads();
    if (terms < WARP) {
      if (int(threadIdx.x) >= rows) return;
      C sum = 0;
      for (int i = 0; i < terms; ++i) sum += scratch[threadIdx.x * terms + i];
      write(threadIdx.x, sum);
    } else if (const int row = threadIdx.x / WARP; row < rows) {
      C sum = 0;
      for (int i = threadIdx.x % WARP; i < terms; i += WARP) sum += scratch[row * terms + i];
      sum = warp_sum(sum);
      if (threadIdx.x % WARP == 0) write(row, sum);
    }
  }
};

}  // namespace ck
