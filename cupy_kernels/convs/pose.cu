// What surrounds a posed conv: its operands before it, and its NaNs after it. dims.py has the
// arithmetic. Every tensor has five dims, (N, C, D, H, W), of which lower ranks leave some at 1.
#include "numbers.cuh"
#include "pack.cuh"
#include "view.cuh"

using ck::i64;
template <class T> using Image = ck::View<T, 5>;

constexpr int BLOCK = 256;
constexpr int CELLS_PER_THREAD = 8;

// The fields of dims.py's Dim, then those of its PosedDim.
struct Dim {
  int input, output, kernel, stride, padding, dilation;
  int period, shift, step, reach, taps, cells, cell, advance, lead;
};

struct Pose {
  Dim dim[3];
  int transposed, inputs, outputs;  // The channels of the given conv.

  // The tap of the given weight that joins an output to a pixel, or -1.
  __device__ __forceinline__ int tap(int axis, int output, int pixel) const {
    const Dim& d = dim[axis];
    const int distance = d.padding + (transposed ? output - pixel * d.stride : pixel - output * d.stride);
    const bool is_tap = distance >= 0 && distance % d.dilation == 0;
    return is_tap && distance / d.dilation < d.kernel ? distance / d.dilation : -1;
  }

  // The pixel that an output reads at a tap of the given weight, or -1.
  __device__ __forceinline__ int pixel(int axis, int output, int tap) const {
    const Dim& d = dim[axis];
    const int along = tap * d.dilation - d.padding;
    if (transposed && (output < along || (output - along) % d.stride != 0)) return -1;
    const int found = transposed ? (output - along) / d.stride : output * d.stride + along;
    return found >= 0 && found < d.input ? found : -1;
  }

  template <class W>
  __device__ __forceinline__ float weight(const Image<const W>& given, int out, int in,
                                          const int* taps) const {
    return float(given(transposed ? in : out, transposed ? out : in, taps[0], taps[1], taps[2]));
  }
};

// Returns number % size, and leaves number / size.
template <class Index> __device__ __forceinline__ int split(Index& number, i64 size) {
  const Index quotient = number / Index(size);
  const int remainder = int(number - quotient * Index(size));
  number = quotient;
  return remainder;
}

// One thread for each element of `posed`, which is dense in channels_last. Also clears `flag`.
template <class W, class T>
__global__ void __launch_bounds__(BLOCK)
pose_weight(Image<const W> given, Image<T> posed, int* flag, Pose pose) {
  const unsigned element = blockIdx.x * BLOCK + threadIdx.x;
  if (element == 0 && flag) *flag = 0;
  if (element >= posed.size()) return;
  unsigned rest = element, channel = split(rest, posed.shape[1]);
  int at[3], taps[3];
  for (int axis = 2; axis >= 0; --axis) at[axis] = split(rest, posed.shape[axis + 2]);
  const int in = split(channel, pose.inputs), out = split(rest, pose.outputs);
  for (int axis = 2; axis >= 0; --axis) {
    const Dim& d = pose.dim[axis];
    const int pixel = at[axis] * d.cell + split(channel, d.cell) - d.reach;
    taps[axis] = pose.tap(axis, split(rest, d.period) - d.shift, pixel);
  }
  // What is left of `channel` is not zero in those that only pad a cell.
  const bool is_tap = channel == 0 && taps[0] >= 0 && taps[1] >= 0 && taps[2] >= 0;
  posed.data[element] = T(is_tap ? pose.weight(given, out, in, taps) : 0.0f);
}

