// Puts the NaNs of a posed conv's weight gradient where torch has them.
#include "pose.cuh"
#include "warp.cuh"

// One element of a plain conv's weight gradient, which the whole block sums the slow way.
template <class T>
__device__ float correlate(const Image<const T>& x, const Image<const T>& grad, const Pose& pose,
                           int out, int in, const int* taps) {
  const i64 positions = grad.shape[2] * grad.shape[3] * grad.shape[4];
  float sum = 0;
  for (i64 sample = 0; sample < grad.shape[0] && !__syncthreads_or(isnan(sum)); ++sample) {
    float of_sample = 0;
    for (i64 position = threadIdx.x; position < positions; position += BLOCK) {
      i64 rest = position;
      int at[3], pixels[3];
      bool is_pixel = true;
#pragma unroll
      for (int axis = 2; axis >= 0; --axis) {
        const Dim& d = pose.dim[axis];
        at[axis] = split(rest, grad.shape[axis + 2]);
        const int along = at[axis] * d.stride + taps[axis] * d.dilation - d.padding;
        pixels[axis] = along / d.repeat;
        is_pixel &= along >= 0 && pixels[axis] < x.shape[axis + 2];
      }
      const float value = is_pixel ? float(x(sample, in, pixels[0], pixels[1], pixels[2])) : 0.0f;
      of_sample += value * float(grad(sample, out, at[0], at[1], at[2]));
    }
    sum += of_sample;
  }
  return ck::block_sum(sum);
}

// For a pose that pads either operand in another way than torch does, and so multiplies other zeros.
// If a tap between two channels is not finite, all of theirs are computed again. A block takes
// `pairs` of channels, and x and grad are those of the plain conv that has this weight, though x
// is not repeated yet. `given` is dense in channels_last.
template <class T>
__global__ void __launch_bounds__(BLOCK)
mend_weight_gradient(Image<const T> x, Image<const T> grad, Image<T> given, Pose pose, int pairs) {
  __shared__ bool spoiled[BLOCK];
  const int inputs = int(given.shape[1]), count = pose.tap_count();
  const int first = blockIdx.x * pairs, own = first + threadIdx.x;
  bool is_spoiled = false;
  if (threadIdx.x < pairs && own < given.shape[0] * inputs) {
    const T* column = &given(own / inputs, own % inputs, 0, 0, 0);
    for (int number = 0; number < count; ++number) is_spoiled |= !isfinite(float(column[number * inputs]));
  }
  spoiled[threadIdx.x] = is_spoiled;
  if (!__syncthreads_or(is_spoiled)) return;
  for (int pair = 0; pair < pairs; ++pair) {
    const int out = (first + pair) / inputs, in = (first + pair) % inputs;
    for (int number = 0; number < count && spoiled[pair]; ++number) {
      int rest = number, taps[3];
#pragma unroll
      for (int axis = 2; axis >= 0; --axis) taps[axis] = split(rest, pose.dim[axis].kernel);
      const float sum = correlate(x, grad, pose, out, in, taps);
      if (threadIdx.x == 0) given(out, in, taps[0], taps[1], taps[2]) = T(sum);
    }
  }
}
