// The forward pass of a planar stack on the tensor cores, a chunk of layers at a time. A team of
// warps holds 32 rows. It computes Z W^T, one lane per row runs the recurrence of planar_chunk.cuh,
// and the team adds H U_hat. planar.py sets:
//
//   DIM               features per row          BLOCK     threads per block
//   PACK, LANES       the layout of a RowTile   BLOCKS    blocks per multiprocessor
//   INVERSE           whether to run the stack backwards
//   TABLE_IN_SHARED   whether each block derives the layers itself, or streams them from `prepared`
//
// The kernels take the same arguments as planar_prepare and planar_forward of planar.cu.
#include "planar_chunk.cuh"
#include "mma.cuh"
#include "shared.cuh"

using ck::i64;
using ck::WARP;
using ck::mma::Format;
using ck::planar::CHUNK;

// Four lanes of each warp share a row, as in the operands of ck::mma. The order of the columns
// matters to neither product, so the tile is both the first one's A and the second one's D.
constexpr int ROWS = 4;
using Tile = ck::RowTile<float, DIM, PACK, LANES, ROWS, 4>;
using Layer = ck::planar::GramLayer<Tile::PADDED>;

// One number for each row of a tile and each layer of a chunk. planar_gram.py computes its size.
struct alignas(16) Sheet {
  float halves[2][Tile::HEIGHT + 4][4];  // No access to this layout has a bank conflict.

  __device__ __forceinline__ float* at(int row, int k) { return halves[k / 4][row] + k % 4; }
};

// Hands a block the chunks in turn, in shared memory. A streamed chunk arrives in one buffer
// between `open` and `close` of the chunk in the other. All the block's threads call each method.
template <class T> struct Chunks {
  const Layer* prepared;
  int count, buffer = 0;

  template <class P>
  __device__ __forceinline__ Chunks(const P* w, const P* u, const P* b, const float* table,
                                    int layers, float eps)
      : prepared(reinterpret_cast<const Layer*>(table)), count(ck::ceil_div(layers, CHUNK)) {
    if constexpr (TABLE_IN_SHARED) {
      ck::planar::derive_chunks<DIM, typename Format<T>::B>(in_shared(0), w, u, b, layers, eps);
    } else {
      start_copy(0);
      close();
    }
  }

  __device__ __forceinline__ int index(int step) const { return INVERSE ? count - 1 - step : step; }

  __device__ __forceinline__ const Layer* open(int step) const {
    if constexpr (TABLE_IN_SHARED) return in_shared(index(step));
    start_copy(step + 1 < count ? step + 1 : 0);
    return in_shared(buffer);
  }

  __device__ __forceinline__ void close() {
    if constexpr (!TABLE_IN_SHARED) {
#ifndef CK_EMULATOR
      asm volatile("cp.async.wait_all;" : : : "memory");
#endif
      __syncthreads();
      buffer ^= 1;
    }
  }

 private:
  __device__ __forceinline__ static Layer* in_shared(int chunk) {
    return ck::dynamic_shared<Layer>() + chunk * CHUNK;
  }

  __device__ __forceinline__ void start_copy(int step) const {
    constexpr int WORDS = CHUNK * sizeof(Layer) / sizeof(uint4);
    const Layer* chunk = prepared + index(step) * CHUNK;
    const uint4* from = reinterpret_cast<const uint4*>(chunk) + threadIdx.x;
    uint4* to = reinterpret_cast<uint4*>(in_shared(buffer ^ 1)) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < WORDS; i += BLOCK) {
      if (i + BLOCK > WORDS && i + threadIdx.x >= WORDS) break;
#ifdef CK_EMULATOR
      to[i] = from[i];
#else
      const unsigned address = unsigned(__cvta_generic_to_shared(to)) + i * sizeof(uint4);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   : : "r"(address), "l"(from + i) : "memory");
#endif
    }
  }
};

