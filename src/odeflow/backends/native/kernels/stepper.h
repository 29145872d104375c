// The loop: an attempt by the method, judged by the controller, and saved.
#pragma once
#include "events.h"
#include "guards.h"
#include "saver.h"
#include "switches.h"
#include "tape.h"

// Moves the clocks that have accepted the attempt. `write` saves their outputs.
STEP_PART void commit(const Job& job, Work& w, const Interval& interval, bool write) {
  Clocks& c = w.clocks;
  Attempt& a = w.attempt;
  c.attempts++;
  a.lands = a.accepted & interval.lands;
  const M landed = a.lands & unless(has_fired(w)), finished = landed & c.finishing;
  a.stopped = landed & unless(c.finishing);

  // An output on a stop is left to the next step, which starts after the jump; going backward, it is not.
  const M due = a.accepted & (narrow(c.due - interval.end) <= 0);
  if (any(due)) save_block(job, w, interval.end, due, ADJOINT ? due : finished | (w.direction < 0), write);
#if NOISE
  pass_cell(w);
#endif
  a.interpolated = c.saved;
  if (DENSE) extend_path(job, w, interval.end);
  FOR_ENTRIES(d) {
    c.y[d] = a.accepted ? a.end[d] : a.y[d];
    if (FSAL) c.slope[d] = a.accepted ? a.k[STAGES - 1][d] : a.k[0][d];
  }
  pass_switches(w, interval);
  c.position = choose(a.accepted, interval.end, c.position);
  c.covered += only(a.accepted, interval.size);
  c.accepted += count(a.accepted & ((interval.size > 0) | unless(landed)));
  c.running &= unless(finished);
  c.fresh = a.stopped;
#if HAS_MASS
  c.is_settled = M();
#endif
  if (!ADJOINT && any(a.stopped)) pass_stops(job, w, a.stopped);
  pass_events(job, w, write);
}

#if ONE_CLOCK
// Leaves the attempt's errors in scratch[0], in tolerances: NaN where it is not finite, and zero on fixed steps.
APART void scale_errors(const Job& job, Work& w) {
  const Attempt& a = w.attempt;
  V* __restrict errors = w.scratch[0];
  FOR_ENTRIES(d) errors[d] = a.end[d] * S(0);
  if (has_fixed_steps(job)) return;
  FOR_ENTRIES(d) errors[d] += scaled_error(w, E, d);
  if (HAS_COARSE_ERROR) {
    const V share = m::sqrt(error_share(job, w, mean_square(job, [&](int d) { return errors[d]; })));
    FOR_ENTRIES(d) errors[d] *= share;
  }
  error_between(job, w);
}
#else
// Tries a step on every running clock. `keep` keeps each stage's cells.
APART void advance(const Job& job, Work& w, bool write, bool keep) {
  Clocks& c = w.clocks;
  Attempt& a = w.attempt;
  restart(w);
  guard(job, w);
  Interval interval = next_interval(job, w);
  const M is_first_try = unless(c.retrying);
  evaluate_stages(job, w, interval, keep);
  read_switches(job, w, keep);
  V broken = V();
  FOR_ENTRIES(d) broken += a.end[d] * S(0);
  if (has_fixed_steps(job)) {
    fail(c, c.running & (broken != 0), NOT_FINITE);
    a.accepted = c.running;
  } else {
    const V squared = mean_square(job, [&](int d) { return scaled_error(w, E, d); });
    const Error error{squared * error_share(job, w, squared) + broken, error_between(job, w)};
    const V shorter = cut_short(job, w, interval, interval.smallest);
    count_refusals(job, w, error.end);
    a.accepted = judge_near_switches(job, c, interval, error, shorter);
  }
  locate_events(job, w, interval, is_first_try);
  commit(job, w, interval, write);
}

FN void repeat_step(const Job& job, Work& w, bool keep) { advance(job, w, false, keep); }

// Solves the rows from `first_row` on. `interrupted()` is asked before every attempt.
template <class Interrupted> FN void solve_block(const Job& job, Work& w, Long first_row, Interrupted interrupted) {
  const bool taped = REVERSIBLE && job.tape;
  Tape tape(job, first_row / L);
  if (taped) ONCE(clear(*tape.header));
  load_block(job, w, first_row);
  start_clocks(job, w, first_row);
  while (any(w.clocks.running)) {
    if (interrupted()) return;
    if (taped && w.clocks.attempts % STRETCH == 0) ONCE(tape.offer(w.clocks));
    advance(job, w, true, false);
  }
  if (taped) ONCE(tape.header->length = w.clocks.attempts);
  for (int l = 0; l < L && first_row + l < job.rows; l++) finish_row(job, w, l);
}
#endif
