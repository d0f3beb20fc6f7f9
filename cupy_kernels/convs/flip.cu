// The operands with which a plain conv of stride 1 does a transposed one's work.
#include "pack.cuh"
#include "pose.cuh"

// Puts the pixels of x a stride apart, with zeros between them. Both are dense in channels_last,
// and one thread takes PACK channels of a pixel of x.
template <class T, int PACK>
__global__ void __launch_bounds__(BLOCK) spread_pixels(Image<const T> x, Image<T> spread, Pose pose) {
  const unsigned pack = blockIdx.x * BLOCK + threadIdx.x;
  if (i64(pack) * PACK >= x.size()) return;
  unsigned sample = pack;
  const int channel = split(sample, pose.inputs / PACK) * PACK;
  int first[3], end[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    first[axis] = split(sample, pose.dim[axis].input) * pose.dim[axis].stride;
    end[axis] = min(first[axis] + pose.dim[axis].stride, int(spread.shape[axis + 2]));
  }
  auto values = reinterpret_cast<const ck::Pack<T, PACK>*>(x.data)[pack];
  for (int slice = first[0]; slice < end[0]; ++slice) {
    for (int line = first[1]; line < end[1]; ++line) {
      for (int column = first[2]; column < end[2]; ++column) {
        *reinterpret_cast<ck::Pack<T, PACK>*>(&spread(sample, channel, slice, line, column)) = values;
#pragma unroll
        for (int i = 0; i < PACK; ++i) values.item[i] = T(0.0f);
      }
    }
  }
}

// Makes this thread's element of `flipped`, and says whether it is not finite.
template <class W, class T>
__device__ __forceinline__ bool flip_tap(const Image<const W>& given, const Image<T>& flipped, const Pose& pose) {
  const unsigned element = blockIdx.x * BLOCK + threadIdx.x;
  if (element >= flipped.size()) return false;
  unsigned out = element;
  const int width = int(flipped.shape[1]), column = split(out, width);
  int taps[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) taps[axis] = pose.dim[axis].kernel - 1 - split(out, pose.dim[axis].kernel);
  const int group = int(out) / (pose.outputs / pose.groups);
  const T value = T(pose.weight(given, out, group * width + column, taps));
  flipped.data[element] = value;
  return !isfinite(float(value));
}

// Reverses the taps, and exchanges the inputs and outputs of each group. `flipped` is dense in
// channels_last. Flags a tap that would make NaN of a zero pixel.
template <class W, class T>
__global__ void __launch_bounds__(BLOCK)
flip_weight(Image<const W> given, Image<T> flipped, int* flags, Pose pose) {
  set_flag(flags, flip_tap(given, flipped, pose));
}
