// Stands in for NVIDIA's header, with its reduce.h and scan.h: blocks, and groups within a warp.
#pragma once

namespace cooperative_groups {

// Some lanes of this thread's warp, or with an empty mask, the whole block.
class thread_group {
public:
  explicit thread_group(unsigned lanes) : __lanes(lanes) {}
  void sync(int line = __builtin_LINE()) const {
    __lanes ? __syncwarp(__lanes) : __syncthreads(line);
  }
  unsigned size() const { return __lanes ? __popc(__lanes) : __block_size(); }
  unsigned num_threads() const { return size(); }
  unsigned thread_rank() const {
    return __lanes ? __popc(__lanes & ((1u << __block_rank() % 32) - 1)) : __block_rank();
  }

  static unsigned __block_size() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned __block_rank() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }
  unsigned __lanes;
};

struct thread_block : thread_group {
  thread_block() : thread_group(0) {}
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 group_dim() { return blockDim; }
  static dim3 dim_threads() { return blockDim; }
};

struct grid_group {
  static void sync() { __ck_fail("the emulator does not support a barrier across the grid"); }
  static bool is_valid() { return false; }
  static __ck::Bits num_blocks() { return __ck::Bits(gridDim.x) * gridDim.y * gridDim.z; }
  static __ck::Bits block_rank() {
    return (__ck::Bits(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  static __ck::Bits size() { return num_blocks() * thread_group::__block_size(); }
  static __ck::Bits num_threads() { return size(); }
  static __ck::Bits thread_rank() {
    return block_rank() * thread_group::__block_size() + thread_group::__block_rank();
  }
  static dim3 block_index() { return blockIdx; }
  static dim3 group_dim() { return gridDim; }
  static dim3 dim_blocks() { return gridDim; }
};

class coalesced_group : public thread_group {
public:
  explicit coalesced_group(unsigned lanes, unsigned meta_rank = 0, unsigned meta_size = 1)
      : thread_group(lanes), __meta_rank(meta_rank), __meta_size(meta_size) {}
  unsigned meta_group_rank() const { return __meta_rank; }
  unsigned meta_group_size() const { return __meta_size; }

  template <class __T> __T shfl(__T value, unsigned rank) const {
    const int lane = __lane_of(rank % size());
    char* const bytes = reinterpret_cast<char*>(&value);
    for (size_t at = 0; at < sizeof(__T); at += 8) {
      const size_t count = min(sizeof(__T) - at, size_t(8));
      __ck::Bits bits = 0;
      __builtin_memcpy(&bits, bytes + at, count);
      bits = __shfl_sync(__lanes, bits, lane);
      __builtin_memcpy(bytes + at, &bits, count);
    }
    return value;
  }
  template <class __T> __T shfl_up(__T value, unsigned by) const {
    return shfl(value, thread_rank() - (thread_rank() >= by ? by : 0));
  }
  template <class __T> __T shfl_down(__T value, unsigned by) const {
    return shfl(value, thread_rank() + (thread_rank() + by < size() ? by : 0));
  }
  int any(int predicate) const { return __any_sync(__lanes, predicate); }
  int all(int predicate) const { return __all_sync(__lanes, predicate); }
  unsigned ballot(int predicate) const { return __ranks(__ballot_sync(__lanes, predicate)); }
  template <class __T> unsigned match_any(__T value) const {
    return __ranks(__match_any_sync(__lanes, value));
  }
  template <class __T> unsigned match_all(__T value, int& same) const {
    return __ranks(__match_all_sync(__lanes, value, &same));
  }

private:
  int __lane_of(unsigned rank) const {
    unsigned rest = __lanes;
    while (rank--) rest &= rest - 1;
    return __builtin_ctz(rest);
  }
  unsigned __ranks(unsigned lanes) const {
    unsigned ranks = 0;
    for (unsigned rank = 0; rank < size(); ++rank) ranks |= (lanes >> __lane_of(rank) & 1) << rank;
    return ranks;
  }
  unsigned __meta_rank, __meta_size;
};

// A tile is `size` consecutive ranks of its parent, so the last one may be short.
inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  if (size == 0 || size > 32 || size & (size - 1)) {
    __ck_fail("a tile's size must be a power of two up to 32");
  }
  const unsigned tile = parent.thread_rank() / size, members = parent.size();
  unsigned lanes = 0, rank = parent.__lanes ? 0 : thread_group::__block_rank() / 32 * 32;
  for (unsigned rest = parent.__lanes ? parent.__lanes : ~0u; rest; rest &= rest - 1, ++rank) {
    if (rank / size == tile && rank < members) lanes |= rest & -rest;
  }
  return coalesced_group(lanes, tile, (members + size - 1) / size);
}

template <unsigned __Size, class = void> struct thread_block_tile : coalesced_group {
  static_assert(__Size <= 32, "the emulator does not support tiles of several warps");
  explicit thread_block_tile(const coalesced_group& group) : coalesced_group(group) {}
  template <class __Parent>
  thread_block_tile(const thread_block_tile<__Size, __Parent>& tile) : coalesced_group(tile) {}
  static constexpr unsigned size() { return __Size; }
  static constexpr unsigned num_threads() { return __Size; }
  template <class __T> __T shfl_xor(__T value, unsigned mask) const {
    return shfl(value, thread_rank() ^ mask);
  }
};

// With its size in its type, a tile has all its lanes, whether or not they exist.
template <unsigned __Size, class __Parent>
thread_block_tile<__Size, __Parent> tiled_partition(const __Parent& parent) {
  coalesced_group tile = tiled_partition(parent, __Size);
  tile.__lanes = ~0u >> (32 - __Size) << __builtin_ctz(tile.__lanes);
  return thread_block_tile<__Size, __Parent>(tile);
}

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
inline thread_block_tile<1> this_thread() { return tiled_partition<1>(thread_block()); }
inline coalesced_group coalesced_threads(int line = __builtin_LINE()) {
  return coalesced_group(__activemask(line));
}

// The parts are numbered in the order of their first lanes.
template <class __T> coalesced_group labeled_partition(const coalesced_group& group, __T label) {
  const unsigned lanes = __match_any_sync(group.__lanes, label), first = lanes & -lanes;
  const bool is_first = first == 1u << thread_group::__block_rank() % 32;
  const unsigned firsts = __ballot_sync(group.__lanes, is_first);
  return coalesced_group(lanes, __popc(firsts & (first - 1)), __popc(firsts));
}

// If both sides have members, false is part 0.
inline coalesced_group binary_partition(const coalesced_group& group, bool side) {
  const unsigned lanes = __match_any_sync(group.__lanes, int(side));
  return lanes == group.__lanes ? coalesced_group(lanes) : coalesced_group(lanes, side, 2);
}
inline coalesced_group labeled_partition(const coalesced_group& group, bool side) {
  return binary_partition(group, side);
}

inline void sync(const thread_group& group, int line = __builtin_LINE()) { group.sync(line); }
inline void sync(const grid_group& grid) { grid.sync(); }
template <class __Group> auto thread_rank(const __Group& group) { return group.thread_rank(); }
template <class __Group> auto group_size(const __Group& group) { return group.size(); }

#define __CK_FUNCTOR(name, formula)                          \
  template <class __T> struct name {                         \
    __T operator()(__T a, __T b) const { return formula; } \
  };
__CK_FUNCTOR(plus, a + b)
__CK_FUNCTOR(less, b < a ? b : a)
__CK_FUNCTOR(greater, a < b ? b : a)
__CK_FUNCTOR(bit_and, a & b)
__CK_FUNCTOR(bit_or, a | b)
__CK_FUNCTOR(bit_xor, a ^ b)

template <class __T, class __Combine = plus<__T>>
__T inclusive_scan(const coalesced_group& group, __T value, __Combine combine = {}) {
  for (unsigned step = 1; step < group.size(); step *= 2) {
    const __T earlier = group.shfl_up(value, step);
    if (group.thread_rank() >= step) value = combine(value, earlier);
  }
  return value;
}

template <class __T, class __Combine = plus<__T>>
__T exclusive_scan(const coalesced_group& group, __T value, __Combine combine = {}) {
  const __T earlier = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? earlier : __T{};
}

template <class __T, class __Combine>
__T reduce(const coalesced_group& group, __T value, __Combine combine) {
  return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
}

}  // namespace cooperative_groups
