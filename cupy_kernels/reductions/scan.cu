// cumsum, cumprod and their gradients, along the middle axis of an (outer, length, inner) tensor.
//
// A team walks a line: LANES lanes of one warp, or for a long line, all WARPS warps of a block. The
// order of the operations is fixed. If lines are too few to fill the card, they are cut into segments: a
// first launch leaves each segment's total, `scan_totals` scans those, and the last launch starts from them.
//
// With SHIFTED, lines may start anywhere, and `lead` zeros come before the input's elements. Packs
// then follow the result's alignment, and are read element by element.
//
// Defines: In and Out; JOB; REVERSE; MASK; WARPS, LANES, PACK and ITEMS; SHIFTED; TOTALS_ONLY.
#include "pack.cuh"
#include "warp.cuh"

using ck::i64;
using Real = decltype(ck::Compute<In>() + ck::Compute<Out>());

enum Job { SUM, PRODUCT, PRODUCT_GRADIENT };
enum Mask { NO_MASK, MASK_INPUT, MASK_RESULT };

constexpr int TEAM = WARPS * LANES;
constexpr int SHARE = ITEMS * LANES * PACK;  // Of one warp in one step: so many neighbours.
constexpr i64 FAR = 1 << 20;  // Past all that a team holds in one step.

// What a run of elements does to the value before it: scale * value + shift. A sum has no use for
// the scale, nor a product for the shift, and the compiler drops them.
struct Run {
  Real scale = 1, shift = 0;

  __device__ __forceinline__ Run then(Run next) const {
    if constexpr (JOB == SUM) return {1, shift + next.shift};
    if constexpr (JOB == PRODUCT) return {scale * next.scale, 0};
    return {scale * next.scale, shift == 0 ? next.shift : fma(next.scale, shift, next.shift)};
  }

  template <class Shuffle> __device__ __forceinline__ Run from(Shuffle shuffle) const {
    return {JOB == SUM ? Real(1) : shuffle(scale), JOB == PRODUCT ? Real(0) : shuffle(shift)};
  }
};

// Returns the run of the lanes before this one, and turns `run` into that of all WIDTH lanes.
template <int WIDTH> __device__ __forceinline__ Run scan_lanes(Run& run) {
  if constexpr (WIDTH == 1) return Run();
  const int lane = threadIdx.x % WIDTH;
#pragma unroll
  for (int distance = 1; distance < WIDTH; distance *= 2) {
    const Run earlier =
        run.from([=](Real x) { return __shfl_up_sync(ck::ALL_LANES, x, distance, WIDTH); });
    if (lane >= distance) run = earlier.then(run);
  }
  const Run before = run.from([](Real x) { return __shfl_up_sync(ck::ALL_LANES, x, 1, WIDTH); });
  run = run.from([](Real x) { return __shfl_sync(ck::ALL_LANES, x, WIDTH - 1, WIDTH); });
  return lane == 0 ? Run() : before;
}

// The same for the team's warps. Steps take turns at two buffers, so one barrier each is enough.
__device__ __forceinline__ Run scan_warps(Run& run, int turn) {
  if constexpr (WARPS == 1) return Run();
  __shared__ Real words[2][WARPS][2];
  const int warp = threadIdx.x / ck::WARP;
  Run* of_warp = reinterpret_cast<Run*>(words[turn]);
  if (threadIdx.x % ck::WARP == 0) of_warp[warp] = run;
  __syncthreads();
  run = of_warp[threadIdx.x % WARPS];
  return scan_lanes<WARPS>(run).from([=](Real x) { return __shfl_sync(ck::ALL_LANES, x, warp); });
}

// Writes the elements of a pack from `first` up to `past`.
__device__ __forceinline__ void store_within(Out* to, const Real* y, int first, int past) {
  if (first <= 0 && past >= PACK) return ck::store<PACK>(to, y);
#pragma unroll
  for (int k = 0; k < PACK; ++k) {
    if (first <= k && k < past) ck::store<1>(to + k, y + k);
  }
}

