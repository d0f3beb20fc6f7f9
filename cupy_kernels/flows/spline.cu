// The rational-quadratic spline with parameters for each element: one thread per element.
//
// Defines: VALUE_T and PARAMETER_T (storage types), RANK (of x), BINS, CONVENTION, INVERSE,
// and LAYOUT, which says how the parameters lie in memory.
#include "elementwise.cuh"
#include "spline.cuh"
#include "view.cuh"

enum Layout {
  PACKED,    // Each element's widths, heights and derivatives in a row, row after row.
  SEPARATE,  // Three contiguous arrays.
  STRIDED,   // Anything else, broadcasts included.
};

using ck::i64;
using Real = ck::Compute<VALUE_T>;
using Map = ck::Spline<Real, BINS, ck::CONVENTION, INVERSE>;
using Tile = ck::ParameterTile<Real, Map::PARAMETERS>;
using Values = ck::View<const VALUE_T, RANK>;
using Strided = ck::View<const PARAMETER_T, RANK + 1>;

// A group of parameters. Where a pointer says enough, the host is spared the shape and strides.
// Packed parameters come as `widths`, and the other two groups are null.
template <Layout> struct Argument { using type = const PARAMETER_T*; };
template <> struct Argument<STRIDED> { using type = Strided; };
using Group = Argument<LAYOUT>::type;

template <int N>
__device__ __forceinline__ void load_group(Tile& tile, int column, const PARAMETER_T* group,
                                           const ck::WarpElements& elements) {
  tile.load_dense<N>(column, group + elements.first * N, elements.count);
}

template <int N>
__device__ __forceinline__ void load_group(Tile& tile, int column, const Strided& group,
                                           const ck::WarpElements& elements) {
  if (!elements.active) return;
  tile.load_strided<N>(column, &group[elements.mine * group.shape[RANK]], group.stride[RANK]);
}

// Strided parameters that are all in one array come as each of the three groups.
__device__ __forceinline__ bool holds_all(const Strided& all) { return all.shape[RANK] != BINS; }
__device__ __forceinline__ bool holds_all(const PARAMETER_T*) { return LAYOUT == PACKED; }

__device__ __forceinline__ void load_parameters(Tile& tile, const Group& widths,
                                                const Group& heights, const Group& derivatives,
                                                const ck::WarpElements& elements) {
  if (holds_all(widths)) {
    load_group<Map::PARAMETERS>(tile, 0, widths, elements);
  } else {
    load_group<BINS>(tile, 0, widths, elements);
    load_group<BINS>(tile, BINS, heights, elements);
    load_group<BINS - 1>(tile, 2 * BINS, derivatives, elements);
  }
  __syncwarp();
}

// y has the shape of x; log_det has one number for each of `rows`.
template <int THREADS>
__global__ void __launch_bounds__(THREADS)
    spline_forward(Values x, Group widths, Group heights, Group derivatives,
                   VALUE_T* __restrict__ y, VALUE_T* __restrict__ log_det,
                   Real* __restrict__ partials, ck::Rows rows, Map::Settings settings) {
  __shared__ Tile tiles[THREADS / ck::WARP];
  __shared__ Real scratch[THREADS];
  Tile& tile = tiles[threadIdx.x / ck::WARP];

  i64 begin, end;
  rows.span_of_block(begin, end);
  Real sum = 0;
  for (; begin < end; begin += THREADS) {
    const ck::WarpElements elements(begin, end);
    const Real input = elements.active ? Real(x[elements.mine]) : Real(0);
    load_parameters(tile, widths, heights, derivatives, elements);
    if (elements.active) {
      const ck::Mapped<Real> mapped = Map::forward(input, tile.row(), settings);
      y[elements.mine] = VALUE_T(mapped.value);
      sum += mapped.log_det;
    }
    __syncwarp();
  }
  rows.write_sums<THREADS, Real, VALUE_T>(sum, scratch, nullptr, log_det, partials);
}

// Gradients are contiguous, and null where they are not wanted. grad_packed takes those of all
// 3 BINS - 1 parameters in a row.
template <int THREADS>
__global__ void __launch_bounds__(THREADS)
    spline_backward(Values x, Group widths, Group heights, Group derivatives,
                    Values grad_y, ck::View<const VALUE_T, 1> grad_log_det,
                    VALUE_T* __restrict__ grad_x, PARAMETER_T* __restrict__ grad_widths,
                    PARAMETER_T* __restrict__ grad_heights,
                    PARAMETER_T* __restrict__ grad_derivatives,
                    PARAMETER_T* __restrict__ grad_packed, ck::Rows rows, Map::Settings settings) {
  __shared__ Tile tiles[THREADS / ck::WARP];
  Tile& tile = tiles[threadIdx.x / ck::WARP];

  const ck::WarpElements elements(i64(blockIdx.x) * THREADS, rows.count * rows.length);
  Real input = 0;
  ck::Mapped<Real> grad = {0, 0};
  if (elements.active) {
    input = Real(x[elements.mine]);
    grad = {Real(grad_y[elements.mine]), Real(grad_log_det[elements.mine / rows.length])};
  }
  load_parameters(tile, widths, heights, derivatives, elements);
  if (elements.active) {
    const Real grad_input = Map::backward(input, tile.row(), grad, settings);
    if (grad_x) grad_x[elements.mine] = VALUE_T(grad_input);
  }
  __syncwarp();

  const i64 first = elements.first;
  const int count = elements.count;
  if (grad_packed) {
    tile.store_dense<Map::PARAMETERS>(0, grad_packed + first * Map::PARAMETERS, count);
  }
  if (grad_widths) tile.store_dense<BINS>(0, grad_widths + first * BINS, count);
  if (grad_heights) tile.store_dense<BINS>(BINS, grad_heights + first * BINS, count);
  if (grad_derivatives) {
    tile.store_dense<BINS - 1>(2 * BINS, grad_derivatives + first * (BINS - 1), count);
  }
}
