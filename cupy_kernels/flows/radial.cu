// A stack of radial flows, with shared or per-sample weights. A sample stays in registers through
// all layers.
//
//   LAYERS   layers in the stack          INVERSE  run the inverse, last layer first
//   CHUNK    layers that backward can hold in registers at once
//
// Undoing a contracting layer would magnify rounding errors, so backward recomputes each chunk from
// its input. Forward saves those after the first in `checkpoints`: (CHUNKS - 1, rows, DIM).
#include "radial_layer.cuh"
#include "row_group.cuh"

using Step = ck::RadialStep<Real, INVERSE>;

constexpr int CHUNKS = ck::ceil_div(LAYERS, CHUNK);

__device__ __forceinline__ int layer_at(int step) { return INVERSE ? LAYERS - 1 - step : step; }

__device__ __forceinline__ Real positive(Real raw) { return ck::softplus(ck::held(raw)); }
__device__ __forceinline__ Real slope_of_positive(Real raw) { return ck::sigmoid(ck::held(raw)); }

// The positive alpha and gamma of a sample's layers.
struct Shapes {
#if PER_SAMPLE
  Numbers raw_alpha, raw_beta;

  __device__ __forceinline__ Shapes(const Numbers& alpha, const Numbers& beta)
      : raw_alpha(alpha), raw_beta(beta) {}

  __device__ __forceinline__ Step step(i64 row, int layer, Real distance) const {
    return Step::at(positive(Real(*numbers_of(raw_alpha, row).at(layer))),
                    positive(Real(*numbers_of(raw_beta, row).at(layer))), distance);
  }
#else
  const ck::Pack<Real, 2>* of_layer;

  __device__ __forceinline__ Shapes(Numbers alpha, Numbers beta) {
    __shared__ ck::Pack<Real, 2> table[LAYERS];
    for (int layer = threadIdx.x; layer < LAYERS; layer += BLOCK) {
      table[layer] = {{positive(Real(alpha[layer])), positive(Real(beta[layer]))}};
    }
    __syncthreads();
    of_layer = table;
  }

  __device__ __forceinline__ Step step(i64, int layer, Real distance) const {
    const ck::Pack<Real, 2> shape = of_layer[layer];
    return Step::at(shape.item[0], shape.item[1], distance);
  }
#endif
};

__device__ __forceinline__ Row offset_from(const Weight* center, Row x) {
  x.add(Real(-1), Row::load(center));
  return x;
}

// One instruction gives both numbers, where sqrt would branch. At the center the length has no
// derivative: a reciprocal of 0 makes it 0, as torch's norm does.
struct Length {
  Real value, reciprocal;

  __device__ __forceinline__ explicit Length(const Row& offset) {
    const Real squared = offset.dot(offset);
    reciprocal = squared == Real(0) ? Real(0) : rsqrt(squared);
    value = squared * reciprocal;
  }
};

#if !BACKWARD

extern "C" __global__ void __launch_bounds__(BLOCK)
radial_forward(const Stored* __restrict__ z, Vectors center, Numbers alpha, Numbers beta,
               Stored* __restrict__ y, Stored* __restrict__ log_det, Real* __restrict__ checkpoints,
               i64 rows) {
  // Logarithms are the dearest part of a layer. Each lane keeps one step out of TURN, so that the
  // group takes those of TURN layers at once.
  constexpr int TURN = LANES < 8 ? LANES : 8;
  const Shapes shapes(alpha, beta);

  for_each_row(rows, [&](i64 row, bool real) {
    const Layers centers = vectors_of(center, row);
    Row x = Row::load(z + row * DIM);
    Real sum = 0;
#pragma unroll(8 / TURN)
    for (int first = 0; first < LAYERS; first += TURN) {
      Step kept = {1, 1, 1};  // The identity.
#pragma unroll
      for (int i = 0; i < TURN; ++i) {
        const int position = first + i;
        if (position >= LAYERS) break;
        if (CHUNKS > 1 && checkpoints && real && position > 0 && position % CHUNK == 0) {
          x.store(checkpoints + ((position / CHUNK - 1) * rows + row) * DIM);
        }
        const Row offset = offset_from(centers.at(layer_at(position)), x);
        const Step step = shapes.step(row, layer_at(position), Length(offset).value);
        x.add(step.pull(), offset);
        if (lane() == i) kept = step;
      }
      sum += kept.log_det(DIM);
      if (kept.r < Real(1e-20)) {  // Seldom, so the raw numbers are read again.
        const int layer = layer_at(first + lane());
        sum += kept.lost_log_det(DIM, Real(*numbers_of(alpha, row).at(layer)),
                                 Real(*numbers_of(beta, row).at(layer)));
      }
    }
    sum = ck::warp_sum<TURN>(sum);
    if (real) x.store(y + row * DIM);
    if (real && lane() == 0) log_det[row] = Stored(sum);
  });
}

#else  // BACKWARD

// What one layer's weights get from one sample, or from many.
struct LayerGradient {
  Row center;
  Real alpha, gamma;
};

#if PER_SAMPLE
using Gradient = Weight;
#else
using Gradient = Real;
#endif

// Where the gradients of one set of weights go.
struct Gradients {
  Gradient *center, *alpha, *beta;

