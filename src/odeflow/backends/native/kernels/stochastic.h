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
  draw_increment(job, w, step.end);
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

// For each of the outputs from `first` up to `last` that lies inside the attempt, evaluates the diffusion at its
// start times W's way off the chord. Calls use(output, lanes, value), with the evaluation in the spare cells.
template <class Use> FN void for_bridged(const Job& job, Work& w, const Clocks& before, M first, M last, Use use) {
  const Increment& noise = w.attempt.noise;
  for (M output = first; any(output < last); output += 1) {
    T position = before.position;
    FOR_LANES(l, output < last) LANE(position, l) = LANE(w.direction, l) * time_of(job, LANE(output, l), w.rows[l]);
    const T fraction = fraction_at(job, w, position);
    const M inside = (narrow(fraction - noise.ends[0]) != 0) & (narrow(fraction - noise.ends[1]) != 0);
    if (!any(inside)) continue;
    find_gap(job, w, choose(inside, fraction, T()), w.inputs.noise);
    for (int i = 0; i < DRAWS; i++) w.inputs.noise[i] = only(inside, w.inputs.noise[i]);
    V* const cells = spare_cells(w);
    FOR_ENTRIES(d) cells[d] = stage_point(w.attempt, 1, d);
    cells[TIME] = field_time(w, before, T());
    diffusion::field(w.inputs, cells, w.scratch[0]);
    use(output, inside, w.scratch[0]);
  }
}

// Adds the noise to the outputs from `first` on, which have been written on the attempt's chord.
APART void add_bridges(const Job& job, Work& w, M first) {
  for_bridged(job, w, w.clocks, first, w.clocks.saved, [&](M output, M lanes, const V* value) {
    FOR_LANES(l, lanes)
      FOR_LEAVES(leaf) {
        S* const out = job.ys[leaf] + (LANE(output, l) * job.rows + w.rows[l]) * width_of(leaf);
        ONCE(for (int d = 0; d < width_of(leaf); d++) out[d] += LANE(value[OFFSETS[leaf] + d], l));
      }
  });
}

// What the method carries beside y and the slope, on the clocks that have accepted the attempt.
FN void pass_lag(Work& w) {
  const Attempt& a = w.attempt;
  if (LAGS) FOR_ENTRIES(d) w.clocks.lag[d] = a.accepted ? stage_point(a, STAGES - 1, d) - a.end[d] : a.lag[d];
}
#endif
