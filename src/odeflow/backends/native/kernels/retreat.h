// Pulls the adjoints back through one attempt.
// Step sizes are constants, so the steps of a segment move with its start, and the landing step absorbs
// the difference from its end.
//
// A second set of adjoints carries the estimate of the first's error, as gradients/refinement.py explains.
#pragma once
#include "events_reverse.h"
#include "method_reverse.h"
#include "saltation.h"
#if ONE_CLOCK
#include "lockstep.h"
#else
#include "stepper.h"
#endif

#if !ONE_CLOCK && !NOISE
// Takes in the cotangents of lane l's outputs in this step. The last row of the polynomial is that of y.
FN void pull_outputs(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before, int l) {
  const Long row = w.rows[l];
  const double start = LANE(w.direction, l) * LANE(before.position, l);
  const S h = LANE(w.attempt.h, l), rate = h == 0 ? 0 : 1 / h;
  S few[DEGREE + 1][WIDTH <= 16 ? WIDTH : 1];
  const auto sums = [&](int p) -> S* { return WIDTH <= 16 ? few[p] : w.room->rows[p]; };
  UNROLL for (int p = 0; p <= DEGREE; p++)
    for (int d = 0; d < WIDTH; d++) sums(p)[d] = 0;
  for (Long output = LANE(before.saved, l); output < LANE(w.attempt.interpolated, l); output++) {
    const S since = S(time_of(job, output, row) - start), theta = since * rate;
    FOR_LEAVES(leaf) {
      if (!back.cotangents[leaf]) continue;
      const S* __restrict cotangent = back.cotangents[leaf] + (output * job.rows + row) * width_of(leaf);
      for (int d = 0; d < width_of(leaf); d++) {
        pull_basis(theta, since * cotangent[d], [&](int p, S share) { sums(p)[OFFSETS[leaf] + d] += share; });
        sums(DEGREE)[OFFSETS[leaf] + d] += cotangent[d];
      }
    }
  }
  FOR_ENTRIES(d)
    UNROLL for (int p = 0; p <= DEGREE; p++) LANE(g.polynomial[p][d], l) = sums(p)[d];
}
#endif

// The same outputs depend on their own times, on the step's start and on its size.
APART void pull_output_times(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before, int l) {
  const Long row = w.rows[l];
  const double start = LANE(w.direction, l) * LANE(before.position, l), h = LANE(w.attempt.h, l);
  for (Long output = LANE(before.saved, l); output < LANE(w.attempt.interpolated, l); output++) {
    const double theta = h == 0 ? 0 : (time_of(job, output, row) - start) / h;
    double of_time = 0, of_h = 0;
    for (int leaf = 0; leaf < LEAVES; leaf++)
      for (int d = 0; back.cotangents[leaf] && d < width_of(leaf); d++) {
        const S cotangent = back.cotangents[leaf][(output * job.rows + row) * width_of(leaf) + d];
        if (cotangent == 0) continue;
        of_time += cotangent * LANE(velocity_at(w, OFFSETS[leaf] + d, splat(S(theta))), l);
        of_h -= cotangent * theta * theta * LANE(bend(w, OFFSETS[leaf] + d, splat(S(theta))), l);
      }
    if (back.times) ONCE(back.times[output * job.rows + row] += of_time);
    LANE(g.time, l) -= S(of_time);
    LANE(g.h, l) += S(of_h);
  }
}

APART void pull_jumps(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before) {
  FOR_LANES(l, w.attempt.stopped) {
    const Long row = w.rows[l], jump = job.changes[stop_index(job, LANE(before.segment, l), row)];
    FOR_LEAVES(leaf)
      for (int d = 0; jump >= 0 && back.deltas[leaf] && d < width_of(leaf); d++)
        back.deltas[leaf][(jump * job.rows + row) * width_of(leaf) + d] =
            LANE(w.direction, l) * LANE(g.y[OFFSETS[leaf] + d], l);
  }
}

// Pulls the adjoints back through the attempt that led from `before` to w.clocks. Leaves in `reached` the
// cotangent of all the states that it made, and returns what pull_stages does.
SHARED_ON_CPU M retreat(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before, V* reached) {
  const Attempt& a = w.attempt;
  const bool timed = EVENTS || (!NOISE && back.times);
  if (any(a.stopped)) pull_jumps(job, back, w, g, before);
  g.h = g.time = V();
  clear(g.polynomial);
  const M saved = reached ? a.interpolated > before.saved : M();
#if NOISE
  if (any(saved)) pull_outputs(job, back, w, g, before);
#elif ONE_CLOCK
  if (any(saved)) pull_rows(job, back, w, before, g.polynomial);
#else
  FOR_LANES(l, saved) pull_outputs(job, back, w, g, before, l);
#endif
  if (timed && any(saved)) {
    find_path(w, M());
    FOR_LANES(l, saved) pull_output_times(job, back, w, g, before, l);
  }
  pull_events(job, back, w, g);
  // Rows that the loss does not depend on stay off, so that one on its way to infinity does no harm.
  M on = any_entry(g.y) | any_entry(g.slope) | any_entry(g.deviation);
  for (int p = 0; p <= DEGREE; p++) on |= any_entry(g.polynomial[p]);
#if NOISE
  if (LAGS) on |= any_entry(g.lag);
#endif
  on &= a.accepted;
  for (int d = 0; reached && d < WIDTH; d++) reached[d] = g.y[d] + g.polynomial[DEGREE][d];
  const M fast = any(on) ? pull_stages(w, g, on, timed) : M();

  on = a.restarted & any_entry(g.slope);
  if (any(on)) {
    pull_stage(w, g, 0, g.slope, on);
    FOR_ENTRIES(d) g.slope[d] = only(unless(on), g.slope[d]);
  }
  pull_settling(w, g, before);
  if (!timed) return fast;
  FOR_LANES(l, back.times ? a.lands : M())
    ONCE(back.stops[LANE(before.segment, l) * job.rows + w.rows[l]] += LANE(g.variation, l) + LANE(g.h, l));
  g.variation = g.time + (a.lands ? -g.h : g.variation);
  return fast;
}

// `back` holds the pullback of the gradient, and then that of its error.
FN void retreat_both(const Job& job, const Pullback* back, Work& w, Reversal& r, const Clocks& before) {
  const M fast = retreat(job, back[0], w, r.gradient, before, r.error.deviation);
  if (r.weight == 0 && job.check_gradient && any(fast)) r.weight = 1;
  if (HAS_ERROR && r.weight != 0) {
    FOR_ENTRIES(d) r.error.deviation[d] *= r.weight;
    retreat(job, back[1], w, r.error, before, nullptr);
  }
#if WATCHES
  if (any(w.attempt.accepted & w.attempt.crosses)) pull_switches(back[0], w, r, before);
#endif
}
