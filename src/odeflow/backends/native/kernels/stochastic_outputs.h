// The outputs of a step with noise: on its chord, plus the diffusion at its start times W's way off its own.
#pragma once
#include "method.h"

#if NOISE
// Evaluates that second term in the spare cells, for the `wanted` lanes. Returns those on which it is not zero.
FN M evaluate_gap(const Job& job, Work& w, const Clocks& before, const T& position, M wanted, V* value) {
  const M inside = find_gap(job, w, before, position, wanted, w.inputs.noise);
  if (!any(inside)) return inside;
  V* const cells = spare_cells(w);
  FOR_ENTRIES(d) cells[d] = stage_point(w.attempt, 1, d);
  cells[TIME] = field_time(w, before, T());
  diffusion::field(w.inputs, cells, value);
  return inside;
}

// Calls use(entry, leaf, place) for each entry of lane l's state, with its place in that output of its leaf.
template <class Use> FN void for_places(const Job& job, const Work& w, int l, Long output, Use use) {
  FOR_LEAVES(leaf) {
    const Long first = (output * job.rows + w.rows[l]) * width_of(leaf);
    UNROLL_BY_4 for (int d = 0; d < width_of(leaf); d++) use(OFFSETS[leaf] + d, leaf, first + d);
  }
}

// Writes the output that is due on those lanes.
FN void write_output(const Job& job, Work& w, M lanes, M is_at_end) {
  const Clocks& c = w.clocks;
  const Attempt& a = w.attempt;
  V *const state = w.scratch[1], *const gap = w.scratch[0];
  const V since = w.direction * narrow(c.due - c.position);
  FOR_ENTRIES(d) state[d] = is_at_end ? a.end[d] : a.y[d] + since * combine(B, STAGES, a.k, d);
  const M inside = evaluate_gap(job, w, c, c.due, lanes & (since != 0) & unless(is_at_end), gap);
  if (any(inside)) FOR_ENTRIES(d) state[d] += only(inside, gap[d]);
  FOR_LANES(l, lanes)
    for_places(job, w, l, LANE(c.saved, l), [&](int d, int leaf, Long place) {
      job.ys[leaf][place] = LANE(state[d], l);
      if (d == OFFSETS[leaf]) PREFETCH(job.ys[leaf] + place + job.rows * width_of(leaf));  // The next one's is far off.
    });
}

// Moves the cursors past the outputs of the step that ends at `end`, and writes them if asked to.
SHARED_ON_CPU void save_block(const Job& job, Work& w, const T& end, M due, M closed, bool write) {
  Clocks& c = w.clocks;
  for (;;) {
    const V ahead = narrow(c.due - end);
    due &= (ahead < 0) | (closed & (ahead == 0));
    if (!any(due)) return;
    if (write) write_output(job, w, due, ahead == 0);
    c.saved += count(due);
    FOR_LANES(l, due)
      LANE(c.due, l) = LANE(c.saved, l) < job.outputs ? LANE(w.direction, l) * time_of(job, LANE(c.saved, l), w.rows[l]) : INF;
  }
}
#endif
