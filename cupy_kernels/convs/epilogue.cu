// What surrounds a conv that adds a bias and a residual, and applies ReLU, by itself: batch norm is
// folded into its weight before it, and the NaNs that its ReLU may have dropped are put back after it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "pack.cuh"
#include "pose.cuh"

constexpr int WARP = 32, MOST_JOBS = 32;

// The conv's output becomes (output + BIAS - MEAN) / sqrt(VARIANCE + eps) * GAMMA + BETA.
enum Vector { BIAS, MEAN, VARIANCE, GAMMA, BETA, VECTORS };
enum Dtype { FLOAT32, FLOAT16, BFLOAT16 };

// A conv's notes are three vectors, so that this is (output + OFFSET) * SCALE + SHIFT, one that is
// not zero where folding made a zero of a tap, and one number, not zero if its result may hold a NaN.
enum Note { OFFSET, SCALE, SHIFT, LOST_A_TAP, MAY_HOLD_NAN };

// One conv's weight. epilogue.py has the same fields.
struct Job {
  const void* weight;
  const void* vectors[VECTORS];  // Null where there is none.
  i64 weight_at, bias_at;        // In `folded`.
  int notes_at, first_block;
  int outputs, inputs, taps;  // The weight's shape, and then its strides.
  int output_stride, input_stride, tap_stride;
  int groups, merge;
  int dtypes;  // Two bits for each vector.
  int packed;  // Whether rows lie as the folded ones do, in aligned packs.
  float eps;
};

struct Jobs {
  Job job[MOST_JOBS];
};

