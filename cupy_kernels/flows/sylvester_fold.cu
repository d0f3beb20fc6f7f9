// From a Sylvester stack's parameters to its dense form, and the gradients back. One block works
// on one layer, and one warp on one of its vectors w_i and u_i.
//
//   REFLECTIONS  Householder reflections in Q. With none, Q reverses the features in odd layers.
//   INVERSE      also write what back substitution needs
#include "row_group.cuh"
#include "sylvester_folded.cuh"

static_assert(LANES == ck::WARP && PACK == 1, "item i of a Row is feature Row::start_of(i)");

// An entry of R1 or R2. Only the upper triangle counts, and tanh keeps the layer invertible.
__device__ __forceinline__ Real entry(const Weight* raw, int row, int column) {
  if (row > column || column >= DIM) return Real(0);
  const Real value = Real(raw[row * DIM + column]);
  return row == column ? tanh(value) : value;
}

// The index that Q's permutation pairs with `feature`.
__device__ __forceinline__ int permuted(int feature, int layer) {
  return REFLECTIONS == 0 && layer % 2 == 1 && feature < DIM ? DIM - 1 - feature : feature;
}

// x - scale (normal . x) normal. A zero normal gives the identity.
struct Reflection {
  Row normal;
  Real scale;

  __device__ __forceinline__ Reflection(const Weight* v, int layer, int index)
      : normal(Row::load(v + (i64(layer) * REFLECTIONS + index) * DIM)) {
    const Real squared = normal.dot(normal);
    scale = squared == Real(0) ? Real(0) : Real(2) / squared;
  }

  // Returns the multiple of the normal that was added.
  __device__ __forceinline__ Real apply(Row& x) const {
    const Real shift = -scale * normal.dot(x);
    x.add(shift, normal);
    return shift;
  }
};

#if !BACKWARD

extern "C" __global__ void __launch_bounds__(BLOCK)
sylvester_fold(const Weight* r1, const Weight* r2, const Weight* b, const Weight* v, Real* layers) {
  const int layer = blockIdx.x;
  Folded& folded = reinterpret_cast<Folded*>(layers)[layer];
  r1 += i64(layer) * DIM * DIM;
  r2 += i64(layer) * DIM * DIM;

  for (int vector = threadIdx.x / LANES; vector < 2 * PADDED; vector += GROUPS) {
    const bool is_w = vector < PADDED;
    const int unit = vector % PADDED;
    Row x;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const int index = permuted(Row::start_of(i), layer);
      x.item[i] = is_w ? entry(r2, unit, index) : entry(r1, index, unit);
    }
    for (int index = REFLECTIONS - 1; index >= 0; --index) Reflection(v, layer, index).apply(x);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const int feature = Row::start_of(i);
      if (feature >= PADDED) break;
      (is_w ? folded.w : folded.u)[unit][feature] = x.item[i];
      (is_w ? folded.w_transposed : folded.u_transposed)[feature][unit] = x.item[i];
    }
  }

  for (int unit = threadIdx.x; unit < PADDED; unit += BLOCK) {
    const bool real = unit < DIM;
    const Real p = real ? Real(2) * Real(r1[unit * (DIM + 1)]) : Real(0);
    const Real q = real ? Real(2) * Real(r2[unit * (DIM + 1)]) : Real(0);
    folded.bias[unit] = real ? Real(b[i64(layer) * DIM + unit]) : Real(0);
    // Where 1 + gain would cancel, it is taken as a sum of positive terms.
    const Real gain = entry(r1, unit, unit) * entry(r2, unit, unit);
    const Real terms = ck::sigmoid(p) * ck::sigmoid(q) + ck::sigmoid(-p) * ck::sigmoid(-q);
    folded.slope[unit] = gain > Real(-0.5) ? Real(1) + gain : Real(2) * terms;
  }

  if constexpr (INVERSE) {
    for (int cell = threadIdx.x; cell < PADDED * PADDED; cell += BLOCK) {
      const int i = cell / PADDED, j = cell % PADDED;
      Real sum = 0;
      if (i < j) {
        for (int m = i; m <= j; ++m) sum += entry(r2, i, m) * entry(r1, m, j);
      }
      folded.above[i][j] = folded.above_transposed[j][i] = sum;
    }
  }
}

#else  // BACKWARD

// `scratch` is (layers, GROUPS, REFLECTIONS, DIM): each warp's share of the gradient of v.
extern "C" __global__ void __launch_bounds__(BLOCK)
sylvester_unfold(const Weight* r1, const Weight* r2, const Weight* v, const Real* layers,
                 const Real* gradients, Weight* grad_r1, Weight* grad_r2, Weight* grad_b,
                 Weight* grad_v, Real* scratch) {
  constexpr int NORMALS = REFLECTIONS * DIM;
  const int layer = blockIdx.x, warp = threadIdx.x / LANES;
  const Folded& folded = reinterpret_cast<const Folded*>(layers)[layer];
  const FoldedGradient& gradient = reinterpret_cast<const FoldedGradient*>(gradients)[layer];
  const i64 matrix = i64(layer) * DIM * DIM;
  scratch += i64(layer) * GROUPS * NORMALS;

  for (int vector = warp; vector < 2 * DIM; vector += GROUPS) {
    const bool is_w = vector < DIM;
    const int unit = vector % DIM;
    Row x = Row::load((is_w ? folded.w : folded.u)[unit]);
    Row grad = Row::load((is_w ? gradient.w : gradient.u)[unit]);
    // A reflection is its own inverse and its own transpose, so it takes both x and grad back.
    for (int index = 0; index < REFLECTIONS; ++index) {
      const Reflection reflection(v, layer, index);
      Real* share = scratch + warp * NORMALS + index * DIM;
      Row sum = vector == warp ? Row{} : Row::load(share);
      const Row output = x;
      sum.add(-reflection.apply(x), grad);
      sum.add(reflection.apply(grad), output);
      sum.store(share);
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (!Row::holds(i)) break;
      const int index = permuted(Row::start_of(i), layer);
      const int row = is_w ? unit : index, column = is_w ? index : unit;
      Real value = row > column ? Real(0) : grad.item[i];
      if (row == column) {
        const Real own = entry((is_w ? r2 : r1) + matrix, unit, unit);
        const Real other = entry((is_w ? r1 : r2) + matrix, unit, unit);
        value = (value + gradient.slope[unit] * other) * (Real(1) - own * own);
      }
      (is_w ? grad_r2 : grad_r1)[matrix + row * DIM + column] = Weight(value);
    }
  }

  for (int unit = threadIdx.x; unit < DIM; unit += BLOCK) {
    grad_b[i64(layer) * DIM + unit] = Weight(gradient.bias[unit]);
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < NORMALS; cell += BLOCK) {
    Real sum = 0;
    for (int i = 0; i < min(GROUPS, 2 * DIM); ++i) sum += scratch[i * NORMALS + cell];
    grad_v[i64(layer) * NORMALS + cell] = Weight(sum);
  }
}

#endif
