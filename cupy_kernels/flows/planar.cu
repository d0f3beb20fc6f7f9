// A stack of planar layers with shared weights, forward and backward. planar.py sets:
//
//   DIM                 features per row             BLOCK    threads per block
//   PACK, LANES, ROWS   the layout of a RowTile      INVERSE  whether to run the stack backwards
//   TABLE_IN_SHARED     whether each block derives the layers itself, or reads `prepared`
//   WORK_IN_SHARED      whether backward keeps its sums in shared memory, or in `workspace`
//
// T is the type of the data, and P that of the parameters. planar_gram.cu has a faster forward pass
// for deep stacks.
#include "planar_table.cuh"
#include "row_tile.cuh"
#include "shared.cuh"

using ck::Compute;
using ck::i64;
template <class T> using Tile = ck::RowTile<Compute<T>, DIM, PACK, LANES, ROWS>;
template <class T> using Layer = ck::planar::Layer<Compute<T>, Tile<T>::PADDED>;

// The layer that is applied at `step`.
__device__ __forceinline__ int layer_at(int step, int layers) {
  return INVERSE ? layers - 1 - step : step;
}

template <class T, class P>
__device__ __forceinline__ const Layer<T>* get_table(const P* w, const P* u, const P* b,
                                                     const Compute<T>* prepared, int layers,
                                                     double eps) {
  if constexpr (TABLE_IN_SHARED) {
    Layer<T>* table = ck::dynamic_shared<Layer<T>>();
    constexpr int SPAN = ck::planar::USUAL_SPAN<DIM>;
    ck::planar::derive<DIM, SPAN>(table, layers, w, u, b, layers, Compute<T>(eps));
    __syncthreads();
    return table;
  } else {
    return reinterpret_cast<const Layer<T>*>(prepared);
  }
}

// Derives a table that is too large for shared memory. One block per layer.
template <class T, class P>
__global__ void planar_prepare(const P* w, const P* u, const P* b, Compute<T>* prepared, int layers,
                               double eps) {
  const i64 k = blockIdx.x;
  Layer<T>* table = reinterpret_cast<Layer<T>*>(prepared);
  ck::planar::derive<DIM, 0>(table + k, 1, w + k * DIM, u + k * DIM, b + k, layers - int(k),
                             Compute<T>(eps));
}

// y, log_det = stack(z). If `activations` (layers, rows) is given, it receives each w.z + b.
template <class T, class P>
__global__ void __launch_bounds__(BLOCK)
planar_forward(ck::View<const T, 2> z, const P* w, const P* u, const P* b,
               const Compute<T>* __restrict__ prepared, T* __restrict__ y, T* __restrict__ log_det,
               Compute<T>* __restrict__ activations, int layers, double eps) {
  using C = Compute<T>;
  constexpr int OWNED = Tile<T>::OWNED;
  const i64 rows = z.shape[0];
  i64 first = Tile<T>::first_row();
  Tile<T> tile;
  if (first < rows) tile.load(z, first);  // These loads are in flight while the table is derived.
  const Layer<T>* table = get_table<T>(w, u, b, prepared, layers, eps);

  for (int turn = 0; first < rows;) {
    const int written = Tile<T>::is_writer() ? Tile<T>::rows_from(first, rows) : 0;
    ck::planar::LogProducts<C, T, OWNED> determinants;
#pragma unroll 1
    for (int step = 0; step < layers; ++step) {
      const int k = layer_at(step, layers);
      const Layer<T>& layer = table[k];
      determinants.make_room(layer.octaves);
      C a[OWNED], h[OWNED], factors[ROWS];
      tile.dot(layer.w, layer.b, a, turn);
#pragma unroll
      for (int i = 0; i < OWNED; ++i) {
        if (INVERSE) a[i] = ck::planar::solve(a[i], layer.slope);
        h[i] = ck::planar::activation<T>(INVERSE ? -a[i] : a[i]);
        determinants.times(i, layer.determinant(h[i]));
      }
      Tile<T>::spread(h, factors);
      tile.add(factors, layer.u_hat);
      if (activations) Tile<T>::store_owned(activations + k * rows + first, written, a);
    }
    tile.store(y, first, rows);
    C sums[OWNED];
#pragma unroll
    for (int i = 0; i < OWNED; ++i) sums[i] = (INVERSE ? -1 : 1) * determinants.value(i);
    Tile<T>::store_owned(log_det + first, written, sums);
    first += Tile<T>::sweep();
    if (first < rows) tile.load(z, first);
  }
}

