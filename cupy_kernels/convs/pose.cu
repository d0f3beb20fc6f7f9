// What surrounds a posed conv: its operands before it, and its NaNs or its weight's gradient after
// it. dims.py has the arithmetic.
#include "pack.cuh"
#include "pose.cuh"

constexpr int CELLS_PER_THREAD = 8, OUTPUTS_PER_THREAD = 8, TAPS_PER_THREAD = 16;

// Finding the taps is most of the work, so a thread takes the same element of several output
// channels. Says whether one of them is not finite.
template <class W, class T>
__device__ __forceinline__ bool pose_taps(const Image<const W>& given, const Image<T>& posed, const Pose& pose) {
  unsigned rest = blockIdx.x * BLOCK + threadIdx.x;
  const int posed_in = split(rest, posed.shape[1]);
  unsigned channel = posed_in;
  int at[3], first[3], last[3], taps[3];
  for (int axis = 2; axis >= 0; --axis) at[axis] = split(rest, posed.shape[axis + 2]);
  const int in = split(channel, pose.inputs);
  const int out = split(rest, ck::ceil_div(pose.outputs, OUTPUTS_PER_THREAD)) * OUTPUTS_PER_THREAD;
  const i64 row = i64(rest) * pose.outputs + out;
  if (row >= posed.shape[0]) return false;
  for (int axis = 2; axis >= 0; --axis) {
    const Dim& d = pose.dim[axis];
    const int pixel = (at[axis] * d.cell + split(channel, d.cell)) * d.gap - d.reach;
    pose.taps(axis, split(rest, d.period) - d.shift, pixel, first[axis], last[axis]);
  }
  float sums[OUTPUTS_PER_THREAD] = {};
  // What is left of `channel` is not zero in those that only pad a cell.
  for (taps[0] = first[0]; taps[0] <= last[0] && channel == 0; ++taps[0]) {
    for (taps[1] = first[1]; taps[1] <= last[1]; ++taps[1]) {
      for (taps[2] = first[2]; taps[2] <= last[2]; ++taps[2]) {
        const W* from = &given(pose.transposed ? in : out, pose.transposed ? out : in, taps[0], taps[1], taps[2]);
        const i64 stride = pose.transposed ? given.stride[1] : given.stride[0];
#pragma unroll
        for (int i = 0; i < OUTPUTS_PER_THREAD; ++i) {
          if (out + i < pose.outputs) sums[i] += float(T(float(from[i * stride])));
        }
      }
    }
  }
  T* to = &posed(row, posed_in, at[0], at[1], at[2]);
  bool is_spoiled = false;
#pragma unroll
  for (int i = 0; i < OUTPUTS_PER_THREAD; ++i) {
    const T tap = T(sums[i]);
    is_spoiled |= !isfinite(float(tap));
    if (out + i < pose.outputs) to[i * posed.stride[0]] = tap;
  }
  return is_spoiled;
}

// Fills `posed`, which is dense in channels_last. Flags a tap that would make NaN of a zero pixel.
template <class W, class T>
__global__ void __launch_bounds__(BLOCK)
pose_weight(Image<const W> given, Image<T> posed, int* flags, Pose pose) {
  set_flag(flags, pose_taps(given, posed, pose));
}

// The same flags for a posed weight that torch has made, which is dense in any order.
template <class T> __global__ void __launch_bounds__(BLOCK) inspect_weight(Image<const T> posed, int* flags) {
  const i64 size = posed.size(), first = i64(blockIdx.x) * BLOCK * TAPS_PER_THREAD + threadIdx.x;
  bool is_spoiled = false;
#pragma unroll
  for (int turn = 0; turn < TAPS_PER_THREAD; ++turn) {
    const i64 at = first + turn * BLOCK;
    is_spoiled |= !isfinite(float(posed.data[at < size ? at : 0]));
  }
  set_flag(flags, is_spoiled);
}

