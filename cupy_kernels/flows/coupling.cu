// A coupling layer, after its conditioner: map some features, and pass on the rest.
//
// The kernels read x and write y where they lie, so nothing is split or merged. In the same pass
// they apply the permutation that follows, add the log-det to that of the earlier layers, and
// write the features that the next layer keeps to `feed`, which its conditioner reads.
//
// Defines: VALUE_T and PARAMETER_T (storage types), RANK (of x), EVENT_RANK (its trailing axes:
// the features, then any pixel axes), BINS (0 for the affine map), CONVENTION, INVERSE.
#include "affine.cuh"
#include "elementwise.cuh"
#include "spline.cuh"
#include "view.cuh"

using ck::i64;
using Real = ck::Compute<VALUE_T>;
#if BINS == 0
using Map = ck::Affine<Real, INVERSE>;
#else
using Map = ck::Spline<Real, BINS, ck::CONVENTION, INVERSE>;
#endif
using Tile = ck::ParameterTile<Real, Map::PARAMETERS>;
using Values = ck::View<const VALUE_T, RANK>;
using Parameters = ck::View<const PARAMETER_T, RANK>;  // (..., mapped * PARAMETERS, pixels...)

struct CouplingShape {
  i64 features, mapped, pixels;
  i64 fed;    // The features in a row of feed.
  i64 dense;  // The parameters are contiguous and there is one pixel.
};

// The row-major positions of one element in each array.
struct Place {
  i64 row, input, output, parameters;
  i64 feed;   // Negative if the next layer does not keep the element.
  i64 event;  // Within its row of x.
};

struct Router {
  CouplingShape shape;
  const int* order;        // The mapped features, then the kept ones.
  const int* destination;  // Where each feature goes in y, or null for the same place.
  const int* feed_slot;    // Where each feature of y goes in feed (negative: nowhere), or null.

  // Element `index` of the (rows, count, pixels) elements whose features start at order[first].
  __device__ __forceinline__ Place find(i64 index, i64 first, i64 count) const {
    const i64 pixels = EVENT_RANK == 1 ? 1 : shape.pixels;
    const i64 plane = index / pixels, pixel = index - plane * pixels;
    const i64 row = plane / count;
    const int feature = order[first + plane - row * count];
    const int target = destination ? destination[feature] : feature;
    const int slot = feed_slot ? feed_slot[target] : -1;
    Place place;
    place.row = row;
    place.event = feature * pixels + pixel;
    place.input = row * shape.features * pixels + place.event;
    place.output = (row * shape.features + target) * pixels + pixel;
    place.parameters = plane * Map::PARAMETERS * pixels + pixel;
    place.feed = slot < 0 ? -1 : (row * shape.fed + slot) * pixels + pixel;
    return place;
  }

  // Visit this block's share of the kept elements, which lies in about the rows that it maps.
  template <class Visit> __device__ __forceinline__ void for_kept(i64 rows, Visit visit) const {
    const i64 kept = shape.features - shape.mapped;
    const i64 total = rows * kept * shape.pixels;
    const i64 share = ck::ceil_div(total, i64(gridDim.x));
    const i64 begin = blockIdx.x * share;
    const i64 end = begin + share < total ? begin + share : total;
    for (i64 index = begin + threadIdx.x; index < end; index += blockDim.x) {
      visit(find(index, shape.mapped, kept));
    }
  }
};

__device__ __forceinline__ void load_parameters(Tile& tile, const Parameters& parameters,
                                                bool dense, const ck::WarpElements& elements,
                                                const Place& place) {
  constexpr int N = Map::PARAMETERS;
  if (dense) {
    tile.load_dense<N>(0, parameters.data + elements.first * N, elements.count);
  } else if (elements.active) {
    tile.load_strided<N>(0, &parameters[place.parameters], parameters.stride[RANK - EVENT_RANK]);
  }
  __syncwarp();
}