// What one backward thread keeps for each layer. No other thread touches it before the end, so the
// sums need neither atomics nor barriers. planar.py computes SLOTS too.
template <class T> struct Work {
  static constexpr int KEPT = Tile<T>::AlongColumns::KEPT, OWNED = Tile<T>::OWNED;
  // Sums over the thread's tiles, then two numbers per owned row of the current tile.
  enum { W = 0, U_HAT = KEPT, B = 2 * KEPT, SLOPE, H, BY_DOT = H + OWNED, SLOTS = BY_DOT + OWNED };

  Compute<T>* mine;

  __device__ __forceinline__ Compute<T>& operator()(int layer, int slot) const {
    return mine[(i64(layer) * SLOTS + slot) * BLOCK];
  }

  __device__ __forceinline__ void add(int layer, int slot, const Tile<T>& tile,
                                      const Compute<T>* factors) const {
    Compute<T> kept[KEPT];
    tile.combine(factors, kept);
#pragma unroll
    for (int j = 0; j < KEPT; ++j) (*this)(layer, slot + j) += kept[j];
  }

  // Adds up the teams' sums into `partial`: (layers, 2 DIM + 2), for w, u_hat, b and the slope.
  __device__ __forceinline__ void write(Compute<T>* partial, int layers) const {
    using Columns = typename Tile<T>::AlongColumns;
    constexpr int TEAM = Tile<T>::TEAM, TEAMS = BLOCK / TEAM;
    const int team = threadIdx.x / TEAM;
    __syncthreads();
    for (int k = team; k < layers; k += TEAMS) {
      const auto total = [&](int slot) {
        Compute<T> sum = 0;
        for (int other = 0; other < TEAMS; ++other) {
          // The sums of the threads in this place of each team lie TEAM apart.
          const Compute<T>* own = &(*this)(k, slot);
          sum += own[(other - team) * TEAM];
        }
        return sum;
      };
      Compute<T>* to = partial + i64(k) * (2 * DIM + 2);
      for (int j = 0; j < KEPT; ++j) {
        const int item = Columns::first() + j, column = Tile<T>::column(item);
        if (Columns::is_first_copy() && item < Tile<T>::ITEMS && column < DIM) {
          to[column] = total(W + j);
          to[DIM + column] = total(U_HAT + j);
        }
      }
      const Compute<T> by_b = ck::warp_sum(total(B)), by_slope = ck::warp_sum(total(SLOPE));
      if (threadIdx.x % TEAM == 0) {
        to[2 * DIM] = by_b;
        to[2 * DIM + 1] = by_slope;
      }
    }
  }
};

