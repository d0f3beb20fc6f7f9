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

// A conv's notes are three vectors, so that this is (output + OFFSET) * SCALE + SHIFT, and then one
// number, which is not zero if its result may hold a NaN.
enum Note { OFFSET, SCALE, SHIFT, MAY_HOLD_NAN };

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
  bool is_finite = isfinite(float(T(bias)));
  if (job.packed) {
#pragma unroll 2
    for (int at = lane * PACK; at < length; at += WARP * PACK) {
      float values[PACK];
      ck::load<PACK>(from + at, values);
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        values[i] *= scale;
        is_finite &= isfinite(float(T(values[i])));
      }
      ck::store<PACK>(to + at, values);
    }
  } else {
    const int diagonal = out / (job.outputs / job.groups) % job.merge;
    for (int at = lane; at < length; at += WARP) {
      unsigned tap = at;
      const int in = split(tap, job.inputs), block = split(tap, job.merge);
      const W* given = from + in * job.input_stride + tap * job.tap_stride;
      const T value = T(block == diagonal ? float(*given) * scale : 0.0f);
      is_finite &= isfinite(float(value));
      to[at] = value;
    }
  }
  is_finite = __all_sync(0xffffffff, is_finite);
  if (lane != 0) return;
  folded[job.bias_at + out] = T(is_finite ? bias : ck::quiet_nan<float>());
  notes += job.notes_at;
  notes[OFFSET * job.outputs + out] = offset;
  notes[SCALE * job.outputs + out] = scale;
  notes[SHIFT * job.outputs + out] = shift;
  if (out == 0) notes[MAY_HOLD_NAN * job.outputs] = 0;
}

// Whether these outputs of a posed group read anything that is not finite.
template <class T>
__device__ bool reads_non_finite(const Image<const T>& x, const Pose& pose, i64 sample, int group,
                                 const int* outputs) {
  const int width = pose.inputs / pose.posed_groups;
  for (int number = 0; number < pose.tap_count(); ++number) {
    int taps[3], pixels[3];
    if (!pose.reads(outputs, number, taps, pixels)) continue;
    for (int in = group * width; in < (group + 1) * width; ++in) {
      if (!isfinite(float(x(sample, in, pixels[0], pixels[1], pixels[2])))) return true;
    }
  }
  return false;
}

// A pixel that is not finite leaves no output that reads it finite, and so after ReLU none that is
// finite and not zero. One such channel clears a position, and the first few nearly always hold one.
// What is not cleared is computed again from the given weight.
//
// A NaN of the residual leaves no such mark, so the residual is read unless it comes with the notes
// of the conv that made it, and these rule a NaN out. It lies as `result` does, in aligned packs.
template <class W, class T, bool RELU>
__global__ void __launch_bounds__(BLOCK)
epilogue_mend(Image<const T> x, Image<const W> given, const T* bias, float* notes, Image<T> result,
              const T* residual, const float* residual_notes, Pose pose) {
  bool is_spoiled = false;
  for (int out = threadIdx.x; out < pose.outputs; out += BLOCK) is_spoiled |= isnan(float(bias[out]));
  const bool any_is_spoiled = __syncthreads_or(is_spoiled);

  const int width = pose.outputs / pose.posed_groups, flag = MAY_HOLD_NAN * pose.outputs;
  const i64 size = result.size(), thread = i64(blockIdx.x) * BLOCK + threadIdx.x;
  const i64 threads = i64(gridDim.x) * BLOCK;
  for (i64 run = thread; run * width < size; run += threads) {
    T* values = result.data + run * width;
    bool is_suspect = true;
    for (int i = 0; i < width && is_suspect; ++i) {
      const float value = float(values[i]);
      is_suspect = !isfinite(value) || (RELU && value == 0);
    }
    if (!is_suspect && !any_is_spoiled) continue;

    i64 sample = run;
    const int group = split(sample, pose.posed_groups);
    int outputs[3];
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) outputs[axis] = split(sample, result.shape[axis + 2]);
    is_suspect = is_suspect && reads_non_finite(x, pose, sample, group, outputs);
    for (int i = 0; i < width && (is_suspect || any_is_spoiled); ++i) {
      const int out = group * width + i;
      if (!is_suspect && !isnan(float(bias[out]))) continue;
      float value = convolve<T>(x, given, pose, sample, out, outputs) + notes[OFFSET * pose.outputs + out];
      value = value * notes[SCALE * pose.outputs + out] + notes[SHIFT * pose.outputs + out];
      if (residual) value += float(residual[run * width + i]);
      values[i] = T(RELU && value < 0 ? 0.0f : value);
      notes[flag] = 1;
    }
  }

  if (!residual || (residual_notes && residual_notes[flag] == 0)) return;
  constexpr int PACK = ck::FULL_PACK<T>;
  for (i64 at = thread * PACK; at < size; at += threads * PACK) {
    float values[PACK];
    ck::load<PACK>(residual + at, values);
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (isnan(values[i])) result.data[at + i] = T(values[i]), notes[flag] = 1;
    }
  }
}