// The way back: a tap's gradient is the sum of its copies', at most one in each phase. One thread for
// each element of `given`, which is dense in channels_last.
template <class T>
__global__ void __launch_bounds__(BLOCK) pose_weight_backward(Image<const T> posed, Image<T> given, Pose pose) {
  const unsigned element = blockIdx.x * BLOCK + threadIdx.x;
  if (element >= given.size()) return;
  unsigned row = element;
  const int column = split(row, given.shape[1]);
  int taps[3];
  for (int axis = 2; axis >= 0; --axis) taps[axis] = split(row, pose.dim[axis].kernel);
  const int in = pose.transposed ? int(row) : column, out = pose.transposed ? column : int(row);
  const int phases = int(posed.shape[0]) / pose.outputs;
  float sum = 0;
  for (int phase = 0; phase < phases; ++phase) {
    int rest = phase, channel = in, width = pose.inputs, at[3];
    bool has_copy = true;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const Dim& d = pose.dim[axis];
      const int output = split(rest, d.period) - d.shift, along = taps[axis] * d.dilation - d.padding;
      if (pose.transposed) has_copy &= (output - along) % d.stride == 0;
      at[axis] = d.reach + (pose.transposed ? (output - along) / d.stride : output * d.stride + along);
      if (d.gap > 1) at[axis] /= d.gap;
      channel += split(at[axis], d.cell) * width;
      width *= d.cell;
    }
    if (has_copy) sum += float(posed(phase * pose.outputs + out, channel, at[0], at[1], at[2]));
  }
  given.data[element] = T(sum);
}

// The block-diagonal weight of groups that are merged into wider ones. One thread for each element
// of `merged`, which is dense in channels_last. Also clears `flag`.
template <class W, class T>
__global__ void __launch_bounds__(BLOCK)
merge_weight(Image<const W> given, Image<T> merged, int* flag, Pose pose) {
  const unsigned element = blockIdx.x * BLOCK + threadIdx.x;
  if (element == 0) *flag = 0;
  if (element >= merged.size()) return;
  unsigned row = element, block = split(row, merged.shape[1]);
  const int column = split(block, given.shape[1]);
  int taps[3];
  for (int axis = 2; axis >= 0; --axis) taps[axis] = split(row, merged.shape[axis + 2]);
  const unsigned group = row / (unsigned(given.shape[0]) / pose.groups);
  const bool is_diagonal = group % (pose.groups / pose.posed_groups) == block;
  merged.data[element] = T(is_diagonal ? float(given(row, column, taps[0], taps[1], taps[2])) : 0.0f);
}

