// An explicit Runge-Kutta method, as in methods/explicit/runge_kutta.py.
#pragma once
#include "norm.h"

#if !ROSENBROCK && !NOISE
// Makes the fresh clocks ready for their first stage.
FN void start_method(Work&) {}

// Fills in the attempt's slopes and its end.
STEP_PART void evaluate_stages(const Job&, Work& w, const Interval& step, bool keep) {
  Attempt& a = w.attempt;
  open_attempt(w, step);
  FOR_ENTRIES(d) {
    a.y[d] = w.clocks.y[d];
    a.k[0][d] = w.clocks.slope[d];
  }
  UNROLL for (int s = 1; s < STAGES; s++) evaluate_stage(w, s, stage_cells(w, s, keep), a.k[s], w.clocks.running);
  const V* last = stage_cells(w, STAGES - 1, keep);
  FOR_ENTRIES(d) a.end[d] = FSAL ? last[d] : a.y[d] + a.h * combine(B, STAGES, a.k, d);
}

// The field's value at the last stage.
FN V last_slope(const Work& w, int d) { return w.attempt.k[STAGES - 1][d]; }

// The square of the attempt's error ratio between its ends.
FN V error_between(const Job&, Work&) { return V(); }

// The square of the error ratio by which the next attempt is sized.
FN V expected_error(Clocks&, const Interval&, Error error, M) { return error.end; }
#endif
