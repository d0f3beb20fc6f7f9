// A stack of Sylvester flows in dense form (sylvester_folded.cuh). A block takes a tile of samples
// through all layers; each hidden unit is a planar layer, whose scalar maths it shares.
//
//   INVERSE   run the inverse, last layer first
//   RESIDENT  blocks that should fit a multiprocessor
//   STAGED    copy each layer's matrices to shared memory; otherwise they are read through the L1
//
// For backward, forward saves the sample on each layer's input side, and the units' tanh, as
// (layers, 2, rows, DIM). Arithmetic binds, so reading the tanh beats computing it again.
#include "planar_layer.cuh"
#include "shared.cuh"
#include "sylvester_tile.cuh"

// Where to read `matrix` after the next barrier.
__device__ __forceinline__ const Matrix& stage(const Matrix& matrix, Matrix& room) {
  if constexpr (!STAGED) return matrix;
  using Pack = ck::Pack<Real, 4>;
  constexpr int COUNT = PADDED * PADDED / 4;
#pragma unroll
  for (int turn = 0; turn < ck::ceil_div(COUNT, BLOCK); ++turn) {
    const int i = turn * BLOCK + threadIdx.x;
    if (COUNT % BLOCK == 0 || i < COUNT) {
      reinterpret_cast<Pack*>(room)[i] = reinterpret_cast<const Pack*>(matrix)[i];
    }
  }
  return room;
}

// Padded units compute tanh(0) with slope 1, which changes nothing. Tiny dims skip them.
__device__ __forceinline__ bool is_unit(int j) { return DIM >= 4 || j < DIM; }

__device__ __forceinline__ Real dot_packs(const Real* a, const Real* b, int begin, int end) {
  Real sum[4] = {};
  for (int first = begin; first < end; first += 4) {
    Real left[4], right[4];
    ck::load<4>(a + first, left);
    ck::load<4>(b + first, right);
#pragma unroll
    for (int k = 0; k < 4; ++k) sum[k] += left[k] * right[k];
  }
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// Turn each row of targets w_i . y + b_i into the units' tanh, last unit first.
__device__ __forceinline__ void substitute_back(Tile& tile, const Folded& layer) {
  for (int row = threadIdx.x; row < TILE_ROWS; row += BLOCK) {
    for (int unit = DIM - 1; unit >= 0; --unit) {
      const Real known = dot_packs(tile[row], layer.above[unit], (unit + 1) / 4 * 4, PADDED);
      tile[row][unit] = tanh(ck::planar::solve(tile[row][unit] - known, layer.slope[unit]));
    }
  }
}

// Solve x_i = tile_i - weight_i sum_{j < i} (w_j . u_i) x_j in place, first unit first.
__device__ __forceinline__ void substitute_forward(Tile& tile, const Tile& weight,
                                                   const Folded& layer) {
  for (int row = threadIdx.x; row < TILE_ROWS; row += BLOCK) {
    for (int unit = 1; unit < DIM; ++unit) {
      tile[row][unit] -=
          weight[row][unit] * dot_packs(tile[row], layer.above_transposed[unit], 0, unit);
    }
  }
}

// Multiply in the determinants of one row of a patch: all at once, unless that would underflow.
__device__ __forceinline__ void include_units(ck::planar::LogProduct<Real>& total, const Real* h,
                                              const Columns& slope) {
  Real product = 1, factor[FEATURES_EACH];
#pragma unroll
  for (int j = 0; j < FEATURES_EACH; ++j) {
    factor[j] = is_unit(j) ? ck::planar::determinant(h[j], slope.at[j]) : Real(1);
    product *= factor[j];
  }
  if (product > Real(1e-30)) return total.times(product);
#pragma unroll
  for (int j = 0; j < FEATURES_EACH; ++j) total.logs += log(factor[j]);
}

__device__ __forceinline__ int rows_from(i64 first, i64 rows) {
  return rows - first < TILE_ROWS ? int(rows - first) : TILE_ROWS;
}

#if !BACKWARD

struct ForwardRoom {
  Tile x, h;
  Matrix staged[2];  // Allocated only if STAGED.
};

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT)
sylvester_forward(const Stored* __restrict__ z, const Real* __restrict__ folded,
                  Stored* __restrict__ y, Stored* __restrict__ log_det, Real* __restrict__ saved,
                  i64 rows, int layers) {
  ForwardRoom& room = *ck::dynamic_shared<ForwardRoom>();

  for (i64 first = i64(blockIdx.x) * TILE_ROWS; first < rows; first += i64(gridDim.x) * TILE_ROWS) {
    const int count = rows_from(first, rows);
    Patch x = Patch::load(z + first * DIM, count);
    ck::planar::LogProduct<Real> determinant[ROWS_EACH];

    // Each of the two barriers also frees the half of the room that the other one guards.
    for (int step = 0; step < layers; ++step) {
      const int index = INVERSE ? layers - 1 - step : step;
      const Folded& layer = reinterpret_cast<const Folded*>(folded)[index];
      const i64 slot = (2 * index * rows + first) * DIM;
      if (saved && !INVERSE) x.store(saved + slot, count);
      const Columns bias(layer.bias), slope(layer.slope);
      const Matrix& w_transposed = stage(layer.w_transposed, room.staged[0]);
      x.put(room.x);
      __syncthreads();

      const Matrix& u = stage(layer.u, room.staged[1]);
      Patch h = product(room.x, w_transposed);
      over_patch([&](int i, int j) {
        h.at[i][j] += bias.at[j];
        if (!INVERSE && is_unit(j)) h.at[i][j] = tanh(h.at[i][j]);
      });
      h.put(room.h);
      __syncthreads();
      if constexpr (INVERSE) {
        substitute_back(room.h, layer);
        __syncthreads();
        h.get(room.h);
      }

      if (saved) h.store(saved + slot + rows * DIM, count);
#pragma unroll
      for (int i = 0; i < ROWS_EACH; ++i) include_units(determinant[i], h.at[i], slope);
      x.add(Real(INVERSE ? -1 : 1), product(room.h, u));
      if (saved && INVERSE) x.store(saved + slot, count);
    }

    x.store(y + first * DIM, count);
#pragma unroll
    for (int i = 0; i < ROWS_EACH; ++i) {
      room.x[row_at(i)][place().column] = determinant[i].value();
    }
    __syncthreads();
    for (int row = threadIdx.x; row < count; row += BLOCK) {
      Real total = 0;
      for (int part = 0; part < ACROSS; ++part) total += room.x[row][part];
      log_det[first + row] = Stored(INVERSE ? -total : total);
    }
    __syncthreads();
  }
}