// Fills `cells`, which is dense in channels_last, from x in any layout. Threads along x take a
// cell's packs, as do blocks along y, and threads along y take its neighbours in a plane. PACKED says
// that x's own channels lie in aligned packs.
template <class X, class T, bool PACKED>
__global__ void __launch_bounds__(BLOCK)
pose_input(Image<const X> x, Image<T> cells, Pose pose, unsigned blocks_per_plane) {
  constexpr int PACK = ck::FULL_PACK<T>, RUN = PACKED ? PACK : 1;
  const Dim &depth = pose.dim[0], &height = pose.dim[1], &width = pose.dim[2];
  unsigned layer = (blockIdx.y * blockDim.x + threadIdx.x) * PACK;
  if (layer >= cells.shape[1]) return;
  unsigned plane = blockIdx.x;
  const unsigned first = split(plane, blocks_per_plane) * blockDim.y * CELLS_PER_THREAD + threadIdx.y;
  const unsigned in_plane = unsigned(cells.shape[3]) * width.cells;
  T* to = cells.data + i64(plane) * in_plane * cells.shape[1] + layer;
  const int first_slice = split(plane, depth.cells) * depth.advance - depth.lead;

  // A thread keeps its channels, so it places them within a cell only once.
  int channel = split(layer, pose.inputs), column = split(layer, width.cell);
  int line = split(layer, height.cell);
  i64 offsets[PACK / RUN];
  int lines[PACK / RUN], columns[PACK / RUN];  // Far outside the row for a run of zeros.
#pragma unroll
  for (int run = 0; run < PACK / RUN; ++run) {
    const int slice = first_slice + int(layer) * depth.gap;
    const bool is_data = layer < depth.cell && slice >= 0 && slice < depth.input;
    const int down = line * height.gap, across = column * width.gap;
    offsets[run] = channel * x.stride[1] + slice * x.stride[2] + down * x.stride[3] + across * x.stride[4];
    lines[run] = down;
    columns[run] = is_data ? across : 1 << 30;
    if (++channel == pose.inputs) {
      channel = 0;
      ++column;
    }
    if (column == width.cell) {
      column = 0;
      ++line;
    }
    if (line == height.cell) {
      line = 0;
      ++layer;
    }
  }

  const X* sample = x.data + plane * x.stride[0];
#pragma unroll 4
  for (int turn = 0; turn < CELLS_PER_THREAD; ++turn) {
    const unsigned cell = first + turn * blockDim.y;
    unsigned row = cell;
    const int start = split(row, width.cells) * width.advance - width.lead;
    const int top = int(row) * height.advance - height.lead;
    const i64 corner = top * x.stride[3] + start * x.stride[4];
    float values[PACK] = {};
#pragma unroll
    for (int run = 0; run < PACK / RUN; ++run) {
      const bool is_in_row = unsigned(start + columns[run]) < unsigned(width.input);
      if (cell < in_plane && is_in_row && unsigned(top + lines[run]) < unsigned(height.input)) {
        ck::load<RUN>(sample + (corner + offsets[run]), values + run * RUN);
      }
    }
    if (cell < in_plane) ck::store<PACK>(to + cell * cells.shape[1], values);
  }
}

// A zero tap turns a pixel that is infinite or NaN into a NaN where the given conv has none. Such a
// pixel spoils every channel of its group, at a box of neighbouring positions. So it is enough to
// look at one channel of one position in each box, and at the last, where a box may be cut short.
template <class T>
__global__ void __launch_bounds__(BLOCK) pose_inspect(Image<const T> result, int* flag, Pose pose) {
  i64 rest = i64(blockIdx.x) * BLOCK + threadIdx.x;
  const int channel = split(rest, pose.posed_groups) * (int(result.shape[1]) / pose.posed_groups);
  int at[3];
  for (int axis = 2; axis >= 0; --axis) {
    const Dim& d = pose.dim[axis];
    const int box = d.gap > 1 ? 1 : max(d.taps / d.step, 1);
    const int last = int(result.shape[axis + 2]) - 1;
    at[axis] = min(split(rest, ck::ceil_div(last, box) + 1) * box, last);
  }
  if (rest < result.shape[0] && !isfinite(float(result(rest, channel, at[0], at[1], at[2])))) {
    atomicOr(flag, 1);
  }
}

// If one of `count` flags is raised, computes each result that is not finite again, with none of the
// pose's zeros.
template <class X, class W, class T>
__global__ void __launch_bounds__(BLOCK)
pose_mend(Image<const X> x, Image<const W> given, Image<T> result, const int* flags, int count, Pose pose) {
  int raised = 0;
#pragma unroll 8
  for (int at = threadIdx.x; at < count; at += BLOCK) raised |= flags[at];
  if (!__syncthreads_or(raised)) return;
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
    const int terms = pose.transposed ? pose.dim[0].repeat * pose.dim[1].repeat * pose.dim[2].repeat : 1;
    float sum = 0;
    for (int term = 0; term < terms; ++term) {
      int rest = term, at[3];
#pragma unroll
      for (int axis = 2; axis >= 0; --axis) {
        const int repeat = pose.transposed ? pose.dim[axis].repeat : 1;
        at[axis] = outputs[axis] * repeat + split(rest, repeat);
      }
      sum += convolve<T>(x, given, pose, sample, out, at);
    }
    result.data[element] = T(sum);
  }
}
