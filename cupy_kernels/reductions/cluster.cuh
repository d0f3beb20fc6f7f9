// Lets a row that is too long for one block stay resident in a cluster of them (sm_90 and later).
// Other cards, and the emulator, take such a row in two passes.
#pragma once
#include "reduce.cuh"

namespace ck {

// Merges the states of the BLOCKS blocks of a cluster, each of which has reduced its own tile.
template <int BLOCKS, class Reducer>
__device__ __forceinline__ auto merge_cluster(Reduction<Reducer, X> reduction) {
  __shared__ Reducer of_row[TILE_Y];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (thread_x() == 0) of_row[local_y(row)] = reduction.state[row];
  }
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  static_assert(THREADS_X >= BLOCKS, "each of a row's first lanes fetches one block's state");
  const auto* of_block = (const Reducer*)__cluster_map_shared_rank(of_row, threadIdx.x % BLOCKS);
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    reduction.state[row] = merge_lanes<1, BLOCKS>(of_block[local_y(row)]);
  }
  // No block may end, or overwrite its states, while another still reads them.
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  return reduction;
}

}  // namespace ck
