// The layers of a planar stack, ready to apply. They are derived in every call, so that an
// optimiser step can leave nothing stale.
#pragma once
#include "planar_layer.cuh"
#include "warp.cuh"

namespace ck::planar {

// planar.py computes this struct's size.
template <class C, int PADDED> struct alignas(16) Layer {
  C b, slope, eps, unused;
  C w[ceil_div(PADDED, 4) * 4];  // Both vectors end in zeros.
  C u_hat[ceil_div(PADDED, 4) * 4];
};

// Fills table[0] to table[layers - 1] from w, u: (layers, COLUMNS) and b: (layers). The whole block
// calls it, and SPAN threads share a layer: a part of a warp, or 0 for the block.
template <int COLUMNS, int SPAN, class C, int PADDED, class P>
__device__ __forceinline__ void derive(Layer<C, PADDED>* table, const P* w, const P* u, const P* b,
                                       int layers, C eps) {
  const int span = SPAN ? SPAN : blockDim.x, lane = threadIdx.x % span;
  for (int first = 0; first < layers; first += blockDim.x / span) {
    const int k = first + threadIdx.x / span;
    const i64 start = i64(k) * COLUMNS;
    // In double, since every row inherits the error of these two sums.
    double s = 0, n = 0;
    if (k < layers) {
#pragma unroll 4
      for (int i = lane; i < COLUMNS; i += span) {
        const double weight = C(w[start + i]);
        s += weight * C(u[start + i]);
        n += weight * weight;
      }
    }
    if constexpr (SPAN) s = warp_sum<SPAN>(s), n = warp_sum<SPAN>(n);
    else s = block_sum(s), n = block_sum(n);
    if (k >= layers) continue;

    const Constraint<C> constraint{C(s), C(n)};
    Layer<C, PADDED>& layer = table[k];
#pragma unroll 4
    for (int i = lane; i < PADDED; i += span) {
      const C weight = i < COLUMNS ? C(w[start + i]) : C(0);
      layer.w[i] = weight;
      layer.u_hat[i] = i < COLUMNS ? fma(constraint.shift, weight, C(u[start + i])) : C(0);
    }
    if (lane == 0) {
      layer.b = C(b[k]);
      layer.slope = constraint.slope;
      layer.eps = C(n) == C(0) ? C(0) : eps;  // A translation's log-det is exactly 0.
      layer.unused = C(0);
    }
  }
}

}  // namespace ck::planar
