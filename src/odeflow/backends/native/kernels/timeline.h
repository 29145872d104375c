// Where each clock starts, lands and calls the field, as in integrate/timeline.py.
#pragma once
#include "job.h"
#include "state.h"

FN double time_of(const Job& job, Long output, Long row) {
  return job.times[job.time_columns > 1 ? output * job.rows + row : output];
}

FN Long stop_index(const Job& job, Long segment, Long row) {
  return job.stop_columns > 1 ? segment * job.rows + row : segment;
}

// The neighbour of x in the direction of `sign`.
FN S nudged(S x, int sign) {
  if (x == 0) return sign * m::TINY;
  return bits_as<S>(bits_as<I>(x) + (x > 0 ? sign : -sign));
}

// Aims lane l at the end of its segment. The field is called one unit in the last place inside each stop.
FN void enter_segment(const Job& job, Work& w, int l) {
  Clocks& c = w.clocks;
  const Long row = w.rows[l], segment = LANE(c.segment, l);
  const bool finishing = !job.stops || segment == job.last[stop_index(job, 0, row)];
  const double stop = finishing ? LANE(w.end, l) : job.stops[stop_index(job, segment, row)];
  const S start = S(LANE(c.position, l));
  const bool after_jump = segment ? job.nudges_stops : job.nudges_ends;
  const bool before_jump = finishing ? job.nudges_ends : job.nudges_stops;
  const S low = after_jump ? nudged(start, 1) : start, high = before_jump ? nudged(S(stop), -1) : S(stop);
  LANE(c.stop, l) = stop;
  LANE(c.low, l) = low > high ? S(stop) : low;
  LANE(c.high, l) = low > high ? S(stop) : high;
  LANE(c.finishing, l) = finishing ? YES : 0;
#if NOISE
  LANE(c.passed, l) = I(w.cells.before(job, l, LANE(c.position, l)));
  LANE(c.landing, l) = w.cells.before_landing(job, l, stop);
#endif
}

FN void load_tolerances(const Job& job, Work& w, int l, Long row) {
  const auto least = [](double atol) { return S(atol > SMALLEST_ATOL ? atol : SMALLEST_ATOL); };
  FOR_LEAVES(leaf)
    for (int d = 0; d < width_of(leaf); d++) {
      const Long at = row * width_of(leaf) + d;
      LANE(w.rtol[OFFSETS[leaf] + d], l) = job.rtols[leaf] ? job.rtols[leaf][at] : S(job.rtol[leaf]);
      LANE(w.atol[OFFSETS[leaf] + d], l) = least(job.atols[leaf] ? job.atols[leaf][at] : job.atol[leaf]);
    }
  for (int d = FIELD_WIDTH; d < WIDTH; d++) {
    LANE(w.rtol[d], l) = S(job.adjoint_rtol);
    LANE(w.atol[d], l) = least(d < 2 * FIELD_WIDTH ? job.adjoint_atol : job.gradient_atol);
  }
}

FN void load_lane(const Job& job, Work& w, int l, Long row) {
  const double start = time_of(job, 0, row), end = time_of(job, job.outputs - 1, row);
  const double sign = end < start || (ADJOINT && end == start) ? -1 : 1;  // a clock without a span runs forward
  w.rows[l] = row;
  enter_room(w, w.room);
  LANE(w.direction, l) = S(sign);
  LANE(w.span, l) = S(sign * (end - start));
  LANE(w.end, l) = sign * end;
  load_tolerances(job, w, l, row);
#if NOISE
  w.cells.load(job, l, row);
#endif
  load_row(w.inputs, job.tensors, l, row, job.rows);
#if HAS_MASS
  for (int i = 0; i < WIDTH * WIDTH; i++) LANE(w.mass[i / WIDTH][i % WIDTH], l) = job.mass[row * WIDTH * WIDTH + i];
#endif
}

// Makes `w` ready for the rows from `first_row` on.
APART void load_block(const Job& job, Work& w, Long first_row) {
  for (int l = 0; l < L; l++) load_lane(job, w, l, first_row + l < job.rows ? first_row + l : job.rows - 1);
#if KEEPS
  Activations* const all = (Activations*)((Long(job.activations) + 63) / 64 * 64);
  w.store = {all + first_row / L, (job.rows + L - 1) / L, job.kept_attempts, false};
#endif
#if FRAMES
  w.frame = nullptr;
#endif
}

APART void start_clocks(const Job& job, Work& w, Long first_row) {
  Clocks& c = w.clocks;
  clear(c);
  for (int l = 0; l < L; l++) {
    const Long row = w.rows[l];
    FOR_LEAVES(leaf)
      for (int d = 0; d < width_of(leaf); d++) LANE(c.y[OFFSETS[leaf] + d], l) = job.y0[leaf][row * width_of(leaf) + d];
    LANE(c.position, l) = LANE(c.due, l) = LANE(w.direction, l) * time_of(job, 0, row);
    LANE(c.running, l) = first_row + l < job.rows ? YES : 0;
    enter_segment(job, w, l);
  }
  c.size = splat(S(job.first_step));
  c.ratio = splat(1);
#if WATCHES
  for (V& side : c.sides) side = splat(S(NOT_A_NUMBER));
#endif
#if EVENTS
  for (Side& side : c.events) side.last = -INF;
  c.is_lost = c.running;
#endif
  c.next_check += stiffness::CHECK_EVERY;
  c.fresh = c.running;
  V broken = V();
  FOR_ENTRIES(d) broken += c.y[d] * S(0);
  fail(c, broken != 0, BAD_START);
}

// Signals are read at this position, in float64: the field's own t would blur a long one.
FN void read_signals_at(const Work& w, T position) {
  const T now = widen(w.direction) * position;
  if (READS_SIGNALS) w.inputs.now = ONE_CLOCK ? T(LANE(now, 0)) : now;
}

// The field's t, that far ahead of the clocks.
FN V field_time(const Work& w, const Clocks& c, T ahead) {
  if (READS_SIGNALS) {
    const T low = beside(c.position, 1), high = beside(c.stop, -1), position = c.position + ahead;
    read_signals_at(w, earlier_of(later_of(position, low), high));
  }
  if (!USES_TIME) return V();
  const V t = w.direction * m::at_most(m::at_least(narrow(c.position + ahead), c.low), c.high);
  return ONE_CLOCK ? splat(LANE(t, 0)) : t;  // Idle lanes must take the same branches as the others.
}

FN V field_time(const Work& w, T ahead) { return field_time(w, w.clocks, ahead); }

// Takes the clocks that have landed on a stop through its jump, into the next segment.
APART void pass_stops(const Job& job, Work& w, M stopped) {
  Clocks& c = w.clocks;
  FOR_LANES(l, stopped) {
    const Long row = w.rows[l], jump = job.changes[stop_index(job, LANE(c.segment, l), row)];
    if (jump >= 0)
      FOR_LEAVES(leaf) {
        const S* delta = job.deltas[leaf] + (jump * job.rows + row) * width_of(leaf);
        for (int d = 0; d < width_of(leaf); d++) LANE(c.y[OFFSETS[leaf] + d], l) += LANE(w.direction, l) * delta[d];
      }
    LANE(c.segment, l) += 1;
    enter_segment(job, w, l);
  }
}
