// One fault for each tool. A tool that misses its fault has proved nothing about the other kernels.

// Writes one element past the end, which torch's caching allocator would hide.
extern "C" __global__ void planted_memcheck(float* x) { x[threadIdx.x + 1] = 1; }

// Reads another warp's shared memory with no barrier between.
extern "C" __global__ void planted_racecheck(float* x) {
  __shared__ float words[64];
  words[threadIdx.x] = threadIdx.x;
  x[threadIdx.x] = words[63 - threadIdx.x];
}

// Reads memory that nothing has written. With the caching allocator, an earlier tensor had.
extern "C" __global__ void planted_initcheck(float* x) { x[threadIdx.x] += 1; }

// Lane 16 comes to a warp barrier whose mask leaves it out.
extern "C" __global__ void planted_synccheck(float* x) {
  __shared__ float words[64];
  const unsigned mask = __ballot_sync(~0u, threadIdx.x < 16);
  if (threadIdx.x <= 16) {
    words[threadIdx.x] = threadIdx.x;
    __syncwarp(mask);
    x[threadIdx.x] = words[16 - threadIdx.x];
  }
}
