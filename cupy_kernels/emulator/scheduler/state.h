// The state of the one launch in progress. The structs that Python fills are mirrored in abi.py.
#pragma once

#include <stdint.h>

#include "../device/interface.h"
#include "context.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using __ck::Bits;
using __ck::Size;
using __ck::Warp;

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_FRAMES = 24;
constexpr Size MAX_SHARED = 227 * 1024;
constexpr Size STACK_BYTES = 1 << 20;  // a GPU allows a thread 512 KiB
constexpr int POISON = 0xff;           // NaN in every float type

// Memory that the kernel may touch.
struct Region {
  uintptr_t start;
  Size size;
  bool holds(uintptr_t address, Size bytes) const {
    return address - start <= size && bytes <= size - (address - start);
  }
};

struct Launch {
  void (*entry)(void**);
  void** arguments;
  const Size* argument_sizes;
  uint3 grid, block;
  const Region* global;
  Size global_count;
  const Region* shared;  // the static variables, then the dynamic array
  Size shared_count;
  Region code;
  int flushes_subnormals;
};

struct Backtrace {
  uint3 thread;
  unsigned depth;
  uintptr_t frames[MAX_FRAMES];  // an address within each call, innermost first
};

struct Fault {
  char message[512];
  char other_role[256];  // what `other` was doing, if a second thread is involved
  uint3 block;
  int has_address;
  uintptr_t address;
  Backtrace culprit, other;
};

enum Outcome { finished, faulted, interrupted };
enum class Status { ready, in_warp_operation, at_barrier, exited };

struct Thread {
  Context context;
  char* stack;
  uint3 index;
  Status status;
  void* frame;  // of the call that it waits in
  Warp operation;
  unsigned mask;
  int operand;  // for a barrier, its line
  int width;
  Bits value, result;
};

static Launch launch;
static Fault* fault;
static Outcome outcome;
static Thread threads[MAX_THREADS];
static int thread_count;
static Thread* current;  // null while the scheduler runs
static Context scheduler;

EXPORT uint3 threadIdx, blockIdx;
EXPORT dim3 blockDim, gridDim;
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

static int number_of(const Thread* thread) { return int(thread - threads); }
