// Finds a read and a write of one shared byte, by two threads, with no barrier between them.
//
// Two writes are let through, since many threads setting one flag is a common and safe idiom.
#pragma once

#include <stdlib.h>

#include "faults.h"

struct Access {
  uint64_t time : 54;
  uint64_t thread : 10;
  uintptr_t instruction;
};

struct History {
  Access read, write;
};

// Time moves on at each synchronisation and never restarts, so no history needs clearing.
static uint64_t now = 1;
static uint64_t block_synchronised;
static uint64_t warp_synchronised[MAX_THREADS / WARP];
static bool hand_synchronised;  // a fence was called: flags may order what barriers do not
static History histories[MAX_SHARED];

static void note_block_barrier() {
  block_synchronised = ++now;
  hand_synchronised = false;
}

static void note_warp_barrier(int warp) { warp_synchronised[warp] = ++now; }

EXPORT void __ck_fence() { hand_synchronised = true; }

static bool is_unordered(const Access& earlier, unsigned thread) {
  if (earlier.time < block_synchronised || earlier.thread == thread) return false;
  const unsigned warp = thread / WARP;
  return earlier.thread / WARP != warp || earlier.time >= warp_synchronised[warp];
}

[[noreturn]] static void report_race(const Access& earlier, uintptr_t address, bool writing) {
  const bool same_warp = int(earlier.thread) / WARP == number_of(current) / WARP;
  fault->other = {threads[earlier.thread].index, 1, {earlier.instruction}};
  strcpy(fault->other_role, writing ? "read it" : "wrote it");
  blame_address(address);
  fail("race on shared memory: a %s is missing between another thread's %s and this %s",
       same_warp ? "__syncwarp()" : "__syncthreads()", writing ? "read" : "write",
       writing ? "write" : "read");
}

// `offset` counts through the shared regions, laid end to end.
static void check_race(Size offset, uintptr_t address, Size size, bool writing, void* caller) {
  if (hand_synchronised) return;
  const unsigned thread = number_of(current);
  const Access access{now, thread, uintptr_t(caller) - 1};
  for (Size byte = 0; byte < size; ++byte) {
    History& history = histories[offset + byte];
    const Access& rival = writing ? history.read : history.write;
    if (is_unordered(rival, thread)) report_race(rival, address + byte, writing);
    if (writing) {
      history.write = access;
    } else if (!is_unordered(history.read, thread)) {
      history.read = access;  // otherwise the earlier reader is the one worth remembering
    }
  }
}
