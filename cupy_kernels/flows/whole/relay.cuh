// Runs a long row of small instructions, each of which needs the one before, as sampling does.
//
// The block's four warps take them in turn. While it awaits its turn, a warp fetches its
// instruction and weights, and sums over the columns that the last three instructions leave alone.
#pragma once
#include "tile.cuh"

namespace ck::whole {

constexpr unsigned RUNNERS = 4;

// Passes the turn from warp to warp: warp w meets the one before it at barrier w + 1. Both wait
// there. It costs no more than if the first only arrived, and racecheck can follow it.
struct Baton {
  unsigned warp;
#ifdef CK_EMULATOR
  // The emulator has one barrier, which here stands before every turn.
  unsigned passed = 0;

  void take(unsigned turn) {
    for (; passed <= turn; ++passed) __syncthreads();
  }
  void pass_to(unsigned) {}
  void finish(unsigned turns) { take(turns); }
#else
  __device__ __forceinline__ void take(unsigned) {
    __syncwarp();
    pass_to(warp);
  }
  // A barrier's number must be a constant, or the kernel reserves all 16 and fewer blocks fit.
  // The two warps meet at different instructions, which `bar.sync` would not allow.
  __device__ __forceinline__ void pass_to(unsigned taker) {
    asm volatile(
        "{ .reg .pred a, b, c, d;"
        "setp.eq.u32 a, 0, %0; setp.eq.u32 b, 1, %0; setp.eq.u32 c, 2, %0; setp.eq.u32 d, 3, %0;"
        "@a barrier.sync 1, 64; @b barrier.sync 2, 64;"
        "@c barrier.sync 3, 64; @d barrier.sync 4, 64; }"
        :
        : "r"(taker)
        : "memory");
  }
  __device__ __forceinline__ void finish(unsigned) {}
#endif
};

// Call f(instruction, warp, wait) for each instruction. f calls wait() once, with its whole warp.
// Empty turns fill the last round, so that no warp is left waiting.
template <class F>
__device__ __forceinline__ void relay(Team block, const Instruction* program, unsigned turns, F f) {
  Baton baton = {block.warp};
  const unsigned end = ceil_div(turns, RUNNERS) * RUNNERS;
#pragma unroll 1
  for (unsigned turn = baton.warp; turn < end; turn += RUNNERS) {
    if (baton.warp == RUNNERS - 1) baton.pass_to(0);
    if (turn < turns) {
      const Instruction now = program[turn];
      f(now, Team{block.cells, block.lane, 0, 1}, [&] { baton.take(turn); });
    } else {
      baton.take(turn);
    }
    __syncwarp();
    if (baton.warp < RUNNERS - 1) baton.pass_to(baton.warp + 1);
  }
  baton.finish(end);
}

}  // namespace ck::whole
