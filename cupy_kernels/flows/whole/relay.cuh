// Runs a long row of small instructions, each of which needs the one before, as sampling does.
//
// The block's four warps take them in turn. While it awaits its turn, a warp fetches its
// instruction and weights, and sums over the columns that the last three instructions leave alone.
#pragma once
#include "tile.cuh"

namespace ck::whole {

constexpr unsigned RUNNERS = 4;

// Passes the turn from warp to warp. Warp w waits at barrier w + 1, together with the warp before.
struct Baton {
  unsigned warp;
#ifdef CK_EMULATOR
  // The emulator has one barrier, which here stands before every turn.
  unsigned passed = 0;

  void take(unsigned turn) {
    for (; passed <= turn; ++passed) __syncthreads();
  }
  void pass() {}
  void finish(unsigned turns) { take(turns); }
#else
  // A barrier's number must be a constant, or the kernel reserves all 16 and fewer blocks fit.
#define CK_EACH_BARRIER(name, index)                                                       \
  asm volatile("{ .reg .pred a, b, c, d;"                                                  \
               "setp.eq.u32 a, %0, 0; setp.eq.u32 b, %0, 1;"                               \
               "setp.eq.u32 c, %0, 2; setp.eq.u32 d, %0, 3;"                               \
               "@a " name " 1, 64; @b " name " 2, 64; @c " name " 3, 64; @d " name " 4, 64; }" \
               :                                                                           \
               : "r"(index)                                                                \
               : "memory")

  __device__ __forceinline__ void take(unsigned) {
    __syncwarp();
    CK_EACH_BARRIER("bar.sync", warp);
  }
  __device__ __forceinline__ void pass() { CK_EACH_BARRIER("bar.arrive", (warp + 1) % RUNNERS); }
  __device__ __forceinline__ void finish(unsigned turns) {
    if (warp == turns % RUNNERS) take(turns);
  }
#endif
};

// Call f(instruction, warp, wait) for each instruction. f calls wait() once, with its whole warp.
template <class F>
__device__ __forceinline__ void relay(Team block, const Instruction* program, unsigned turns, F f) {
  Baton baton = {block.warp};
  if (baton.warp == RUNNERS - 1) baton.pass();
#pragma unroll 1
  for (unsigned turn = baton.warp; turn < turns; turn += RUNNERS) {
    const Instruction now = program[turn];
    f(now, Team{block.cells, block.lane, 0, 1}, [&] { baton.take(turn); });
    __syncwarp();
    baton.pass();
  }
  baton.finish(turns);
}

}  // namespace ck::whole
