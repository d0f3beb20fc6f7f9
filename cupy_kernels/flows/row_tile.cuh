// Several rows of a matrix in the registers of a team of threads. row_tile.py picks the layout.
//
// Lanes threads share a row, and each holds its columns of Rows rows. A weight is then fetched once
// for all of them, and their dot products are summed so that each ends up in a different lane, which
// owns that row's scalar maths. A team is a warp, or the whole block if Lanes exceeds a warp.
#pragma once
#include "pack.cuh"
#include "view.cuh"
#include "warp.cuh"

namespace ck {

// Sums N values over the lanes whose numbers differ in bits HIGH down to LOW. Each step hands half
// of the values to the partner, so it takes about N shuffles where a plain sum takes N per step.
template <int N, int HIGH, int LOW> struct ScatterSum {
  static constexpr int SPAN = HIGH < LOW ? 1 : 2 * HIGH / LOW;
  static constexpr int KEPT = ceil_div(N, SPAN);
  static constexpr int PADDED = N > SPAN / 2 ? KEPT * SPAN : N > 8 ? 16 : N > 4 ? 8 : N > 2 ? 4 : N;
  static constexpr int COPIES = SPAN * KEPT / PADDED;  // How many lanes get the same sums.

  // A lane ends with sums first() to first() + KEPT - 1.
  __device__ __forceinline__ static int first() { return threadIdx.x / LOW % SPAN / COPIES * KEPT; }
  __device__ __forceinline__ static bool is_first_copy() { return threadIdx.x / LOW % COPIES == 0; }

  template <class C> __device__ __forceinline__ static void run(const C* values, C* kept) {
    C padded[PADDED];
#pragma unroll
    for (int i = 0; i < PADDED; ++i) padded[i] = i < N ? values[i] : C(0);
    step<PADDED, HIGH>(padded);
#pragma unroll
    for (int i = 0; i < KEPT; ++i) kept[i] = padded[i];
  }

 private:
  template <int COUNT, int DISTANCE, class C> __device__ __forceinline__ static void step(C* v) {
    if constexpr (DISTANCE >= LOW && COUNT == 1) {
      v[0] += __shfl_xor_sync(ALL_LANES, v[0], DISTANCE);
      step<1, DISTANCE / 2>(v);
    } else if constexpr (DISTANCE >= LOW) {
      const bool upper = threadIdx.x & DISTANCE;
#pragma unroll
      for (int i = 0; i < COUNT / 2; ++i) {
        const C low = v[i], high = v[i + COUNT / 2];
        v[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, DISTANCE);
      }
      step<COUNT / 2, DISTANCE / 2>(v);
    }
  }
};

// What moves BYTES bytes in one access, and keeps 16-bit elements packed in the registers.
template <int BYTES> struct WordsOf { using type = unsigned short; };
template <> struct WordsOf<4> { using type = unsigned; };
template <> struct WordsOf<8> { using type = uint2; };
template <> struct WordsOf<16> { using type = uint4; };
template <int BYTES> using Words = typename WordsOf<BYTES>::type;

// Width is how many of a row's lanes lie in one warp.
template <class C, int Columns, int PackSize, int Lanes, int Rows,
          int Width = (Lanes < WARP ? Lanes : WARP)>
struct RowTile {
  static constexpr int PACKS = ceil_div(Columns, PackSize * Lanes);
  static constexpr int ITEMS = PACKS * PackSize;  // Per thread and row; zero past Columns.
  static constexpr int PADDED = ITEMS * Lanes;    // The length of a vector that it can read.
  static constexpr int WIDTH = Width;
  static constexpr int GROUPS = WARP / WIDTH;  // Rows side by side in a warp.
  static constexpr int WARPS = Lanes / WIDTH;
  static constexpr int TEAM = WARP * WARPS;
  static constexpr int HEIGHT = GROUPS * Rows;  // Rows per team.
  // Elements per access to memory: the largest part of a pack that divides a row.
  static constexpr int ACCESS = (Columns | PackSize) & -(Columns | PackSize);
  using AlongRows = ScatterSum<Rows, WIDTH / 2, 1>;
  using AlongColumns = ScatterSum<ITEMS, WARP / 2, WIDTH>;
  static constexpr int OWNED = AlongRows::KEPT;