// `frozen`, if given, marks the elements of a row that stay as they are although their feature is
// mapped: a mask over pixels. `earlier` may be null, or log_det itself.
template <int THREADS>
__global__ void __launch_bounds__(THREADS, 1)
    coupling_forward(Values x, Parameters parameters, const VALUE_T* earlier, const int* order,
                     const bool* frozen, const int* destination, const int* feed_slot,
                     VALUE_T* __restrict__ y, VALUE_T* log_det,
                     VALUE_T* __restrict__ feed, Real* __restrict__ partials, CouplingShape shape,
                     ck::Rows rows, Map::Settings settings) {
  __shared__ Tile tiles[THREADS / ck::WARP];
  __shared__ Real scratch[THREADS];
  Tile& tile = tiles[threadIdx.x / ck::WARP];
  const Router router = {shape, order, destination, feed_slot};
  const auto write = [&](const Place& place, VALUE_T value) {
    y[place.output] = value;
    if (place.feed >= 0) feed[place.feed] = value;
  };

  i64 begin, end;
  rows.span_of_block(begin, end);
  Real sum = 0;
  for (; begin < end; begin += THREADS) {
    const ck::WarpElements elements(begin, end);
    const Place place = router.find(elements.active ? elements.mine : 0, 0, shape.mapped);
    const Real input = Real(x[place.input]);
    load_parameters(tile, parameters, shape.dense, elements, place);
    if (elements.active) {
      ck::Mapped<Real> mapped = {input, 0};
      if (!frozen || !frozen[place.event]) mapped = Map::forward(input, tile.row(), settings);
      write(place, VALUE_T(mapped.value));
      sum += mapped.log_det;
    }
    __syncwarp();
  }
  router.for_kept(rows.count, [&](const Place& place) { write(place, x[place.input]); });
  rows.write_sums<THREADS>(sum, scratch, earlier, log_det, partials);
}

// The three gradients that it writes are contiguous, or null where they are not wanted.
template <int THREADS>
__global__ void __launch_bounds__(THREADS, 1)
    coupling_backward(Values x, Parameters parameters, const int* order, const bool* frozen,
                      const int* destination, const int* feed_slot, Values grad_y,
                      ck::View<const VALUE_T, 1> grad_log_det, Values grad_feed,
                      VALUE_T* __restrict__ grad_x, PARAMETER_T* __restrict__ grad_parameters,
                      VALUE_T* __restrict__ grad_earlier, CouplingShape shape, ck::Rows rows,
                      Map::Settings settings) {
  constexpr int N = Map::PARAMETERS;
  __shared__ Tile tiles[THREADS / ck::WARP];
  Tile& tile = tiles[threadIdx.x / ck::WARP];
  const Router router = {shape, order, destination, feed_slot};
  const auto grad_output = [&](const Place& place) {
    return Real(grad_y[place.output]) + (place.feed < 0 ? Real(0) : Real(grad_feed[place.feed]));
  };

  const ck::WarpElements elements(i64(blockIdx.x) * THREADS, rows.count * rows.length);
  const Place place = router.find(elements.active ? elements.mine : 0, 0, shape.mapped);
  const Real input = Real(x[place.input]);
  const ck::Mapped<Real> grad = {grad_output(place), Real(grad_log_det[place.row])};
  load_parameters(tile, parameters, shape.dense, elements, place);
  if (elements.active) {
    Real grad_input = grad.value;
    if (!frozen || !frozen[place.event]) {
      grad_input = Map::backward(input, tile.row(), grad, settings);
    } else {
      for (int i = 0; i < N; ++i) tile.row()[i] = 0;
    }
    if (grad_x) grad_x[place.input] = VALUE_T(grad_input);
    if (grad_earlier && elements.mine == place.row * rows.length) {
      grad_earlier[place.row] = VALUE_T(grad.log_det);
    }
  }
  __syncwarp();

  if (grad_parameters && EVENT_RANK == 1) {
    tile.store_dense<N>(0, grad_parameters + elements.first * N, elements.count);
  } else if (grad_parameters && elements.active) {
    tile.store_strided(grad_parameters + place.parameters, shape.pixels);
  }
  if (grad_x) {
    router.for_kept(rows.count,
                    [&](const Place& kept) { grad_x[kept.input] = VALUE_T(grad_output(kept)); });
  }
}
