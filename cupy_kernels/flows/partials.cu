// Adds up the blocks' partial gradients in a fixed order, where atomics would not repeat.
#include "numbers.cuh"
#include "warp.cuh"

constexpr int SLICES = 32;

// total[i] = sum over j of partials[j, i]. A block of (32, SLICES) threads takes 32 columns.
template <class C, class T>
__global__ void __launch_bounds__(ck::WARP * SLICES)
sum_partials(const C* __restrict__ partials, T* __restrict__ total, int blocks, ck::i64 columns) {
  __shared__ C of_slice[SLICES][ck::WARP];
  const ck::i64 column = ck::i64(blockIdx.x) * ck::WARP + threadIdx.x;
  C sum = 0;
  if (column < columns) {
#pragma unroll 4
    for (int j = threadIdx.y; j < blocks; j += SLICES) sum += partials[j * columns + column];
  }
  of_slice[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y == 0 && column < columns) {
    for (int slice = 1; slice < SLICES; ++slice) sum += of_slice[slice][threadIdx.x];
    total[column] = T(sum);
  }
}