  __device__ __forceinline__ void write(int layer, const LayerGradient& gradient, Layers raw_alpha,
                                        Layers raw_beta) const {
    gradient.center.store<PER_SAMPLE ? PACK : 1>(center + layer * DIM);
    if (lane() == 0) {
      alpha[layer] = Gradient(gradient.alpha * slope_of_positive(Real(*raw_alpha.at(layer))));
      beta[layer] = Gradient(gradient.gamma * slope_of_positive(Real(*raw_beta.at(layer))));
    }
  }
};

// The sum over the groups of a warp.
__device__ __forceinline__ LayerGradient sum_over_groups(LayerGradient total) {
#pragma unroll
  for (int distance = LANES; distance < ck::WARP; distance *= 2) {
    const LayerGradient other = ck::shuffle_xor(total, distance);
    total.center.add(Real(1), other.center);
    total.alpha += other.alpha;
    total.gamma += other.gamma;
  }
  return total;
}

// Shared weights get one partial sum per warp, or per block where a block shares a sample. Each is
// a row of grad_center that holds all three gradients, and the other two pointers are null.
// grad_z also carries the gradient from one chunk to the next, each thread reading what it wrote.
extern "C" __global__ void __launch_bounds__(BLOCK)
radial_backward(const Stored* __restrict__ z, Vectors center, Numbers alpha, Numbers beta,
                const Real* __restrict__ checkpoints, const Stored* grad_y,
                const Stored* __restrict__ grad_log_det, Stored* grad_z,
                Gradient* __restrict__ grad_center, Gradient* __restrict__ grad_alpha,
                Gradient* __restrict__ grad_beta, i64 rows) {
  const Shapes shapes(alpha, beta);

#pragma unroll 1
  for (int chunk = CHUNKS - 1; chunk >= 0; --chunk) {
    const int first = chunk * CHUNK;
    const int count = LAYERS % CHUNK == 0 ? CHUNK : min(CHUNK, LAYERS - first);
    LayerGradient total[CHUNK] = {};

    for_each_row(rows, [&](i64 row, bool real) {
      const Layers centers = vectors_of(center, row);
      Row x = chunk == 0 ? Row::load(z + row * DIM)
                         : Row::load(checkpoints + ((chunk - 1) * rows + row) * DIM);
      Row grad = {};
      if (real) grad = Row::load((chunk == CHUNKS - 1 ? grad_y : grad_z) + row * DIM);
      const Real grad_sum = real ? Real(grad_log_det[row]) : Real(0);
      // The registers leave room for few warps, too few to hide a wait for device memory.
      const i64 next = row + i64(gridDim.x) * GROUPS;
      if (!PER_SAMPLE && next < rows) {
        if (chunk == 0) Row::prefetch(z + next * DIM);
        else Row::prefetch(checkpoints + ((chunk - 1) * rows + next) * DIM);
        Row::prefetch((chunk == CHUNKS - 1 ? grad_y : grad_z) + next * DIM);
        prefetch(grad_log_det + next);
      }

      Row offset[CHUNK];
      Step step[CHUNK];
      Real over_distance[CHUNK];
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        if (i >= count) break;
        offset[i] = offset_from(centers.at(layer_at(first + i)), x);
        const Length distance(offset[i]);
        over_distance[i] = distance.reciprocal;
        step[i] = shapes.step(row, layer_at(first + i), distance.value);
        x.add(step[i].pull(), offset[i]);
      }

#pragma unroll
      for (int i = CHUNK - 1; i >= 0; --i) {
        if (i >= count) continue;
        const auto of_step = step[i].backward(grad.dot(offset[i]), grad_sum, DIM);
        LayerGradient gradient = {grad.times(-step[i].pull()), of_step.alpha, of_step.gamma};
        gradient.center.add(-of_step.distance * over_distance[i], offset[i]);
        grad.add(Real(-1), gradient.center);
        if constexpr (PER_SAMPLE) {
          const i64 slot = row * LAYERS;
          const Gradients own = {grad_center + slot * DIM, grad_alpha + slot, grad_beta + slot};
          if (real) {
            own.write(layer_at(first + i), gradient, numbers_of(alpha, row), numbers_of(beta, row));
          }
        } else {
          total[i].center.add(Real(1), gradient.center);
          total[i].alpha += gradient.alpha;
          total[i].gamma += gradient.gamma;
        }
      }
      if (real) grad.store(grad_z + row * DIM);
    });

    if constexpr (!PER_SAMPLE) {
      constexpr int TEAM = LANES < ck::WARP ? ck::WARP : LANES;
      const i64 team = (i64(blockIdx.x) * BLOCK + threadIdx.x) / TEAM;
      Gradient* partial = grad_center + team * LAYERS * (DIM + 2);
      const Gradients own = {partial, partial + LAYERS * DIM, partial + LAYERS * (DIM + 1)};
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        if (i >= count) break;
        const LayerGradient sum = sum_over_groups(total[i]);
        if (threadIdx.x % TEAM < LANES) {
          own.write(layer_at(first + i), sum, numbers_of(alpha, 0), numbers_of(beta, 0));
        }
      }
    }
  }
}

#endif
