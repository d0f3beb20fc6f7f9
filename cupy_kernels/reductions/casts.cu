// Converts many small tensors in one launch. Each is (outer, rows, columns), and is written as
// (outer, columns, rows): so a conv's weight moves to or from channels_last on the way.
//
// Defines: From and To.
#include "numbers.cuh"

constexpr int MOST_JOBS = 96;  // A kernel's parameters take at most 4 KiB.
constexpr int BLOCK = 256, ITEMS = 8;
static_assert(sizeof(From) <= sizeof(float), "the values pass through float");

struct Job {
  const From* from;
  To* to;
  unsigned count, rows, columns, first_block;
};
struct Jobs {
  Job job[MOST_JOBS];
};

__global__ void __launch_bounds__(BLOCK) cast_many(const Jobs jobs, int count) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (jobs.job[middle].first_block <= blockIdx.x) low = middle;
    else high = middle;
  }
  const Job job = jobs.job[low];
  const unsigned first = (blockIdx.x - job.first_block) * (BLOCK * ITEMS) + threadIdx.x;

  From values[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    unsigned at = min(first + item * BLOCK, job.count - 1);
    if (job.rows > 1) {
      const unsigned within = at % (job.rows * job.columns);
      at += within % job.rows * job.columns + within / job.rows - within;
    }
    values[item] = job.from[at];
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (first + item * BLOCK < job.count) job.to[first + item * BLOCK] = To(float(values[item]));
  }
}
