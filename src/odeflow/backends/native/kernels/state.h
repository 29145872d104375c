// What a solve carries from step to step. A block is the L rows that step together, each on its own clock.
// As in eager, a position is a time multiplied by its clock's direction.
#pragma once
#include "config.h"
#if ADJOINT
#include "augment.h"
#elif WARP_PER_ROW
#include "warp_field.h"
#else
#include "field.h"
#endif

// All that it takes to go on from here. This is what a checkpoint holds.
struct Clocks {
  T position, stop, due;  // `due` is the position of the next output
  V y[WIDTH], slope[WIDTH];
  V size, ratio;          // the length of step to try, and the error ratio of the last accepted one
  V covered;              // the time gone by since the last check for stiffness and chatter
  V low, high;            // the positions between which the field is called
#if WATCHES
  V sides[SWITCHES], levels[SWITCHES];
  V longest, crossing, since;  // the longest attempt; the latest step across a switch, and the time since
  M refused;                   // the attempts since then whose error came from a jump a few roundings away
#endif
  M running, fresh, retrying, finishing;
  M segment, saved, status, accepted, rejected, evaluations, next_check;
  Long attempts;
};

// What the latest attempt did.
struct Attempt {
  V y[WIDTH], end[WIDTH], k[STAGES][WIDTH];
  V h;
  M accepted, lands, restarted;
#if WATCHES
  V sides[SWITCHES], levels[SWITCHES];  // at its end
  V shorter;                            // a size with which to try again, or zero
  M crosses;
#endif
};

struct Work {
  Inputs inputs;
  Clocks clocks;
  Attempt attempt;
  V polynomial[DEGREE][WIDTH];  // y(t + θh) = y + θh Σₚ polynomial[p] θᵖ
  V scratch[3][WIDTH];
  V atol[WIDTH];
  V direction, span;
  T end;
  Long rows[L];  // lanes past the batch's end repeat its last row, and never run
  alignas(L == 1 ? 64 : sizeof(V)) S row[DEGREE + 1][WIDTH];
  // The field's t, its y, and all that it computes. The reverse pass keeps them for every stage.
#if ONE_CLOCK
  V (*cells)[CELLS];  // those of the thread, which takes many blocks in turn
  V largest;          // the square of the largest entry that was measured
#else
  alignas(L == 1 ? 64 : sizeof(V)) V cells[REVERSIBLE ? STAGES + 1 : 1][CELLS];
#endif
#if ONE_CLOCK && ADJOINT
  Stage* stages;
  Long all_rows;
#endif
};

#if ROWS_IN_LANES || defined(__CUDACC__)
#define FOR_ENTRIES(d) UNROLL_BY_4 for (int d = 0; d < WIDTH; d++)
#else  // The compiler makes vectors of these loops, and unrolling them too would only cost it time.
#define FOR_ENTRIES(d) _Pragma("GCC ivdep") for (int d = 0; d < WIDTH; d++)
#endif
#define FOR_LEAVES(leaf) UNROLL for (int leaf = 0; leaf < LEAVES; leaf++)

FN int width_of(int leaf) { return OFFSETS[leaf + 1] - OFFSETS[leaf]; }

FN int leaf_of(int d) {
  int leaf = 0;
  UNROLL for (int next = 1; next < LEAVES; next++) leaf += d >= OFFSETS[next];
  return leaf;
}

FN void fail(Clocks& c, M failed, Status status) {
  c.status = failed ? M() + I(status) : c.status;
  c.running &= unless(failed);
}

FN void copy_lane(const Clocks& source, int from, Clocks& c, int l) {
  LANE(c.position, l) = LANE(source.position, from);
  LANE(c.stop, l) = LANE(source.stop, from);
  LANE(c.due, l) = LANE(source.due, from);
  // From `y` to `next_check`, every member has lanes of one size.
  const int vectors = &c.next_check + 1 - (M*)c.y;
  for (int i = 0; i < vectors; i++) LANE(((M*)c.y)[i], l) = LANE(((const M*)source.y)[i], from);
}
