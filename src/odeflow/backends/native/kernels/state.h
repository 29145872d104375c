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
#include "cells.h"

// What is known of an event's condition between two steps, as in integrate/events/sides.py.
struct Side {
  T last;
  V value, side, peak, offset, blur, reach;
  M due;
};

// All that it takes to go on from here. This is what a checkpoint holds.
struct Clocks {
#if EVENTS
  Side events[EVENTS];
  M is_lost, halted;      // whether their sides are to be found anew; and whether one has stopped the clock
#endif
  T position, stop, due;  // `due` is the position of the next output
  V y[WIDTH], slope[WIDTH];
  V size, ratio;          // the length of step to try, and the error ratio of the last accepted one
  V covered;              // the time gone by since the last check for stiffness and chatter
  V low, high;            // the positions between which the field is called
#if ROSENBROCK
  V last_error, last_size;  // of the last accepted step, or zero after a restart
#endif
#if NOISE
  V lag[LAGS ? WIDTH : 1];
  M passed, landing;  // the whole cells before the clock, and those before the step that will land on its stop
#endif
#if HAS_MASS
  V given[WIDTH];           // y before it was made consistent
  M is_settled;
#endif
#if WATCHES
  V sides[SWITCHES], levels[SWITCHES];
  V longest, crossing, since;  // the longest attempt; the latest step across a switch, and the time since
  M refused;                   // the attempts since then whose error came from a jump a few roundings away
#endif
  M running, fresh, retrying, finishing;
  M segment, saved, recorded, status, accepted, rejected, evaluations, next_check;
  Long attempts;
};

// What the latest attempt did.
struct Attempt {
  T length;
  V y[WIDTH], end[WIDTH], k[ALL_STAGES][WIDTH];
  V h;
  M accepted, lands, stopped, restarted;
  bool has_path;
  M interpolated;  // how many outputs lie before its end
#if ROSENBROCK
  V last_slope[WIDTH], between;
#endif
#if NOISE
  Increment noise;
  Cut cut;
  bool is_whole;  // whether it spans its cell on every clock
  V lag[LAGS ? WIDTH : 1];
#endif
#if EVENTS
  V theta, time;   // where an event has fired
  M fired, event, rooted, terminal, piled_up;
#endif
#if WATCHES
  V sides[SWITCHES], levels[SWITCHES];  // at its end
  V shorter;                            // a size with which to try again, or zero
  M crosses;
#endif
};

// A matrix for each lane, and its LU factors in its place.
struct Factors {
  struct Swap {
    int first, second;
    M lanes;
  };
  V entries[WIDTH][WIDTH];
  Swap swaps[WIDTH * (L < WIDTH ? L : WIDTH)];
  int swapped;
};

// What an attempt needs only while it is made, or pulled back. On one clock, a thread's blocks share it.
struct Room {
  // The field's t, its y, and all that it computes. The reverse pass keeps them for every stage.
  alignas(L == 1 ? 64 : sizeof(V)) V cells[REVERSIBLE ? ALL_STAGES + 1 : 1][CELLS];
  alignas(L == 1 ? 64 : sizeof(V)) V temporaries[TEMPORARIES];
  // The polynomial and y, or their cotangents, row by row: those of a whole block on one clock, or else of one row.
  alignas(L == 1 ? 64 : sizeof(V)) S rows[DEGREE + 1][ONE_CLOCK ? L * WIDTH : WIDTH];
#if ROSENBROCK
  V linear_cells[linear::CELLS];
  V jacobian[WIDTH][WIDTH + 1];  // The last column is ∂f/∂t.
  Factors factors[1 + HAS_MASS];
#endif
#if EVENTS
  V event_cells[EVENT_CELLS], event_cotangents[EVENT_CELLS];
#endif
};

// The evaluations of one attempt, which spare the reverse pass their repetition.
struct Activations {
  alignas(64) V cells[ALL_STAGES][CELLS];
  V k[STAGES][WIDTH];
};

// What the reverse pass keeps of an attempt while it repeats the later ones of a stretch.
struct Frame {
  Clocks before;
  Attempt attempt;
  alignas(64) V cells[ALL_STAGES][CELLS];
};

// The attempts from one checkpoint to the next. They are repeated once, into frames that stay in a cache.
constexpr Long FITTING_FRAMES = (1 << 20) / sizeof(Frame);
constexpr int STRETCH = !FRAMES || FITTING_FRAMES < 1 ? 1 : FITTING_FRAMES < 16 ? FITTING_FRAMES : 16;

struct Work {
  Inputs inputs;
  Clocks clocks;
  Attempt attempt;
  V polynomial[DEGREE][WIDTH];  // y(t + θh) = y + θh Σₚ polynomial[p] bₚ(θ); see stages.h
  V scratch[3][WIDTH];
  V atol[WIDTH], rtol[WIDTH];
#if HAS_MASS
  V mass[WIDTH][WIDTH];
#endif
#if NOISE
  Cells cells;
#endif
  V direction, span;
  T end;
  Long rows[L];  // lanes past the batch's end repeat its last row, and never run
#if ONE_CLOCK
  Room* room;
  struct Findings* findings;
#else
  Room room[1];
#endif
#if KEEPS
  struct {
    Activations* first;
    Long pitch, length;
    bool is_filled;
  } store;
  Activations* kept;
#endif
#if FRAMES
  Frame* frame;  // that of the attempt, in the reverse pass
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

// On one clock, a block goes into the room of whichever thread takes it.
FN void enter_room(Work& w, Room* room) {
#if ONE_CLOCK
  w.room = room;
#endif
  w.inputs.temporaries = room->temporaries;
}

FN int width_of(int leaf) { return OFFSETS[leaf + 1] - OFFSETS[leaf]; }

FN void fail(Clocks& c, M failed, int status) {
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