// The gradient of y = cumprod(x) at i is y[i - 1] s[i], where s[i] = g[i] + x[i + 1] s[i + 1].
// It never divides, so zeros need no care. There `input` is g, and `factors` and `products` are
// x and y.
__global__ void __launch_bounds__(256) scan(
    const In* __restrict__ input, const bool* __restrict__ mask, const Out* __restrict__ factors,
    const In* __restrict__ products, Real* __restrict__ totals, Out* __restrict__ result, i64 outer,
    i64 length, i64 inner, i64 input_stride, i64 lead, i64 segments, i64 span) {
  static_assert(JOB != PRODUCT_GRADIENT || (PACK == 1 && REVERSE && !SHIFTED));
  static_assert(!SHIFTED || PACK > 1 || MASK == NO_MASK, "a shifted mask is read with no gaps");
  const i64 team = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / TEAM;
  const i64 column = team % inner, segment = team / inner % segments, row = team / inner / segments;
  const i64 start = row * length * inner + column, begin = segment * span;
  // How much of the first pack lies outside the line.
  const int skipped = SHIFTED ? (REVERSE ? -(start + length) : start) & (PACK - 1) : 0;
  // A team past the end has no elements, but takes part in its warp's shuffles.
  const i64 end = row < outer ? min(begin + span, length + skipped) : 0;
  const i64 gap = PACK == 1 ? inner : 1;
  const In* line = input + row * input_stride + column;
  Run* total = reinterpret_cast<Run*>(totals) + (row * inner + column) * segments + segment;
  Run carry = !TOTALS_ONLY && segment > 0 && row < outer ? total[-1] : Run();

  for (i64 done = 0; done < span; done += WARPS * SHARE) {
    const i64 first = begin + done + threadIdx.x % TEAM / LANES * SHARE + threadIdx.x % LANES * PACK;
    const auto is_inside = [=](int item) { return first + item * LANES * PACK < end; };
    const auto index = [=](int item) {
      const i64 walked = first + item * LANES * PACK - skipped;
      return REVERSE ? length - PACK - walked : walked;
    };
    // A shifted line's bounds are taken relative to the first pack, so that each test has 32 bits.
    const auto relative = [=](i64 i) { return int(max(-FAR, min(i - index(0), i64(FAR)))); };
    const int first_read = relative(lead), first_written = relative(0);
    const int past = row < outer ? relative(length) : int(-FAR);
    const auto place_of = [](int item, int k) {
      return (REVERSE ? -item : item) * LANES * PACK + k;
    };
    const auto is_read = [=](int item, int k) {
      return SHIFTED ? (first_read <= place_of(item, k)) & (place_of(item, k) < past)
                     : is_inside(item);
    };

    // All loads come first, so that they are in flight together.
    ck::Pack<In, PACK> values[ITEMS] = {};
    ck::Pack<bool, PACK> kept[ITEMS] = {};
    Real next_factor[ITEMS] = {}, last_product[ITEMS] = {};
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const i64 i = index(item), at = start + i * inner;
#pragma unroll
      for (int k = 0; k < PACK; ++k) {
        if (!SHIFTED || !is_read(item, k)) continue;
        values[item].item[k] = (line + (index(0) - lead) * gap)[place_of(item, k) * gap];
        if (MASK != NO_MASK) kept[item].item[k] = (mask + start + index(0))[place_of(item, k)];
      }
      if (SHIFTED || !is_inside(item)) continue;
      values[item] = *reinterpret_cast<const ck::Pack<In, PACK>*>(line + i * inner);
      if (MASK != NO_MASK) kept[item] = *reinterpret_cast<const ck::Pack<bool, PACK>*>(mask + at);
      if (JOB == PRODUCT_GRADIENT && i + 1 < length) next_factor[item] = Real(factors[at + inner]);
      if (JOB == PRODUCT_GRADIENT) last_product[item] = i > 0 ? Real(products[at - inner]) : Real(1);
    }

    // A step's runs are joined before they meet the carry, which so rounds once for each step.
    Run step, before_pack[ITEMS], own[ITEMS][PACK];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      Run run;
#pragma unroll
      for (int k = 0; k < PACK; ++k) {
        const int place = REVERSE ? PACK - 1 - k : k;
        Real x = Real(values[item].item[place]);
        if (MASK == MASK_INPUT) x *= Real(kept[item].item[place]);
        const Run element = {JOB == PRODUCT ? x : next_factor[item], x};
        own[item][place] = run = is_read(item, place) ? run.then(element) : run;
      }
      before_pack[item] = step.then(scan_lanes<LANES>(run));
      step = step.then(run);
    }
    const Run before_warp = scan_warps(step, done / (WARPS * SHARE) % 2);

#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const Run before = carry.then(WARPS > 1 ? before_warp.then(before_pack[item]) : before_pack[item]);
      Real y[PACK];
#pragma unroll
      for (int k = 0; k < PACK; ++k) {
        const Run upto = before.then(own[item][k]);
        y[k] = JOB == PRODUCT ? upto.scale : upto.shift;
        if (JOB == PRODUCT_GRADIENT) y[k] *= last_product[item];
        if (MASK == MASK_RESULT) y[k] *= Real(kept[item].item[k]);
      }
      if constexpr (SHIFTED && !TOTALS_ONLY) {
        const int place = place_of(item, 0);
        Out* const to = result + start + index(0) * gap + place * gap;
        store_within(to, y, first_written - place, past - place);
      } else if (!TOTALS_ONLY && is_inside(item)) {
        ck::store<PACK>(result + start + index(item) * inner, y);
      }
    }
    carry = carry.then(step);
  }
  if (TOTALS_ONLY && row < outer && threadIdx.x % TEAM == 0) *total = carry;
}

// One warp for each line, and a share of its segments for each lane.
__global__ void scan_totals(Real* __restrict__ totals, i64 segments) {
  Run* total = reinterpret_cast<Run*>(totals) + blockIdx.x * segments;
  const i64 share = ck::ceil_div(segments, ck::WARP), begin = threadIdx.x * share;
  const i64 end = min(begin + share, segments);
  Run run;
#pragma unroll 8
  for (i64 i = begin; i < end; ++i) run = run.then(total[i]);
  run = scan_lanes<ck::WARP>(run);
#pragma unroll 8
  for (i64 i = begin; i < end; ++i) total[i] = run = run.then(total[i]);
}