  C x[Rows][ITEMS];

  // This team's first tile starts at first_row(), and its next ones follow at intervals of sweep().
  __device__ __forceinline__ static i64 first_row() {
    return (i64(blockIdx.x) * (blockDim.x / TEAM) + threadIdx.x / TEAM) * HEIGHT;
  }
  __device__ __forceinline__ static i64 sweep() {
    return i64(gridDim.x) * (blockDim.x / TEAM) * HEIGHT;
  }

  __device__ __forceinline__ static int warp() { return threadIdx.x / WARP % WARPS; }
  __device__ __forceinline__ static int column(int item) {
    const int lane = warp() * WIDTH + threadIdx.x % WIDTH;
    return (item / PackSize * Lanes + lane) * PackSize + item % PackSize;
  }
  __device__ __forceinline__ static int row(int slot) {
    return slot * GROUPS + threadIdx.x % WARP / WIDTH;
  }
  __device__ __forceinline__ static int owned_row(int i) { return row(AlongRows::first() + i); }

  // The height of the tile that starts at row `first` of `rows`.
  __device__ __forceinline__ static int rows_from(i64 first, i64 rows) {
    return rows - first < HEIGHT ? int(rows - first) : HEIGHT;
  }

  // Where several threads own a row, one of them writes its results.
  __device__ __forceinline__ static bool is_writer() {
    return AlongRows::is_first_copy() && threadIdx.x % TEAM < WARP;
  }

  // Rows past the end become zeros.
  template <class T> __device__ __forceinline__ void load(const View<const T, 2>& from, i64 first) {
    const T* start = from.data + (first + row(0)) * from.stride[0];
    const int height = rows_from(first, from.shape[0]);
    const bool in_packs = from.stride[1] == 1 && from.stride[0] % ACCESS == 0 &&
                          reinterpret_cast<u64>(from.data) % (ACCESS * sizeof(T)) == 0;
    if (ACCESS > 1 && in_packs) {
      gather<ACCESS>(start, GROUPS * from.stride[0], 1, height);
    } else {
      gather<1>(start, GROUPS * from.stride[0], from.stride[1], height);
    }
  }

  // Starts bringing a tile into the L2 cache, if it is one aligned run and the card can (sm_90).
  template <class T>
  __device__ __forceinline__ static void prefetch(const View<const T, 2>& from, i64 first) {
#if !defined(CK_EMULATOR) && __CUDA_ARCH__ >= 900
    if (threadIdx.x % TEAM || from.stride[1] != 1 || from.stride[0] != Columns) return;
    const T* start = from.data + first * Columns;
    const int bytes = rows_from(first, from.shape[0]) * Columns * int(sizeof(T)) / 16 * 16;
    if (first >= from.shape[0] || bytes == 0 || reinterpret_cast<u64>(start) % 16) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(start), "r"(bytes));
#endif
  }

  // `to` is contiguous and aligned.
  template <class T> __device__ __forceinline__ void store(T* to, i64 first, i64 rows) const {
    T* start = to + first * Columns;
    each<ACCESS>(rows_from(first, rows), [&](int r, int i) {
      Pack<T, ACCESS> pack;
      ck::store<ACCESS>(pack.item, &x[r][i]);
      Words<sizeof(pack)> words;
      memcpy(&words, &pack, sizeof(pack));
      // The compiler splits some plain stores into single elements.
      __stwb(reinterpret_cast<decltype(words)*>(start + row(r) * Columns + column(i)), words);
    });
  }

