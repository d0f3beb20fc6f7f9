// Lays a flow's numbers out as its program reads them: masked, sorted, transposed and padded.
// Defines: REAL.
#include "pack.cuh"

// `count` is a multiple of four.
extern "C" __global__ void whole_flow_pick(const REAL* __restrict__ numbers,
                                           const int* __restrict__ picks, REAL* weights,
                                           ck::i64 count) {
  const ck::i64 first = (ck::i64(blockIdx.x) * blockDim.x + threadIdx.x) * 4;
  if (first >= count) return;
  int places[4];
  REAL picked[4];
  ck::load<4>(picks + first, places);
#pragma unroll
  for (int i = 0; i < 4; ++i) picked[i] = numbers[places[i]];
  ck::store<4>(weights + first, picked);
}
