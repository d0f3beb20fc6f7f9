// Runs a grid one block at a time, with a fibre for each thread. The caller holds a lock.
//
// Each warp runs as far as it can before the next one starts, which is the schedule that a kernel
// with a missing barrier likes least.

#include <sys/mman.h>

#include "memory.h"
#include "numbers.h"
#include "output.h"
#include "warps.h"

static void** arguments;

static Bits wait_as(Status status, void* frame) {
  Thread* thread = current;
  thread->status = status;
  thread->frame = frame;
  switch_context(&thread->context, &scheduler);
  return thread->result;
}

EXPORT Bits __ck_warp(Warp operation, unsigned mask, Bits value, int operand, int width) {
  const int lane = number_of(current) % WARP;
  if (!(mask >> lane & 1)) {
    fail("lane %d calls %s with mask 0x%08x, which leaves it out", lane, name_of(operation), mask);
  }
  if (width < 1 || width > WARP || (width & (width - 1))) {
    fail("the width of %s must be a power of two up to 32, not %d", name_of(operation), width);
  }
  current->operation = operation;
  current->mask = mask;
  current->value = value;
  current->operand = operand;
  current->width = width;
  return wait_as(Status::in_warp_operation, __builtin_frame_address(0));
}

EXPORT int __ck_barrier(bool predicate, int line) {
  current->value = predicate;
  current->operand = line;
  return int(wait_as(Status::at_barrier, __builtin_frame_address(0)));
}

EXPORT void __ck_yield() { wait_as(Status::ready, __builtin_frame_address(0)); }

EXPORT long long __ck_clock() {
  static long long ticks;
  return ticks += 100;
}

static void run_thread() {
  launch.entry(arguments);
  wait_as(Status::exited, nullptr);
}

// Returns whether a lane is still ready, having only given up its turn.
static bool run_warp(Thread* warp, int size) {
  bool unfinished;
  do {
    unfinished = false;
    for (Thread* thread = warp; thread < warp + size; ++thread) {
      if (thread->status != Status::ready) continue;
      threadIdx = thread->index;
      current = thread;
      if (interrupt_pending) abandon(interrupted);
      switch_context(&scheduler, &thread->context);
      current = nullptr;
      unfinished |= thread->status == Status::ready;
    }
  } while (complete_warp_operations(warp, size, unfinished) && !unfinished);
  return unfinished;
}

static void describe_wait(char* text, Size size, const Thread& thread) {
  if (thread.status == Status::at_barrier) {
    snprintf(text, size, "waits in __syncthreads");
  } else {
    snprintf(text, size, "waits in %s with mask 0x%08x", name_of(thread.operation), thread.mask);
  }
}

[[noreturn]] static void report_deadlock(const Thread& waiter, const Thread& absent) {
  char wait[128];
  describe_wait(wait, sizeof wait, waiter);
  describe_wait(fault->other_role, sizeof fault->other_role, absent);
  record(&fault->culprit, &waiter, waiter.frame);
  record(&fault->other, &absent, absent.frame);
  fail("deadlock: a thread %s for one that waits elsewhere", wait);
}

// Called when no thread can run. Returns false if all have exited.
static bool complete_barrier() {
  const Thread* first = nullptr;
  int votes = 0;
  for (const Thread* thread = threads; thread < threads + thread_count; ++thread) {
    if (thread->status == Status::in_warp_operation) {
      const int base = number_of(thread) / WARP * WARP;
      FOR_EACH_LANE(lane, thread->mask) {
        const Thread& other = threads[base + lane];
        if (other.status != Status::exited && !wait_together(*thread, other)) {
          report_deadlock(*thread, other);
        }
      }
    }
    if (thread->status != Status::at_barrier) continue;
    if (!first) first = thread;
    if (thread->operand != first->operand) report_deadlock(*first, *thread);
    votes += int(thread->value);
  }
  for (Thread* thread = threads; thread < threads + thread_count; ++thread) {
    if (thread->status != Status::at_barrier) continue;
    thread->result = votes;
    thread->status = Status::ready;
  }
  return first != nullptr;
}

static void run_block(bool last_warp_first) {
  poison_shared_memory();
  for (int i = 0; i < thread_count; ++i) {
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    make_context(&threads[i].context, threads[i].stack, STACK_BYTES - i % 64 * 1088, run_thread);
    threads[i].status = Status::ready;
  }
  const int warps = (thread_count + WARP - 1) / WARP;
  do {
    note_block_barrier();
    for (bool unfinished = true; unfinished;) {
      unfinished = false;
      for (int turn = 0; turn < warps; ++turn) {
        const int base = WARP * (last_warp_first ? warps - 1 - turn : turn);
        const int size = thread_count - base < WARP ? thread_count - base : WARP;
        unfinished |= run_warp(threads + base, size);
      }
    }
    flush_output();
  } while (complete_barrier());
}

// Stacks are kept between launches. Each lies between two guards, so that an overflow faults.
static char* allocate_stack() {
  constexpr Size GUARD = 1 << 16;
  void* memory = mmap(nullptr, STACK_BYTES + 2 * GUARD, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* stack = static_cast<char*>(memory) + GUARD;
  if (memory == MAP_FAILED || mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE) != 0) {
    fail("out of memory for the stacks of %d threads", thread_count);
  }
  return stack;
}

static void run_grid() {
  gridDim = launch.grid;
  blockDim = launch.block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  arguments = copy_arguments();
  for (unsigned i = 0; i < unsigned(thread_count); ++i) {
    if (!threads[i].stack) threads[i].stack = allocate_stack();
    threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
  }
  for (int i = thread_count; i % WARP != 0; ++i) threads[i].status = Status::exited;

  // Thread 0 usually prepares what the others use, so it goes last in every other block.
  bool last_warp_first = true;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        run_block(last_warp_first);
        last_warp_first = !last_warp_first;
      }
    }
  }
}

EXPORT int __ck_launch(const Launch* request, Fault* report, int interruptible) {
  launch = *request;
  fault = report;
  outcome = finished;
  fenv_t environment;
  fegetenv(&environment);
  catch_signals(interruptible);
  if (sigsetjmp(launch_end, false) == 0) {
    if (launch.flushes_subnormals) flush_subnormals_to_zero();
    run_grid();
  }
  current = nullptr;
  release_signals(interruptible);
  fesetenv(&environment);
  flush_output();
  fault->block = blockIdx;
  return interrupt_pending ? interrupted : outcome;
}
