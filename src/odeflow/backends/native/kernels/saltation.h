// The gradient's jump at a switch of the field; integrate/switches/saltation.py has the mathematics.
#pragma once
#include "adjoints.h"
#include "switches.h"

#if WATCHES && REVERSIBLE
APART void evaluate_at_start(Work& w, const Clocks& before, V* slope) {
  V* cells = spare_cells(w);
  FOR_ENTRIES(d) cells[d] = w.attempt.y[d];
  cells[TIME] = field_time(w, before, T());
  field(w.inputs, cells, slope);
}

// The field at the start of the attempt, with each switch that the stop before it has passed put back.
APART void undo_switches_on_stop(Work& w, const Clocks& before, V* slope) {
  evaluate_at_start(w, before, slope);
  for (int j = 0; j < SWITCHES; j++) {
    const M passed = differ(spare_cells(w)[SIDES[j]], before.sides[j]);
    if (READS_Y[j] || !any(passed)) continue;
    w.inputs.forced[j] = passed ? before.sides[j] : w.inputs.forced[j];
    evaluate_at_start(w, before, slope);
  }
}

// Pulls a cotangent of level j back into g.cells, and on the lanes that are `on` into the sums.
APART void pull_level(Work& w, Adjoints& g, int j, V cotangent, M on) {
  clear(g.cells);
  clear(g.k[0]);
  g.cells[LEVELS[j]] = cotangent;
  pull(w.inputs, g.sums, spare_cells(w), g.cells, g.k[0], on);
}

// Adds λ·Δf · δg / g′, and returns the lanes on which that is not zero.
APART M pull_jump(Work& w, Adjoints& g, int j, const V* jump, V rate, M on) {
  V power = V();
  for (int d = 0; d < WIDTH; d++) power += g.deviation[d] * jump[d];
  on &= power != 0;
  pull_level(w, g, j, only(on, power / rate), on);
  FOR_ENTRIES(d) g.y[d] += only(on, g.cells[d]);
  g.variation += only(on, g.cells[TIME]);
  return on;
}

// For the attempt that has just been pulled back. Its switches are flipped one at a time, at its start.
SELDOM void pull_switches(const Pullback& back, Work& w, Reversal& r, const Clocks& before) {
  const Attempt& a = w.attempt;
  const V* cells = spare_cells(w);
  V *forced = w.inputs.forced, *slope = w.scratch[0], *jump = w.scratch[1], *incoming = w.scratch[2];
  // Every switch meets λ as it is beyond them all, without the step's own outputs. The deviations hold that.
  FOR_ENTRIES(d) r.gradient.deviation[d] = r.gradient.y[d] - r.gradient.polynomial[DEGREE][d];
  FOR_ENTRIES(d) r.error.deviation[d] = r.error.y[d];
  undo_switches_on_stop(w, before, slope);
  FOR_ENTRIES(d) incoming[d] = slope[d];
  for (int j = 0; j < SWITCHES; j++) {
    M on = differ(cells[SIDES[j]], a.sides[j]) & a.accepted & a.crosses;
    if (!any(on)) continue;
    forced[j] = on | unless(before.running) ? a.sides[j] : forced[j];
    evaluate_at_start(w, before, jump);
    pull_level(w, r.gradient, j, splat(1), M());
    V rate = r.gradient.cells[TIME], change = V();
    for (int d = 0; d < WIDTH; d++) {
      // A branch may be NaN before its switch.
      const V after = m::finite(jump[d]) ? jump[d] : last_slope(w, d);
      jump[d] = after - slope[d];
      slope[d] = after;
      rate += r.gradient.cells[d] * incoming[d];
      change += r.gradient.cells[d] * jump[d];
    }
    on &= m::abs(rate) > 0;
    const M matters = pull_jump(w, r.gradient, j, jump, rate, on);
    FOR_LANES(l, matters & (rate * (rate + change) < 0)) *back.slides = 1;
    if (r.weight != 0) pull_jump(w, r.error, j, jump, rate, on);
  }
  for (int j = 0; j < SWITCHES; j++) forced[j] = splat(S(NOT_A_NUMBER));
  clear(r.gradient.deviation);
}
#endif