// Fills `cells`, which is dense in channels_last, from x in any layout. Depth and width may have
// cells of several pixels. Threads along x take a cell's packs, and those along y its neighbours in
// a plane. PACKED says that x's own channels lie in aligned packs.
template <class X, class T, bool PACKED>
__global__ void __launch_bounds__(BLOCK)
pose_input(Image<const X> x, Image<T> cells, Pose pose, unsigned blocks_per_plane) {
  constexpr int PACK = ck::FULL_PACK<T>, RUN = PACKED ? PACK : 1;
  const Dim &depth = pose.dim[0], &width = pose.dim[2];
  unsigned plane = blockIdx.x;
  const unsigned first = split(plane, blocks_per_plane) * blockDim.y * CELLS_PER_THREAD + threadIdx.y;
  const unsigned in_plane = unsigned(cells.shape[3]) * width.cells;
  T* to = cells.data + i64(plane) * in_plane * cells.shape[1] + threadIdx.x * PACK;
  const int first_slice = split(plane, depth.cells) * depth.advance - depth.lead;

  // A thread keeps its channels, so it places them within a cell only once.
  unsigned layer = threadIdx.x * PACK;
  int channel = split(layer, pose.inputs), column = split(layer, width.cell);
  i64 offsets[PACK / RUN];
  int columns[PACK / RUN];  // Far outside the row for a run of zeros.
#pragma unroll
  for (int run = 0; run < PACK / RUN; ++run) {
    const int slice = first_slice + int(layer);
    const bool is_data = layer < depth.cell && slice >= 0 && slice < depth.input;
    offsets[run] = channel * x.stride[1] + slice * x.stride[2] + column * x.stride[4];
    columns[run] = is_data ? column : 1 << 30;
    if (++channel == pose.inputs) channel = 0, ++column;
    if (column == width.cell) column = 0, ++layer;
  }

  const X* sample = x.data + plane * x.stride[0];
#pragma unroll 4
  for (int turn = 0; turn < CELLS_PER_THREAD; ++turn) {
    const unsigned cell = first + turn * blockDim.y;
    unsigned row = cell;
    const int start = split(row, width.cells) * width.advance - width.lead;
    const i64 corner = row * x.stride[3] + start * x.stride[4];
    float values[PACK] = {};
#pragma unroll
    for (int run = 0; run < PACK / RUN; ++run) {
      if (cell < in_plane && unsigned(start + columns[run]) < unsigned(width.input)) {
        ck::load<RUN>(sample + (corner + offsets[run]), values + run * RUN);
      }
    }
    if (cell < in_plane) ck::store<PACK>(to + cell * cells.shape[1], values);
  }
}

// A zero tap turns a pixel that is infinite or NaN into a NaN where the given conv has none. Such a
// pixel spoils every channel, at a box of neighbouring positions. So it is enough to look at one
// channel of one position in each box, and at the last position, where a box may be cut short.
template <class T>
__global__ void __launch_bounds__(BLOCK) pose_inspect(Image<const T> result, int* flag, Pose pose) {
  i64 rest = i64(blockIdx.x) * BLOCK + threadIdx.x;
  int at[3];
  for (int axis = 2; axis >= 0; --axis) {
    const int box = max(pose.dim[axis].taps / pose.dim[axis].step, 1);
    const int last = int(result.shape[axis + 2]) - 1;
    at[axis] = min(split(rest, ck::ceil_div(last, box) + 1) * box, last);
  }
  if (rest < result.shape[0] && !isfinite(float(result(rest, 0, at[0], at[1], at[2])))) {
    atomicOr(flag, 1);
  }
}

// One output of the given conv, from its operands rounded as cuDNN got them.
template <class T, class X, class W>
__device__ float convolve(const Image<const X>& x, const Image<const W>& given, const Pose& pose,
                          i64 sample, int out, const int* outputs) {
  float sum = 0;
  const int count = pose.dim[0].kernel * pose.dim[1].kernel * pose.dim[2].kernel;
  for (int number = 0; number < count && !isnan(sum); ++number) {
    int rest = number, taps[3], pixels[3];
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      taps[axis] = split(rest, pose.dim[axis].kernel);
      pixels[axis] = pose.pixel(axis, outputs[axis], taps[axis]);
    }
    if (pixels[0] < 0 || pixels[1] < 0 || pixels[2] < 0) continue;
    float of_tap = 0;
#pragma unroll 1
    for (int in = 0; in < pose.inputs; ++in) {
      const float value = float(x(sample, in, pixels[0], pixels[1], pixels[2]));
      of_tap += float(T(value)) * float(T(pose.weight(given, out, in, taps)));
    }
    sum += of_tap;
  }
  return sum;
}

// If pose_inspect raised the flag, computes each result that is not finite again, with no zero taps.
template <class X, class W, class T>
__global__ void __launch_bounds__(BLOCK)
pose_mend(Image<const X> x, Image<const W> given, Image<T> result, const int* flag, Pose pose) {
  if (*flag == 0) return;
  const i64 size = result.size();
  for (i64 element = i64(blockIdx.x) * BLOCK + threadIdx.x; element < size; element += gridDim.x * BLOCK) {
    if (isfinite(float(result.data[element]))) continue;
    i64 sample = element;
    int phase = split(sample, result.shape[1]), outputs[3];
    const int out = split(phase, pose.outputs);
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const Dim& d = pose.dim[axis];
      outputs[axis] = split(sample, result.shape[axis + 2]) * d.period + split(phase, d.period) - d.shift;
    }
    result.data[element] = T(convolve<T>(x, given, pose, sample, out, outputs));
  }
}