#else  // BACKWARD

struct BackwardRoom {
  Tile x, h, grad_output, grad_unit;
  Real column_sums[DOWN][2 * PADDED];  // Of the gradients of bias and slope, per thread.
  Matrix staged[2];                    // Allocated only if STAGED.
};

// Add a tile's share to one layer's gradients, of which `totals` has SLICES, `pitch` apart.
__device__ __forceinline__ void add_weight_gradients(const BackwardRoom& room, bool fresh,
                                                     FoldedGradient* totals, int pitch) {
  for (int task = threadIdx.x; task < SLICES * 2 * OUTER_TASKS; task += BLOCK) {
    const int slice = task / (2 * OUTER_TASKS);
    const bool is_w = task / OUTER_TASKS % 2 == 0;
    FoldedGradient& total = totals[slice * pitch];
    add_outer_product(is_w ? room.grad_unit : room.h, is_w ? room.x : room.grad_output,
                      task % OUTER_TASKS, slice, fresh, is_w ? total.w : total.u);
  }
  for (int task = threadIdx.x; task < SLICES * 2 * PADDED; task += BLOCK) {
    const int slice = task / (2 * PADDED), column = task % (2 * PADDED);
    FoldedGradient& total = totals[slice * pitch];
    Real& cell = column < PADDED ? total.bias[column] : total.slope[column - PADDED];
    const Real before = fresh ? Real(0) : cell;
    Real sum = 0;
#pragma unroll 8
    for (int row = slice; row < DOWN; row += SLICES) sum += room.column_sums[row][column];
    cell = before + sum;
  }
}

