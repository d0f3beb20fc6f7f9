// What surrounds a conv whose taps have moved into its output channels. torch multiplies every pixel
// by each tap, and an output is the sum of these parts, each from the pixel that its tap reads.
//
// The taps along the width always move. With `by_rows`, which is for 2-d convs, those along the
// height do too: each row of taps then has parts of its own, one batch after another.
#include "pack.cuh"
#include "pose.cuh"

// A block for each output channel of `posed`, which is dense in channels_last. Also gives that
// channel's part at a pixel of the padding: zero, or NaN if a tap is not finite.
template <class W, class T>
__global__ void __launch_bounds__(BLOCK)
move_taps(Image<const W> given, Image<T> posed, T* of_padding, Pose pose) {
  unsigned row = blockIdx.x;
  const int out = split(row, pose.outputs), column = split(row, pose.dim[2].kernel);
  const int length = int(posed.shape[1] * posed.shape[2] * posed.shape[3]);
  bool is_spoiled = false;
#pragma unroll 4
  for (int at = threadIdx.x; at < length; at += BLOCK) {
    unsigned depth = at;
    const int in = split(depth, pose.inputs), line = split(depth, posed.shape[3]);
    const T value = T(float(given(out, in, depth, row + line, column)));
    is_spoiled |= !isfinite(float(value));
    posed.data[i64(blockIdx.x) * length + at] = value;
  }
  is_spoiled = __syncthreads_or(is_spoiled);
  if (threadIdx.x == 0) of_padding[blockIdx.x] = T(is_spoiled ? ck::quiet_nan<float>() : 0.0f);
}

// One thread for each pack of `result`. That and `parts` are dense in channels_last. With
// MAY_OVERFLOW a part can be infinite where the sum is not, so such a sum is computed again.
template <class W, class T, bool MAY_OVERFLOW>
__global__ void __launch_bounds__(BLOCK)
sum_taps(Image<const T> parts, const T* of_padding, Image<const T> x, Image<const W> given,
         Image<T> result, Pose pose, int by_rows) {
  constexpr int PACK = ck::FULL_PACK<T>;
  const unsigned pack = blockIdx.x * BLOCK + threadIdx.x;
  if (pack >= result.size() / PACK) return;
  unsigned sample = pack;
  const int first = split(sample, pose.outputs / PACK) * PACK;
  int outputs[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) outputs[axis] = split(sample, pose.dim[axis].output);

  const Dim &height = pose.dim[1], &width = pose.dim[2];
  float sums[PACK] = {};
  for (int row = 0; row < (by_rows ? height.kernel : 1); ++row) {
    const int line = outputs[1] + (by_rows ? row * height.dilation - height.padding : 0);
    const T* pixels = &parts(row * result.shape[0] + sample, first, outputs[0], line, 0);
    const unsigned row_width = line >= 0 && line < parts.shape[3] ? width.input : 0;
    const T* padding = of_padding + row * width.kernel * pose.outputs + first;
#pragma unroll 3
    for (int column = 0; column < width.kernel; ++column) {
      const int pixel = outputs[2] + column * width.dilation - width.padding;
      const T* part = pixels + pixel * parts.stride[4];
      float values[PACK];
      ck::load<PACK>((unsigned(pixel) < row_width ? part : padding) + column * pose.outputs, values);
#pragma unroll
      for (int i = 0; i < PACK; ++i) sums[i] += values[i];
    }
  }
  T* to = result.data + i64(pack) * PACK;
  ck::store<PACK>(to, sums);

  if constexpr (MAY_OVERFLOW) {
    bool is_finite = true;
#pragma unroll
    for (int i = 0; i < PACK; ++i) is_finite &= isfinite(sums[i]);
    if (is_finite) return;
#pragma unroll 1
    for (int i = 0; i < PACK; ++i) to[i] = T(convolve<T>(x, given, pose, sample, first + i, outputs));
  }
}
