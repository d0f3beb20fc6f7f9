// Eight planar layers at a time, in Gram form. With z the input of the whole chunk,
//
//   a_k = w_k.z + b_k + sum over earlier j of (w_k.u_hat_j) h_j,     z' = z + sum of h_k u_hat_k,
//
// so the work on the columns is two matrix products, with a short recurrence between them. Longer
// chunks would let the rounding error grow, since the terms of a_k cancel.
#pragma once
#include "planar_table.cuh"
#include "row_tile.cuh"

namespace ck::planar {

constexpr int CHUNK = 8;

// planar_gram.py computes this struct's size. It is 32 bytes past a multiple of 128, so that
// neighbouring layers start in different banks.
template <int Length> struct GramLayer : Layer<float, Length> {
  // w.u_hat_j for each layer j of the chunk, and then the padding.
  float gram[CHUNK + -sizeof(Layer<float, Length>) % 128 / sizeof(float)];
};

// Fills the table up to a whole number of chunks, with the vectors encoded as the B of a format of
// ck::mma: w in pairs of columns, and u_hat in pairs of layers 4 apart. The whole block calls it.
template <int COLUMNS, class B, int LENGTH, class P>
__device__ __forceinline__ void derive_chunks(GramLayer<LENGTH>* table, const P* w, const P* u,
                                              const P* b, int layers, float eps) {
  constexpr int SPAN = USUAL_SPAN<COLUMNS>;
  const int slots = ceil_div(layers, CHUNK) * CHUNK;
  derive<COLUMNS, SPAN>(table, slots, w, u, b, layers, eps);
  __syncthreads();
  for (int k = threadIdx.x / SPAN; k < slots; k += blockDim.x / SPAN) {
    const GramLayer<LENGTH>* chunk = table + k / CHUNK * CHUNK;
    float sums[CHUNK] = {};
#pragma unroll 2
    for (int i = 4 * (threadIdx.x % SPAN); i < COLUMNS; i += 4 * SPAN) {
      float weights[4], u_hat[4];
      load<4>(table[k].w + i, weights);
#pragma unroll
      for (int j = 0; j < CHUNK; ++j) {
        load<4>(chunk[j].u_hat + i, u_hat);
#pragma unroll
        for (int c = 0; c < 4; ++c) sums[j] = fma(weights[c], u_hat[c], sums[j]);
      }
    }
    using Sum = ScatterSum<CHUNK, SPAN / 2, 1>;
    float kept[Sum::KEPT];
    Sum::run(sums, kept);
    if (Sum::is_first_copy()) store<Sum::KEPT>(table[k].gram + Sum::first(), kept);
    // A streamed chunk is copied whole, padding and all.
    for (int i = CHUNK + threadIdx.x % SPAN; i < sizeof(chunk->gram) / sizeof(float); i += SPAN) {
      table[k].gram[i] = 0.0f;
    }
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < slots * LENGTH / 2; i += blockDim.x) {
    GramLayer<LENGTH>* chunk = table + i / (4 * LENGTH) * CHUNK;
    const int column = i % LENGTH, k = i / LENGTH % 4;
    float* pair = chunk[k + column % 2 * 4].w + column / 2 * 2;
    B::encode(pair[0], pair[1]);
    B::encode(chunk[k].u_hat[column], chunk[k + 4].u_hat[column]);
  }
  __syncthreads();
}

// One row's passage through a chunk, for results that are stored as T.
template <class T, bool Inverse> struct Recurrence {
  float a[CHUNK];  // Each w.z on entry, and each layer's w.z + b afterwards.
  float h[CHUNK], determinants[CHUNK];

  // The layers from `count` on are padding.
  template <int LENGTH>
  __device__ __forceinline__ void run(const GramLayer<LENGTH>* chunk, int count) {
#pragma unroll
    for (int step = 0; step < CHUNK; ++step) {
      const int k = Inverse ? CHUNK - 1 - step : step;
      float gram[CHUNK];
      load<CHUNK>(chunk[k].gram, gram);
      // The zero w of padding would turn an infinite z into NaN.
      a[k] = (k == 0 || k < count ? a[k] : 0.0f) + chunk[k].b;
#pragma unroll
      for (int earlier = 0; earlier < step; ++earlier) {
        const int j = Inverse ? CHUNK - 1 - earlier : earlier;
        a[k] = fma(gram[j], h[j], a[k]);
      }
      if (Inverse) a[k] = solve(a[k], chunk[k].slope);
      h[k] = activation<T>(Inverse ? -a[k] : a[k]);
      determinants[k] = chunk[k].determinant(h[k]);
    }
  }
};

}  // namespace ck::planar
