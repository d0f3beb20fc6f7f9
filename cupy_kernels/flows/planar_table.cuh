// The layers of a planar stack, ready to apply. They are derived in every call, so that an
// optimiser step can leave nothing stale.
#pragma once
#include "planar_layer.cuh"
#include "warp.cuh"

namespace ck::planar {

// planar.py computes this struct's size.
template <class C, int Length> struct alignas(16) Layer {
  static constexpr int LENGTH = Length;

  C b;
  Determinant<C> determinant;
  C octaves;  // Of the determinant.
  C slope, eps, unused;
  C w[ceil_div(Length, 4) * 4];  // Both vectors end in zeros.
  C u_hat[ceil_div(Length, 4) * 4];
};

// How many threads of a block share a layer when it derives many.
template <int COLUMNS> constexpr int USUAL_SPAN = COLUMNS <= 8 ? 2 : COLUMNS <= 128 ? 8 : WARP;

// Fills table[0] to table[slots - 1] from w, u: (layers, COLUMNS) and b: (layers). Slots past the
// last layer get the identity. The whole block calls it, and SPAN threads share a layer: a part of
// a warp, or 0 for the block.
template <int COLUMNS, int SPAN, class Entry, class P, class C>
__device__ __forceinline__ void derive(Entry* table, int slots, const P* w, const P* u, const P* b,
                                       int layers, C eps) {
  const int span = SPAN ? SPAN : blockDim.x, lane = threadIdx.x % span;
  for (int first = 0; first < slots; first += blockDim.x / span) {
    const int k = first + threadIdx.x / span;
    const i64 start = i64(k) * COLUMNS;
    // In double, since every row inherits the error of these two sums.
    double s = 0, n = 0;
    if (k < layers) {
#pragma unroll 8
      for (int i = lane; i < COLUMNS; i += span) {
        const double weight = C(w[start + i]);
        s += weight * C(u[start + i]);
        n += weight * weight;
      }
    }
    if constexpr (SPAN) {
      s = warp_sum<SPAN>(s);
      n = warp_sum<SPAN>(n);
    } else {
      s = block_sum(s);
      n = block_sum(n);
    }
    if (k >= slots) continue;

    const Constraint<C> constraint{C(s), C(n)};
    Entry& layer = table[k];
#pragma unroll 8
    for (int i = lane; i < Entry::LENGTH; i += span) {
      const bool given = i < COLUMNS && k < layers;
      const C weight = given ? C(w[start + i]) : C(0);
      layer.w[i] = weight;
      layer.u_hat[i] = given ? fma(constraint.shift, weight, C(u[start + i])) : C(0);
    }
    if (lane == 0) {
      const C own_eps = C(n) == C(0) ? C(0) : eps;  // A translation's log-det is exactly 0.
      const auto determinant = Determinant<C>::of(constraint.slope, own_eps);
      layer.b = k < layers ? C(b[k]) : C(0);
      layer.determinant = determinant;
      layer.octaves = determinant.octaves();
      layer.slope = constraint.slope;
      layer.eps = own_eps;
      layer.unused = C(0);
    }
  }
}

}  // namespace ck::planar
