// A stack of planar flows in which each sample has its own weights. They are nearly all of the
// traffic, so each direction reads them exactly once.
//
//   INVERSE  run the inverse, last layer first
//
// For backward, forward saves each layer's a = w.z + b as (layers, rows), and the result at full
// precision. A layer only adds tanh(a) u_hat, so backward undoes it by subtraction. After a jump so
// long that it rounded the sample away, which takes a tiny w, backward starts again from z.
#include "planar_layer.cuh"
#include "row_group.cuh"

struct Weights {
  Row w, u;
};

#if !BACKWARD

extern "C" __global__ void __launch_bounds__(BLOCK)
planar_per_sample_forward(const Stored* __restrict__ z, Vectors w, Vectors u, Numbers b,
                          Stored* __restrict__ y, Stored* __restrict__ log_det,
                          Real* __restrict__ saved_a, Real* __restrict__ saved_y, i64 rows,
                          int layers, Real eps) {
  const auto layer_at = [=](int step) { return INVERSE ? layers - 1 - step : step; };

  for_each_row(rows, [&](i64 row, bool real) {
    const Layers ws = vectors_of(w, row), us = vectors_of(u, row), bs = numbers_of(b, row);
    const auto load = [&](int layer) {
      return Weights{Row::load(ws.at(layer)), Row::load(us.at(layer))};
    };
    Row x = Row::load(z + row * DIM);
    Weights next = load(layer_at(0));
    ck::planar::LogProduct<Real> determinant;

    for (int step = 0; step < layers; ++step) {
      const int layer = layer_at(step);
      const Real bias = Real(*bs.at(layer));
      Weights own = next;
      if (step + 1 < layers) next = load(layer_at(step + 1));

      const ck::planar::Constraint<Real> constraint(own.w.dot(own.u), own.w.dot(own.w));
      Real a = own.w.dot(x) + bias;
      if constexpr (INVERSE) a = ck::planar::solve(a, constraint.slope);
      const Real h = tanh(a);
      own.u.add(constraint.shift, own.w);
      x.add(INVERSE ? -h : h, own.u);
      determinant.times(ck::planar::determinant(h, constraint.slope) + eps);
      if (saved_a && real && lane() == 0) saved_a[layer * rows + row] = a;
    }

    if (!real) return;
    x.store(y + row * DIM);
    if (saved_y) x.store(saved_y + row * DIM);
    if (lane() == 0) log_det[row] = Stored(INVERSE ? -determinant.value() : determinant.value());
  });
}

#else  // BACKWARD

// Subtraction is trusted until the sample's squared length has shrunk by this factor.
constexpr Real MOST_SHRINKAGE = 256;

// Take x through the first `steps` layers of the forward pass again. `a` has a stride of `rows`.
__device__ __forceinline__ Row replay(Row x, Layers ws, Layers us, const Real* a, i64 rows,
                                      int steps, int layers) {
  for (int step = 0; step < steps; ++step) {
    const int layer = INVERSE ? layers - 1 - step : step;
    const Row w = Row::load(ws.at(layer));
    Row u = Row::load(us.at(layer));
    u.add(ck::planar::Constraint<Real>(w.dot(u), w.dot(w)).shift, w);
    x.add(Real(INVERSE ? -1 : 1) * tanh(a[layer * rows]), u);
  }
  return x;
}

extern "C" __global__ void __launch_bounds__(BLOCK)
planar_per_sample_backward(const Stored* __restrict__ z, Vectors w, Vectors u,
                           const Real* __restrict__ saved_a, const Real* __restrict__ saved_y,
                           const Stored* __restrict__ grad_y,
                           const Stored* __restrict__ grad_log_det, Stored* __restrict__ grad_z,
                           Weight* __restrict__ grad_w, Weight* __restrict__ grad_u,
                           Weight* __restrict__ grad_b, i64 rows, int layers, Real eps) {
  const auto layer_at = [=](int step) { return INVERSE ? step : layers - 1 - step; };

  for_each_row(rows, [&](i64 row, bool real) {
    const Layers ws = vectors_of(w, row), us = vectors_of(u, row);
    const auto load = [&](int layer) {
      return Weights{Row::load(ws.at(layer)), Row::load(us.at(layer))};
    };
    Row x = Row::load(saved_y + row * DIM), grad = Row::load(grad_y + row * DIM);
    const Real grad_sum = Real(grad_log_det[row]);
    Weights next = load(layer_at(0));
    Real longest = x.dot(x);

    for (int step = 0; step < layers; ++step) {
      const int layer = layer_at(step);
      const Real a = saved_a[layer * rows + row];
      const Weights own = next;
      if (step + 1 < layers) next = load(layer_at(step + 1));

      const Real s = own.w.dot(own.u), n = own.w.dot(own.w), grad_dot_w = grad.dot(own.w);
      const ck::planar::Constraint<Real> constraint(s, n);
      Row u_hat = own.u;
      u_hat.add(constraint.shift, own.w);
      const ck::planar::LayerGradient<Real, INVERSE> of_layer(a, constraint.slope, eps,
                                                              grad.dot(u_hat), grad_sum);
      const ck::planar::ConstraintGradient<Real> of_constraint(s, n, of_layer.h * grad_dot_w,
                                                               of_layer.by_slope);
      x.add(-of_layer.h, u_hat);
      const Real length = x.dot(x);
      const bool lost = longest > MOST_SHRINKAGE * (length + Real(1));
      if (__any_sync(ck::ALL_LANES, lost)) {
        const Row start = Row::load(z + row * DIM);
        const Row exact = replay(start, ws, us, saved_a + row, rows, layers - 1 - step, layers);
        if (lost) x = exact;
      }
      longest = lost ? length : fmax(longest, length);

      Weights result = {x.times(of_layer.by_dot), grad.times(of_layer.h)};
      result.w.add(constraint.shift, result.u);
      result.w.add(of_constraint.by_s, own.u);
      result.w.add(Real(2) * of_constraint.by_n, own.w);
      result.u.add(of_constraint.by_s, own.w);
      grad.add(of_layer.by_dot, own.w);

      if (real) {
        const i64 slot = row * layers + layer;
        result.w.store(grad_w + slot * DIM);
        result.u.store(grad_u + slot * DIM);
        if (lane() == 0) grad_b[slot] = Weight(of_layer.by_dot);
      }
    }
    if (real) grad.store(grad_z + row * DIM);
  });
}

#endif