// This warp's share of Z W^T.
template <class F>
__device__ __forceinline__ void project(const Tile& tile, const Layer* chunk, Sheet& dots) {
  const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
  float large[ROWS / 2][4] = {}, small[ROWS / 2][4] = {};
#pragma unroll
  for (int pack = 0; pack < Tile::ITEMS; pack += PACK) {
    float weights[PACK];
    ck::load<PACK>(chunk[g].w + Tile::column(0) + pack * LANES, weights);
#pragma unroll
    for (int i = 0; i < PACK; i += 2) {
      const auto w = F::B::decode(weights[i], weights[i + 1]);
#pragma unroll
      for (int r = 0; r < ROWS; r += 2) {
        const float *upper = tile.x[r] + pack + i, *lower = tile.x[r + 1] + pack + i;
        const auto z = F::A::of({upper[0], lower[0], upper[1], lower[1]});
        F::add_product(z, w, large[r / 2], small[r / 2]);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    float pair[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float high = large[r / 2][r % 2 * 2 + j];
      pair[j] = isinf(high) ? high : high + small[r / 2][r % 2 * 2 + j];
    }
    ck::store<2>(dots.at(Tile::row(r), 2 * t), pair);
  }
}

// Adds up the warps' shares of one row's dot products.
__device__ __forceinline__ void collect(Sheet* dots, int row, float* sums) {
#pragma unroll
  for (int warp = 0; warp < Tile::WARPS; ++warp) {
    float share[CHUNK];
    ck::load<4>(dots[warp].at(row, 0), share);
    ck::load<4>(dots[warp].at(row, 4), share + 4);
#pragma unroll
    for (int k = 0; k < CHUNK; ++k) sums[k] = warp ? sums[k] + share[k] : share[k];
  }
}

// Writes one row of H, with layers t and t + 4 side by side for `update`.
__device__ __forceinline__ void publish(Sheet& factors, int row, const float* h) {
  const float paired[CHUNK] = {h[0], h[4], h[1], h[5], h[2], h[6], h[3], h[7]};
  ck::store<4>(factors.at(row, 0), paired);
  ck::store<4>(factors.at(row, 4), paired + 4);
}

// Z += H U_hat.
template <class F>
__device__ __forceinline__ void update(Tile& tile, const Layer* chunk, Sheet& factors) {
  constexpr int HALF = PACK / 2;
  const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
  typename F::A h[ROWS / 2];
#pragma unroll
  for (int r = 0; r < ROWS; r += 2) {
    float upper[2], lower[2];
    ck::load<2>(factors.at(Tile::row(r), 2 * t), upper);
    ck::load<2>(factors.at(Tile::row(r + 1), 2 * t), lower);
    h[r / 2] = F::A::of({upper[0], lower[0], upper[1], lower[1]});
  }
  // Columns 2 t and 2 t + 1 of each product lie in the two halves of lane t's pack.
  const int column = Tile::warp() * 4 * PACK + g * HALF;
#pragma unroll
  for (int pack = 0; pack < Tile::ITEMS; pack += PACK) {
    float first[HALF], second[HALF];
    ck::load<HALF>(chunk[t].u_hat + column + pack * LANES, first);
    ck::load<HALF>(chunk[t + 4].u_hat + column + pack * LANES, second);
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const auto u_hat = F::B::decode(first[i], second[i]);
#pragma unroll
      for (int r = 0; r < ROWS; r += 2) {
        float *upper = tile.x[r] + pack + i, *lower = tile.x[r + 1] + pack + i;
        float z[4] = {upper[0], upper[HALF], lower[0], lower[HALF]};
        F::add_product(h[r / 2], u_hat, z);
        upper[0] = z[0];
        upper[HALF] = z[1];
        lower[0] = z[2];
        lower[HALF] = z[3];
      }
    }
  }
}

__device__ __forceinline__ void sync_team() {
  if constexpr (Tile::WARPS > 1) __syncthreads();
  else __syncwarp();
}

// Derives the table that the blocks stream. One block per chunk.
template <class T, class P>
__global__ void planar_gram_prepare(const P* w, const P* u, const P* b, float* prepared, int layers,
                                    double eps) {
  const i64 k = i64(blockIdx.x) * CHUNK;
  ck::planar::derive_chunks<DIM, typename Format<T>::B>(
      reinterpret_cast<Layer*>(prepared) + k, w + k * DIM, u + k * DIM, b + k,
      min(layers - int(k), CHUNK), float(eps));
}

template <class T, class P>
__global__ void __launch_bounds__(BLOCK, BLOCKS)
planar_gram_forward(ck::View<const T, 2> z, const P* w, const P* u, const P* b,
                    const float* __restrict__ prepared, T* __restrict__ y, T* __restrict__ log_det,
                    float* __restrict__ activations, int layers, double eps) {
  __shared__ Sheet sheets[BLOCK / Tile::TEAM][1 + Tile::WARPS];
  const int team = BLOCK == Tile::TEAM ? 0 : threadIdx.x / Tile::TEAM, row = threadIdx.x % WARP;
  Sheet &factors = sheets[team][0], *dots = sheets[team] + 1;
  const i64 rows = z.shape[0];
  Chunks<T> chunks(w, u, b, prepared, layers, float(eps));

  // The warps of a team take turns at the recurrence, so that no one scheduler has it all.
  int turn = 0;
  // A team past the last row goes on while its block does, since they share barriers.
  for (i64 first = Tile::first_row(); first - team * Tile::HEIGHT < rows; first += Tile::sweep()) {
    Tile tile;
    tile.load(z, first);
    const bool owns_row = Tile::warp() == turn;
    const bool writes = owns_row && row < Tile::rows_from(first, rows);
    ck::planar::LogProduct<float, T> determinants;
#pragma unroll 1
    for (int step = 0; step < chunks.count; ++step) {
      const Layer* chunk = chunks.open(step);
      const int start = chunks.index(step) * CHUNK;
      // A block that is alone on its multiprocessor has no other to hide its loads behind.
      if (BLOCKS == 1 && step == chunks.count - 1) Tile::prefetch(z, first + Tile::sweep());
      project<Format<T>>(tile, chunk, dots[Tile::warp()]);
      sync_team();
      if (owns_row) {
        ck::planar::Recurrence<T, INVERSE> passage;
        collect(dots, row, passage.a);
        passage.run(chunk, layers - start);
        publish(factors, row, passage.h);
        determinants.times(passage.determinants);
        if (activations && writes) {
          float* to = activations + start * rows + first + row;
#pragma unroll
          for (int k = 0; k < CHUNK; ++k, to += rows) {
            if (start + k < layers) *to = passage.a[k];
          }
        }
      }
      sync_team();
      update<Format<T>>(tile, chunk, factors);
      chunks.close();
    }
    tile.store(y, first, rows);
    if (writes) log_det[first + row] = T(INVERSE ? -determinants.value() : determinants.value());
    turn = (turn + 1) % Tile::WARPS;
  }
}