__device__ __forceinline__ float entry(const Job& job, Vector vector, int index, float otherwise) {
  const void* data = job.vectors[vector];
  if (!data) return otherwise;
  const int dtype = job.dtypes >> 2 * vector & 3;
  if (dtype == FLOAT16) return float(static_cast<const __half*>(data)[index]);
  if (dtype == BFLOAT16) return float(static_cast<const __nv_bfloat16*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

// Folds the weights of `count` convs, and merges their groups. A warp takes an output channel. If
// anything that it folds is not finite, its bias becomes NaN, which tells epilogue_mend.
template <class W, class T>
__global__ void __launch_bounds__(BLOCK) fold_weights(Jobs jobs, int count, T* folded, float* notes) {
  int index = 0;
  while (index + 1 < count && jobs.job[index + 1].first_block <= int(blockIdx.x)) ++index;
  const Job& job = jobs.job[index];
  const int lane = threadIdx.x % WARP;
  const int out = (blockIdx.x - job.first_block) * (BLOCK / WARP) + threadIdx.x / WARP;
  if (out >= job.outputs) return;

  const float offset = entry(job, BIAS, out, 0) - entry(job, MEAN, out, 0);
  const float scale = entry(job, GAMMA, out, 1) / sqrtf(entry(job, VARIANCE, out, 1) + job.eps);
  const float shift = entry(job, BETA, out, 0), bias = offset * scale + shift;

  constexpr int PACK = ck::FULL_PACK<T>;
  const int length = job.taps * job.merge * job.inputs;
  const W* from = static_cast<const W*>(job.weight) + i64(out) * job.output_stride;
  T* to = folded + job.weight_at + i64(out) * length;
  bool is_finite = isfinite(float(T(bias))), lost_a_tap = false;
  const auto fold = [&](float tap) {
    const float value = float(T(tap * scale));
    is_finite &= isfinite(value);
    lost_a_tap |= value == 0 && tap != 0 && scale != 0;
    return value;
  };
  if (job.packed) {
#pragma unroll 2
    for (int at = lane * PACK; at < length; at += WARP * PACK) {
      float values[PACK];
      ck::load<PACK>(from + at, values);
#pragma unroll
      for (int i = 0; i < PACK; ++i) values[i] = fold(values[i]);
      ck::store<PACK>(to + at, values);
    }
  } else {
    const int diagonal = out / (job.outputs / job.groups) % job.merge;
    for (int at = lane; at < length; at += WARP) {
      unsigned tap = at;
      const int in = split(tap, job.inputs), block = split(tap, job.merge);
      const W* given = from + in * job.input_stride + tap * job.tap_stride;
      to[at] = T(block == diagonal ? fold(float(*given)) : 0.0f);
    }
  }
  is_finite = __all_sync(0xffffffff, is_finite);
  lost_a_tap = __any_sync(0xffffffff, lost_a_tap);
  if (lane != 0) return;
  folded[job.bias_at + out] = T(is_finite ? bias : ck::quiet_nan<float>());
  notes += job.notes_at;
  notes[OFFSET * job.outputs + out] = offset;
  notes[SCALE * job.outputs + out] = scale;
  notes[SHIFT * job.outputs + out] = shift;
  notes[LOST_A_TAP * job.outputs + out] = lost_a_tap;
  if (out == 0) notes[MAY_HOLD_NAN * job.outputs] = 0;
}

// The channels of one posed group at one position of the result.
struct Run {
  unsigned sample;
  int group, at[3];

  __device__ __forceinline__ unsigned start(const Pose& pose) const {
    unsigned position = sample;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) position = position * pose.dim[axis].output + at[axis];
    return position * pose.outputs + group * (pose.outputs / pose.posed_groups);
  }
};

// A pixel that is not finite leaves no output that reads it finite, and so after ReLU none that is
// finite and not zero. One such channel clears a run, and its first pack nearly always holds one.
template <bool RELU, int PACK, class T> __device__ __forceinline__ bool is_clear(const T* run, int width) {
  bool found = false;
#pragma unroll 1
  for (int at = 0; at < width && !found; at += PACK) {
    float values[PACK];
    ck::load<PACK>(run + at, values);
#pragma unroll
    for (int i = 0; i < PACK; ++i) found |= isfinite(values[i]) && !(RELU && values[i] == 0);
  }
  return found;
}

template <class T> __device__ bool reads_non_finite(const Image<const T>& x, const Pose& pose, const Run& run) {
  const int width = pose.inputs / pose.posed_groups;
  bool found = false;
  for (int number = 0; number < pose.tap_count() && !found; ++number) {
    int taps[3], pixels[3];
    if (!pose.reads(run.at, number, taps, pixels)) continue;
    const T* channels = &x(run.sample, run.group * width, pixels[0], pixels[1], pixels[2]);
#pragma unroll 8
    for (int in = 0; in < width; ++in) found |= !isfinite(float(channels[in * x.stride[1]]));
  }
  return found;
}

// A pixel spoils a whole box of neighbouring positions. So it is enough to probe one position in each
// box, and the last, where a box may be cut short.
struct Probes {
  int box[3], last[3];

  __device__ __forceinline__ Probes(const Pose& pose, bool everywhere) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      box[axis] = everywhere ? 1 : max(pose.dim[axis].taps, 1);
      last[axis] = pose.dim[axis].output - 1;
    }
  }

  __device__ __forceinline__ int along(int axis) const { return ck::ceil_div(last[axis], box[axis]) + 1; }

  __device__ __forceinline__ Run run(unsigned number, int groups) const {
    Run found;
    found.group = split(number, groups);
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) found.at[axis] = min(split(number, along(axis)) * box[axis], last[axis]);
    found.sample = number;
    return found;
  }

  __device__ __forceinline__ int neighbours() const { return (2 * box[0] - 1) * (2 * box[1] - 1) * (2 * box[2] - 1); }

  // Moves a probe to a neighbour, and says whether it may mend that. It must leave every other
  // probe as it is, since that one's thread may not have looked at it yet.
  __device__ __forceinline__ bool move(Run& run, int neighbour) const {
    bool is_inside = true, is_probe = true, stays = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int step = split(neighbour, 2 * box[axis] - 1) - (box[axis] - 1);
      run.at[axis] += step;
      const int at = run.at[axis];
      is_inside &= at >= 0 && at <= last[axis];
      is_probe &= at % box[axis] == 0 || at == last[axis];
      stays &= step == 0;
    }
    return is_inside && (stays || !is_probe);
  }
};

