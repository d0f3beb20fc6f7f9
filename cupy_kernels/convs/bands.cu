// What surrounds a depthwise conv that runs on the tensor cores. A row of one channel's pixels
// becomes a cell of channels, which each row of taps multiplies as a banded matrix. What is left is a
// grouped conv along the height. A long row is cut into tiles whose cells overlap.
//
// Cells are (batch, channels * cell, 1, tiles, height). They, x and the result are dense in
// channels_last. A thread transposes a square of packs in its registers.
#include "pack.cuh"
#include "pose.cuh"

constexpr int GROUP = 64;  // The channels of a posed group: the cells of one or more given channels.

// Slot j of tile t holds the pixel t * step - lead + j, and then the output t * step + j.
struct Tiling {
  int cell, step, lead;
};

// A thread's square: PACK channels, by PACK slots of their cells.
struct Square {
  int sample, tile, line, channel, slot;
  i64 in_cells;

  template <class T> __device__ __forceinline__ Square(unsigned thread, const Image<T>& cells, int cell) {
    constexpr int PACK = ck::FULL_PACK<T>;
    slot = split(thread, cell / PACK) * PACK;
    channel = split(thread, int(cells.shape[1]) / (cell * PACK)) * PACK;
    in_cells = i64(thread) * cells.shape[1] + channel * cell + slot;
    line = split(thread, cells.shape[4]);
    tile = split(thread, cells.shape[3]);
    sample = thread;
  }
};

// One pack of `posed`. A transposed conv is the plain one with its taps in reverse.
template <class W, class T>
__device__ __forceinline__ void make_band(unsigned pack, const Image<const W>& given, const Image<T>& posed,
                                          const Pose& pose, const Tiling& tiling) {
  constexpr int PACK = ck::FULL_PACK<T>;
  if (pack >= posed.size() / PACK) return;
  const Dim &height = pose.dim[1], &width = pose.dim[2];
  unsigned channel = pack;
  unsigned block = split(channel, GROUP / PACK) * PACK;
  const int first = split(block, tiling.cell), row = split(channel, height.kernel);
  const int output = split(channel, tiling.cell);
  float values[PACK] = {};
  if (block == channel % (GROUP / tiling.cell)) {
    const W* taps = &given(channel, 0, 0, pose.transposed ? height.kernel - 1 - row : row, 0);
#pragma unroll 4
    for (int tap = 0; tap < width.kernel; ++tap) {
      const float value = float(T(float(taps[tap * given.stride[4]])));
      const int along = tap * width.dilation - width.padding;
      const int slot = output + (pose.transposed ? -along : along) + tiling.lead;
      // A tap that is not finite spoils its whole row, since torch multiplies the padding too.
#pragma unroll
      for (int i = 0; i < PACK; ++i) values[i] += first + i == slot ? value : 0 * value;
    }
  }
  ck::store<PACK>(posed.data + i64(pack) * PACK, values);
}

// The first `weight_blocks` blocks make the weight, and the others the cells.
template <class W, class T>
__global__ void __launch_bounds__(BLOCK)
make_bands(Image<const T> x, Image<const W> given, Image<T> cells, Image<T> posed, Pose pose, Tiling tiling,
           unsigned weight_blocks) {
  if (blockIdx.x < weight_blocks) {
    make_band(blockIdx.x * BLOCK + threadIdx.x, given, posed, pose, tiling);
    return;
  }
  constexpr int PACK = ck::FULL_PACK<T>;
  const Square square((blockIdx.x - weight_blocks) * BLOCK + threadIdx.x, cells, tiling.cell);
  if (square.sample >= cells.shape[0]) return;
  const T* pixels = &x(square.sample, square.channel, 0, square.line, 0);
  const int first = square.tile * tiling.step - tiling.lead + square.slot, last = pose.dim[2].input - 1;
  float values[PACK][PACK];
#pragma unroll
  for (int i = 0; i < PACK; ++i) {  // With no branch in it, its loads overlap.
    ck::load<PACK>(pixels + min(max(first + i, 0), last) * pose.inputs, values[i]);
  }
#pragma unroll
  for (int channel = 0; channel < PACK; ++channel) {
    float slots[PACK];
#pragma unroll
    for (int i = 0; i < PACK; ++i) slots[i] = unsigned(first + i) <= unsigned(last) ? values[i][channel] : 0;
    ck::store<PACK>(cells.data + square.in_cells + channel * tiling.cell, slots);
  }
}

// The way back. The bands' zeros spread what is not finite, so each such output is computed again.
template <class W, class T>
__global__ void __launch_bounds__(BLOCK)
read_bands(Image<const T> cells, Image<const T> x, Image<const W> given, Image<T> result, Pose pose,
           Tiling tiling) {
  constexpr int PACK = ck::FULL_PACK<T>;
  const Square square(blockIdx.x * BLOCK + threadIdx.x, cells, tiling.cell);
  const int first = square.tile * tiling.step + square.slot;
  const int count = min(min(PACK, tiling.step - square.slot), pose.dim[2].output - first);
  if (square.sample >= cells.shape[0] || count <= 0) return;
  float values[PACK][PACK];
#pragma unroll
  for (int channel = 0; channel < PACK; ++channel) {
    ck::load<PACK>(cells.data + square.in_cells + channel * tiling.cell, values[channel]);
  }
  T* to = &result(square.sample, square.channel, 0, square.line, first);
  float zero = 0;  // Or else NaN.
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    float channels[PACK];
#pragma unroll
    for (int channel = 0; channel < PACK; ++channel) {
      channels[channel] = values[channel][i];
      zero += 0 * channels[channel];
    }
    if (i < count) ck::store<PACK>(to + i * pose.outputs, channels);
  }
  if (zero == 0) return;
#pragma unroll 1
  for (int at = 0; at < count * PACK; ++at) {
    const int outputs[3] = {0, square.line, first + at / PACK};
    T& value = to[at / PACK * pose.outputs + at % PACK];
    if (isfinite(float(value))) continue;
    value = T(convolve<T>(x, given, pose, square.sample, square.channel + at % PACK, outputs));
  }
}