  // to[row] = the row's owned value, for the tile's first `height` rows.
  template <class T>
  __device__ __forceinline__ static void store_owned(T* to, int height, const C* owned) {
    T* mine = to + owned_row(0);
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
      if (owned_row(i) < height) mine[i * GROUPS] = T(owned[i]);
    }
  }

  // owned[i] = the dot product of row owned_row(i) and `vector`, plus `bias`. Successive calls
  // alternate `turn`, which lets a team of several warps do with one barrier.
  __device__ __forceinline__ void dot(const C* vector, C bias, C* owned, int& turn) const {
    C mine[ITEMS], sums[Rows];
    read(vector, mine);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      sums[r] = Lanes == 1 ? fma(x[r][0], mine[0], bias) : x[r][0] * mine[0];
#pragma unroll
      for (int i = 1; i < ITEMS; ++i) sums[r] += x[r][i] * mine[i];
    }
    AlongRows::run(sums, owned);
    if constexpr (WARPS > 1) {
      static_assert(OWNED == 1, "a team of several warps holds at most 32 rows");
      __shared__ C of_warp[2][WARPS][Rows];
      const int slot = AlongRows::first();
      if (AlongRows::is_first_copy()) of_warp[turn][warp()][slot] = owned[0];
      __syncthreads();
      owned[0] = of_warp[turn][0][slot];
#pragma unroll
      for (int other = 1; other < WARPS; ++other) owned[0] += of_warp[turn][other][slot];
      turn ^= 1;
    }
#pragma unroll
    for (int i = 0; Lanes > 1 && i < OWNED; ++i) owned[i] += bias;
  }

  // Gives each thread the scalars of all its rows, from their owners.
  __device__ __forceinline__ static void spread(const C* owned, C* all) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const int owner = r / OWNED * AlongRows::COPIES;
      if constexpr (WIDTH == 1 || Rows == 1) all[r] = owned[r];
      else all[r] = __shfl_sync(ALL_LANES, owned[r % OWNED], owner, WIDTH);
    }
  }

  // Row r += factor[r] * vector.
  __device__ __forceinline__ void add(const C* factor, const C* vector) {
    C mine[ITEMS];
    read(vector, mine);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) x[r][i] += factor[r] * mine[i];
    }
  }

  // The sum over the tile of factor[r] * row r. kept[j] is item AlongColumns::first() + j of it.
  __device__ __forceinline__ void combine(const C* factor, C* kept) const {
    C sums[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      sums[i] = factor[0] * x[0][i];
#pragma unroll
      for (int r = 1; r < Rows; ++r) sums[i] += factor[r] * x[r][i];
    }
    AlongColumns::run(sums, kept);
  }

 private:
  // Calls visit(slot, item) for every STEP-th item that lies inside the matrix.
  template <int STEP, class Visit>
  __device__ __forceinline__ static void each(int height, Visit visit) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
#pragma unroll
      for (int i = 0; i < ITEMS; i += STEP) {
        const bool inside = PADDED == Columns || i < ITEMS - PackSize || column(i) < Columns;
        if (row(r) < height && inside) visit(r, i);
      }
    }
  }

  // Converts only when all loads have been issued, so that none waits for the one before.
  template <int STEP, class T>
  __device__ __forceinline__ void gather(const T* start, i64 per_slot, i64 per_column, int height) {
    Words<STEP * sizeof(T)> found[Rows][ITEMS / STEP] = {};
    each<STEP>(height, [&](int r, int i) {
      const T* from = start + r * per_slot + column(i) * per_column;
      found[r][i / STEP] = *reinterpret_cast<const Words<STEP * sizeof(T)>*>(from);
    });
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      T stored[ITEMS];
      memcpy(stored, found[r], sizeof(stored));
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) x[r][i] = C(stored[i]);
    }
  }

  __device__ __forceinline__ static void read(const C* vector, C* mine) {
#pragma unroll
    for (int i = 0; i < ITEMS; i += PackSize) ck::load<PackSize>(vector + column(i), mine + i);
  }
};

}  // namespace ck