// The gradient of z if `grad_z` is given, and each block's share of the layers' gradients if
// `partials` is. The gradient travels down the stack; then z travels up it again, for the gradient
// of w. Undoing the layers instead would lose z's low bits wherever u_hat is large.
template <class T, class P>
__global__ void __launch_bounds__(BLOCK)
planar_backward(ck::View<const T, 2> z, const P* w, const P* u, const P* b,
                const Compute<T>* __restrict__ prepared, const Compute<T>* __restrict__ activations,
                ck::View<const T, 2> grad_y, ck::View<const T, 1> grad_log_det,
                T* __restrict__ grad_z, Compute<T>* __restrict__ partials,
                Compute<T>* __restrict__ workspace, int layers, double eps) {
  using C = Compute<T>;
  using Slot = Work<T>;
  constexpr int OWNED = Tile<T>::OWNED;
  const i64 rows = z.shape[0];
  const Layer<T>* table = get_table<T>(w, u, b, prepared, layers, eps);
  C* const after_table = (C*)(ck::dynamic_shared<Layer<T>>() + (TABLE_IN_SHARED ? layers : 0));
  const i64 per_block = i64(layers) * Slot::SLOTS * BLOCK;
  C* const of_block = WORK_IN_SHARED ? after_table : workspace + blockIdx.x * per_block;
  const Work<T> work{of_block + threadIdx.x};
  for (int k = 0; k < layers; ++k) {
    for (int slot = 0; slot < Slot::H; ++slot) work(k, slot) = 0;
  }

  int turn = 0;
  for (i64 first = Tile<T>::first_row(); first < rows; first += Tile<T>::sweep()) {
    Tile<T> gradient, input;
    gradient.load(grad_y, first);
    if (partials) input.load(z, first);
    C by_log_det[OWNED];
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
      const i64 row = first + Tile<T>::owned_row(i);
      by_log_det[i] = row < rows ? C(grad_log_det(row)) : C(0);
      // Fetched together, so that no layer waits for memory. Past the end, 1 keeps all finite.
#pragma unroll 8
      for (int k = 0; k < layers; ++k) {
        work(k, Slot::H + i) = row < rows ? activations[k * rows + row] : C(1);
      }
    }

#pragma unroll 1
    for (int step = layers - 1; step >= 0; --step) {
      const int k = layer_at(step, layers);
      const Layer<T>& layer = table[k];
      C dots[OWNED], h[OWNED], by_dot[OWNED], factors[ROWS], by_b = 0, by_slope = 0;
      gradient.dot(layer.u_hat, C(0), dots, turn);
#pragma unroll
      for (int i = 0; i < OWNED; ++i) {
        const ck::planar::LayerGradient<C, INVERSE> local(work(k, Slot::H + i), layer.slope,
                                                          layer.eps, dots[i], by_log_det[i]);
        work(k, Slot::H + i) = h[i] = local.h;
        work(k, Slot::BY_DOT + i) = by_dot[i] = local.by_dot;
        by_b += local.by_dot;
        by_slope += local.by_slope;
      }
      if (partials) {
        if (Tile<T>::is_writer()) {
          work(k, Slot::B) += by_b;
          work(k, Slot::SLOPE) += by_slope;
        }
        Tile<T>::spread(h, factors);
        work.add(k, Slot::U_HAT, gradient, factors);
      }
      Tile<T>::spread(by_dot, factors);
      gradient.add(factors, layer.w);
    }
    if (grad_z) gradient.store(grad_z, first, rows);

#pragma unroll 1
    for (int step = 0; partials && step < layers; ++step) {
      const int k = layer_at(step, layers);
      C h[OWNED], by_dot[OWNED], factors[ROWS];
#pragma unroll
      for (int i = 0; i < OWNED; ++i) {
        h[i] = work(k, Slot::H + i);
        by_dot[i] = work(k, Slot::BY_DOT + i);
      }
      Tile<T>::spread(by_dot, factors);
      work.add(k, Slot::W, input, factors);
      Tile<T>::spread(h, factors);
      input.add(factors, table[k].u_hat);
    }
  }
  if (partials) work.write(partials + i64(blockIdx.x) * layers * (2 * DIM + 2), layers);
}

// Turns the summed partials into the gradients of w, u and b. One block per layer.
template <class T, class P>
__global__ void planar_finish(const P* w, const P* u, const Compute<T>* sums, P* grad_w, P* grad_u,
                              P* grad_b) {
  using C = Compute<T>;
  const i64 start = i64(blockIdx.x) * DIM;
  const C* by_w = sums + i64(blockIdx.x) * (2 * DIM + 2);
  const C* by_u_hat = by_w + DIM;
  // In double: the gradient of u loses its part along w, which cancels when w is short.
  double s = 0, n = 0, along_w = 0;
  for (int i = threadIdx.x; i < DIM; i += blockDim.x) {
    const double weight = C(w[start + i]);
    s += weight * C(u[start + i]);
    n += weight * weight;
    along_w += weight * by_u_hat[i];
  }
  s = ck::block_sum(s);
  n = ck::block_sum(n);
  along_w = ck::block_sum(along_w);
  if (C(n) == C(0)) n = 0;  // As in the forward pass, a w too short to square counts as 0.
  const double shift = ck::planar::Constraint<double>(s, n).shift;
  const ck::planar::ConstraintGradient<double> chain(s, n, along_w, by_w[2 * DIM + 1]);
  for (int i = threadIdx.x; i < DIM; i += blockDim.x) {
    const double weight = C(w[start + i]), direct = by_w[i] + shift * by_u_hat[i];
    grad_w[start + i] = P(C(direct + chain.by_s * C(u[start + i]) + 2 * chain.by_n * weight));
    grad_u[start + i] = P(C(by_u_hat[i] + chain.by_s * weight));
  }
  if (threadIdx.x == 0) grad_b[blockIdx.x] = P(by_w[2 * DIM]);
}
