// A conv as it was given and as it is posed, and one of its outputs computed the slow way.
// Every tensor has five dims, (N, C, D, H, W), of which lower ranks leave some at 1.
#pragma once
#include "numbers.cuh"
#include "view.cuh"

using ck::i64;
template <class T> using Image = ck::View<T, 5>;

constexpr int BLOCK = 256;

// Returns number % size, and leaves number / size.
template <class Index> __device__ __forceinline__ int split(Index& number, i64 size) {
  const Index quotient = number / Index(size);
  const int remainder = int(number - quotient * Index(size));
  number = quotient;
  return remainder;
}

// Sets this block's flag for pose_mend, if there are flags. All threads call it. With one flag for
// each block, no earlier launch has to clear them.
__device__ __forceinline__ void set_flag(int* flags, bool is_spoiled) {
  if (!flags) return;
  is_spoiled = __syncthreads_or(is_spoiled);
  if (threadIdx.x == 0) flags[blockIdx.x] = is_spoiled;
}

// The fields of dims.py's Dim, then those of its PosedDim.
struct Dim {
  int input, output, kernel, stride, padding, dilation, repeat;
  int period, shift, step, reach, taps, cells, cell, advance, lead, gap;
};

struct Pose {
  Dim dim[3];
  int transposed, inputs, outputs, groups;  // Of the given conv.
  int posed_groups;

  // The first and the last tap of the given weight that join an output to a pixel. There are
  // several only if pixels repeat, and none if the first comes after the last.
  __device__ __forceinline__ void taps(int axis, int output, int pixel, int& first, int& last) const {
    const Dim& d = dim[axis];
    const int near = d.padding + (transposed ? output - pixel * d.stride : pixel * d.repeat - output * d.stride);
    const int far = near + d.repeat - 1;
    first = ck::ceil_div(max(near, 0), d.dilation);
    last = far < 0 ? -1 : min(far / d.dilation, d.kernel - 1);
  }

  // The pixel that an output reads at a tap of the given weight, or -1.
  __device__ __forceinline__ int pixel(int axis, int output, int tap) const {
    const Dim& d = dim[axis];
    const int along = tap * d.dilation - d.padding;
    if (transposed && (output < along || (output - along) % d.stride != 0)) return -1;
    const int found = transposed ? (output - along) / d.stride : output * d.stride + along;
    const int repeat = transposed ? 1 : d.repeat;
    return found >= 0 && found < d.input * repeat ? found / repeat : -1;
  }

  __device__ __forceinline__ int tap_count() const { return dim[0].kernel * dim[1].kernel * dim[2].kernel; }

  // Finds the taps with this row-major number, and says whether the outputs read a pixel there.
  __device__ __forceinline__ bool reads(const int* outputs, int number, int* taps, int* pixels) const {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      taps[axis] = split(number, dim[axis].kernel);
      pixels[axis] = pixel(axis, outputs[axis], taps[axis]);
    }
    return pixels[0] >= 0 && pixels[1] >= 0 && pixels[2] >= 0;
  }

  // The given weight between two channels of one group.
  template <class W>
  __device__ __forceinline__ float weight(const Image<const W>& given, int out, int in,
                                          const int* taps) const {
    const int row = transposed ? in : out;
    const int column = transposed ? out % int(given.shape[1]) : in % int(given.shape[1]);
    return float(given(row, column, taps[0], taps[1], taps[2]));
  }
};

// One output of the given conv, from its operands rounded as cuDNN would get them.
template <class T, class X, class W>
__device__ float convolve(const Image<const X>& x, const Image<const W>& given, const Pose& pose,
                          i64 sample, int out, const int* outputs) {
  const int width = pose.inputs / pose.groups, first = out / (pose.outputs / pose.groups) * width;
  float sum = 0;
  for (int number = 0; number < pose.tap_count() && !isnan(sum); ++number) {
    int taps[3], pixels[3];
    const bool is_pixel = pose.reads(outputs, number, taps, pixels);
    if (!is_pixel && pose.transposed) continue;  // torch multiplies a plain conv's padding too.
    float of_tap = 0;
#pragma unroll 1
    for (int in = first; in < first + width && !isnan(of_tap); ++in) {
      const float value = is_pixel ? float(x(sample, in, pixels[0], pixels[1], pixels[2])) : 0.0f;
      of_tap += float(T(value)) * float(T(pose.weight(given, out, in, taps)));
    }
    sum += of_tap;
  }
  return sum;
}