// Computes again, from the given weight, the outputs that read a pixel that is not finite, and the
// channels whose bias is NaN. With no ReLU, only a lost tap can have made another thing of that pixel.
//
// A NaN of the residual leaves no mark, so the residual is read unless it comes with the notes of the
// conv that made it, and these rule a NaN out. It lies as `result` does, in aligned packs. If `result`
// `is_a_residual` of that kind itself, the notes must tell of its NaNs even where none was dropped.
template <class W, class T, bool RELU>
__global__ void __launch_bounds__(BLOCK, 4)
epilogue_mend(Image<const T> x, Image<const W> given, const T* bias, float* notes, Image<T> result,
              const T* residual, const float* residual_notes, Pose pose, int is_a_residual) {
  bool is_spoiled = false, lost_a_tap = false;
#pragma unroll 4
  for (int out = threadIdx.x; out < pose.outputs; out += BLOCK) {
    is_spoiled |= isnan(float(bias[out]));
    if (!RELU) lost_a_tap |= notes[LOST_A_TAP * pose.outputs + out] != 0;
  }
  const bool any_is_spoiled = __syncthreads_or(is_spoiled);
  const bool must_look = RELU || __syncthreads_or(lost_a_tap) || any_is_spoiled || is_a_residual;

  constexpr int PACK = ck::FULL_PACK<T>;
  const int width = pose.outputs / pose.posed_groups, flag = MAY_HOLD_NAN * pose.outputs;
  const unsigned thread = blockIdx.x * BLOCK + threadIdx.x, threads = gridDim.x * BLOCK;
  const Probes probes(pose, any_is_spoiled);
  const unsigned count =
      unsigned(result.shape[0]) * probes.along(0) * probes.along(1) * probes.along(2) * pose.posed_groups;
  for (unsigned number = thread; number < count && must_look; number += threads) {
    // From the end, which the conv has left in the L2 cache.
    const Run probe = probes.run(count - 1 - number, pose.posed_groups);
    const T* values = result.data + probe.start(pose);
    const bool is_marked = width % PACK ? !is_clear<RELU, 1>(values, width) : !is_clear<RELU, PACK>(values, width);
    if (!any_is_spoiled && !(is_marked && reads_non_finite(x, pose, probe))) continue;

    for (int neighbour = 0; neighbour < probes.neighbours(); ++neighbour) {
      Run run = probe;
      if (!probes.move(run, neighbour)) continue;
      const bool is_hit = is_marked && reads_non_finite(x, pose, run);
      for (int i = 0; i < width && (is_hit || any_is_spoiled); ++i) {
        const int out = run.group * width + i;
        if (!is_hit && !isnan(float(bias[out]))) continue;
        float value = convolve<T>(x, given, pose, run.sample, out, run.at) + notes[OFFSET * pose.outputs + out];
        value = value * notes[SCALE * pose.outputs + out] + notes[SHIFT * pose.outputs + out];
        if (residual) value += float(residual[run.start(pose) + i]);
        result.data[run.start(pose) + i] = T(RELU && value < 0 ? 0.0f : value);
        notes[flag] = 1;
      }
    }
  }

  if (!residual || (residual_notes && residual_notes[flag] == 0)) return;
  const i64 size = result.size(), first = i64(thread) * PACK, step = i64(threads) * PACK;
  bool has_nan = false;
#pragma unroll 4
  for (i64 at = first; at < size; at += step) {  // With no store in it, its loads overlap.
    float values[PACK];
    ck::load<PACK>(residual + at, values);
#pragma unroll
    for (int i = 0; i < PACK; ++i) has_nan |= isnan(values[i]);
  }
  if (!has_nan) return;
  notes[flag] = 1;
  for (i64 at = first; at < size; at += step) {
    for (int i = 0; i < PACK; ++i) {
      if (isnan(float(residual[at + i]))) result.data[at + i] = residual[at + i];
    }
  }
}