// `partials` is (blocks, SLICES, layers) of FoldedGradient. Every block needs at least one tile.
//
// The inverse is differentiated implicitly. With g the gradient of its result, that of its argument
// is g + W^T a, where a solves a triangular system; the weights then get what the forward map's
// would from the negatives of that gradient and of grad_log_det.
extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT)
sylvester_backward(const Real* __restrict__ saved, const Real* __restrict__ folded,
                   const Stored* __restrict__ grad_y, const Stored* __restrict__ grad_log_det,
                   Stored* __restrict__ grad_z, Real* __restrict__ partials, i64 rows, int layers) {
  BackwardRoom& room = *ck::dynamic_shared<BackwardRoom>();
  FoldedGradient* totals =
      reinterpret_cast<FoldedGradient*>(partials) + i64(blockIdx.x) * SLICES * layers;
  const auto layer_at = [=](int step) { return INVERSE ? step : layers - 1 - step; };
  constexpr Real SIGN = INVERSE ? -1 : 1;

  for (i64 first = i64(blockIdx.x) * TILE_ROWS; first < rows; first += i64(gridDim.x) * TILE_ROWS) {
    const int count = rows_from(first, rows);
    const bool fresh = first < i64(gridDim.x) * TILE_ROWS;
    Patch grad = Patch::load(grad_y + first * DIM, count);
    Real grad_sum[ROWS_EACH];
#pragma unroll
    for (int i = 0; i < ROWS_EACH; ++i) {
      grad_sum[i] = row_at(i) < count ? SIGN * Real(grad_log_det[first + row_at(i)]) : Real(0);
    }

    for (int step = 0; step < layers; ++step) {
      const Folded& layer = reinterpret_cast<const Folded*>(folded)[layer_at(step)];
      const Matrix& u_transposed = stage(layer.u_transposed, room.staged[0]);
      const Matrix& w = stage(layer.w, room.staged[1]);
      const Columns slope(layer.slope);
      grad.put(room.grad_output);
      // These arrive while the first product runs.
      const Real* slot = saved + (2 * layer_at(step) * rows + first) * DIM;
      const Patch h = Patch::load(slot + rows * DIM, count), x = Patch::load(slot, count);
      __syncthreads();

      Patch grad_unit = product(room.grad_output, u_transposed), weight = {};
      Real grad_bias[FEATURES_EACH] = {}, grad_slope[FEATURES_EACH] = {};
      over_patch([&](int i, int j) {
        if (!is_unit(j)) return;
        const Real value = h.at[i][j], steepness = Real(1) - value * value;
        // Rows past the end must add nothing, even where their determinant would be 0.
        const Real det = row_at(i) < count ? ck::planar::determinant(value, slope.at[j]) : Real(1);
        const Real over_det = ck::fast_reciprocal(det);
        weight.at[i][j] = steepness * over_det;
        const Real of_slope = grad_sum[i] * weight.at[i][j];
        const Real of_log_det = Real(2) * value * (Real(1) - slope.at[j]) * of_slope;
        Real& result = grad_unit.at[i][j];
        result = INVERSE ? of_log_det * over_det - weight.at[i][j] * result
                         : of_log_det + steepness * result;
        grad_slope[j] += of_slope;
      });
      grad_unit.put(room.grad_unit);
      if constexpr (INVERSE) {
        weight.put(room.h);
        __syncthreads();
        substitute_forward(room.grad_unit, room.h, layer);
        __syncthreads();
        grad_unit.get(room.grad_unit);
      }
      h.put(room.h);
      x.put(room.x);
      over_patch([&](int i, int j) { grad_bias[j] += grad_unit.at[i][j]; });
      Real* sums = room.column_sums[place().row] + feature_at(0);
      ck::store<4>(sums, grad_bias);
      ck::store<4>(sums + PADDED, grad_slope);
      __syncthreads();

      grad.add(Real(1), product(room.grad_unit, w));
      if constexpr (INVERSE) {
        Patch negative = {};
        negative.add(Real(-1), grad);
        negative.put(room.grad_output);
        __syncthreads();
      }
      add_weight_gradients(room, fresh, totals + layer_at(step), layers);
      __syncthreads();
    }
    grad.store(grad_z + first * DIM, count);
  }
}

#endif
