// Completes the warp operations whose lanes have all arrived.
#pragma once

#include "races.h"

#define FOR_EACH_LANE(lane, lanes)           \
  for (unsigned rest_##lane = (lanes), lane; \
       rest_##lane && (lane = __builtin_ctz(rest_##lane), true); rest_##lane &= rest_##lane - 1)

static const char* name_of(Warp operation) {
  switch (operation) {
    case Warp::sync: return "__syncwarp";
    case Warp::active_mask: return "__activemask";
    case Warp::shuffle: return "__shfl_sync";
    case Warp::shuffle_up: return "__shfl_up_sync";
    case Warp::shuffle_down: return "__shfl_down_sync";
    case Warp::shuffle_xor: return "__shfl_xor_sync";
    case Warp::ballot: return "__ballot_sync";
    case Warp::all: return "__all_sync";
    case Warp::any: return "__any_sync";
    case Warp::uniform: return "__uni_sync";
    case Warp::match_any: return "__match_any_sync";
    case Warp::match_all: return "__match_all_sync";
    case Warp::add: return "__reduce_add_sync";
    case Warp::min_signed: case Warp::min_unsigned: return "__reduce_min_sync";
    case Warp::max_signed: case Warp::max_unsigned: return "__reduce_max_sync";
    case Warp::bit_and: return "__reduce_and_sync";
    case Warp::bit_or: return "__reduce_or_sync";
    case Warp::bit_xor: return "__reduce_xor_sync";
  }
  return "";
}

// As PTX's shfl.sync: a source out of range is the lane itself.
static int source_lane(const Thread& thread, int lane) {
  const int operand = thread.operand & (WARP - 1);
  const int first = lane & -thread.width, last = first + thread.width - 1;
  switch (thread.operation) {
    case Warp::shuffle_up: return lane - operand >= first ? lane - operand : lane;
    case Warp::shuffle_down: return lane + operand <= last ? lane + operand : lane;
    case Warp::shuffle_xor: return (lane ^ operand) <= last ? lane ^ operand : lane;
    default: return first | (operand & (thread.width - 1));
  }
}

static unsigned lanes_holding(const Thread* warp, unsigned group, Bits value) {
  unsigned lanes = 0;
  FOR_EACH_LANE(lane, group) lanes |= unsigned(warp[lane].value == value) << lane;
  return lanes;
}

static unsigned combine(Warp operation, unsigned a, unsigned b) {
  switch (operation) {
    case Warp::add: return a + b;
    case Warp::min_signed: return int(a) < int(b) ? a : b;
    case Warp::max_signed: return int(a) > int(b) ? a : b;
    case Warp::min_unsigned: return a < b ? a : b;
    case Warp::max_unsigned: return a > b ? a : b;
    case Warp::bit_and: return a & b;
    case Warp::bit_or: return a | b;
    default: return a ^ b;
  }
}

static Bits result_for(const Thread* warp, unsigned group, unsigned lane) {
  const Thread& thread = warp[lane];
  switch (thread.operation) {
    case Warp::sync:
    case Warp::active_mask: return group;
    case Warp::shuffle:
    case Warp::shuffle_up:
    case Warp::shuffle_down:
    case Warp::shuffle_xor: {
      // What an absent lane gives is undefined, which is harmless only if it is discarded.
      const int source = source_lane(thread, lane);
      return group >> source & 1 ? warp[source].value : ~Bits(0);
    }
    case Warp::ballot: return group & ~lanes_holding(warp, group, 0);
    case Warp::all: return lanes_holding(warp, group, 0) == 0;
    case Warp::any: return lanes_holding(warp, group, 0) != group;
    case Warp::uniform: {
      const unsigned against = lanes_holding(warp, group, 0);
      return against == 0 || against == group;
    }
    case Warp::match_any: return lanes_holding(warp, group, thread.value);
    case Warp::match_all: return lanes_holding(warp, group, thread.value) == group ? group : 0;
    default: {
      unsigned total = thread.value;
      FOR_EACH_LANE(other, group & ~(1u << lane)) {
        total = combine(thread.operation, total, warp[other].value);
      }
      return total;
    }
  }
}

static bool wait_together(const Thread& a, const Thread& b) {
  return b.status == Status::in_warp_operation && a.operation == b.operation &&
      a.mask == b.mask && (a.operation != Warp::active_mask || a.value == b.value);
}

// Returns whether any lane was released. As on a GPU, lanes that have exited are not waited for.
static bool complete_warp_operations(Thread* warp, int size, bool some_lane_yielded) {
  // A lane that has only given up its turn has not diverged, unless it seems to spin.
  constexpr int PATIENCE = 64;
  static int yields[MAX_THREADS / WARP];
  int& in_a_row = yields[number_of(warp) / WARP];
  in_a_row = some_lane_yielded ? (in_a_row + 1) % PATIENCE : 0;
  unsigned living = 0, waiting = 0;
  for (int lane = 0; lane < size; ++lane) {
    living |= unsigned(warp[lane].status != Status::exited) << lane;
    waiting |= unsigned(warp[lane].status == Status::in_warp_operation) << lane;
  }
  bool released = false;
  while (waiting) {
    const Thread& leader = warp[__builtin_ctz(waiting)];
    unsigned group = 0;
    FOR_EACH_LANE(lane, waiting) group |= unsigned(wait_together(leader, warp[lane])) << lane;
    waiting &= ~group;
    const bool takes_any = leader.operation == Warp::active_mask;
    if (takes_any ? in_a_row != 0 : group != (leader.mask & living)) continue;
    FOR_EACH_LANE(lane, group) {
      warp[lane].result = result_for(warp, group, lane);
      warp[lane].status = Status::ready;
    }
    released = true;
  }
  if (released) note_warp_barrier(number_of(warp) / WARP);
  return released;
}
