// A method for noise, as in methods/stochastic/runge_kutta.py.
#pragma once
#include "norm.h"

#if NOISE
FN void start_method(Work& w) {
  if (LAGS) FOR_ENTRIES(d) w.clocks.lag[d] = only(unless(w.clocks.fresh), w.clocks.lag[d]);
}

FN V stage_point(const Attempt& a, int s, int d) {
  const V y = a.y[d] + a.h * combine(A[s], s, a.k, d);
  return LAGS ? y + S(LAG[s]) * a.lag[d] : y;
}

STEP_PART void evaluate_stages(const Job& job, Work& w, const Interval& step, bool keep) {
  Attempt& a = w.attempt;
  open_attempt(w, step);
  draw_increment(job, w, step.end, step.lands);
  FOR_ENTRIES(d) {
    a.y[d] = w.clocks.y[d];
    a.k[0][d] = w.clocks.slope[d];
    if (LAGS) a.lag[d] = w.clocks.lag[d];
  }
  UNROLL for (int s = 1; s < STAGES; s++) {
    V* const cells = stage_cells(w, s, keep);
    FOR_ENTRIES(d) cells[d] = stage_point(a, s, d);
    cells[TIME] = field_time(w, C[s] * a.length);
    evaluate(w, s, cells, a.k[s], is_diffusion(s) ? M() : w.clocks.running);
  }
  FOR_ENTRIES(d) a.end[d] = a.y[d] + a.h * combine(B, STAGES, a.k, d);
}

FN V last_slope(const Work& w, int d) { return w.attempt.k[STAGES - 1][d]; }
FN V error_between(const Job&, Work&) { return V(); }
FN V expected_error(Clocks&, const Interval&, Error error, M) { return error.end; }

// Moves what the method carries beside y and the slope, on the clocks that have accepted the attempt.
FN void pass_cell(Work& w) {
  const Attempt& a = w.attempt;
  w.clocks.passed += count(a.accepted);
  if (LAGS) FOR_ENTRIES(d) w.clocks.lag[d] = a.accepted ? stage_point(a, STAGES - 1, d) - a.end[d] : a.lag[d];
}
#endif
