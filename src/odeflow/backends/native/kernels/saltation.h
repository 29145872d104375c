// The gradient's jump at a switch of the field; integrate/switches/saltation.py has the mathematics.
#pragma once
#include "adjoints.h"
#include "switches.h"

#if WATCHES && REVERSIBLE
// The field at the start of the attempt, that far ahead in t alone.
APART void evaluate_at_start(Work& w, const Clocks& before, V ahead, V* slope) {
  V* cells = spare_cells(w);
  FOR_ENTRIES(d) cells[d] = w.attempt.y[d];
  cells[TIME] = field_time(w, before, widen(ahead));
  field(w.inputs, cells, slope);
}

// ∂g/∂t by a central difference, since the field's own pull follows t only if the times need gradients.
APART V rate_in_time(Work& w, const Clocks& before, int j) {
  const V* cells = spare_cells(w);
  const V reach = m::at_least(S(DOUBLE ? 1e-4 : 1e-2) * before.longest, S(16) * m::abs(w.attempt.h));
  evaluate_at_start(w, before, -reach, w.scratch[1]);
  const V time = cells[TIME], level = cells[LEVELS[j]];
  evaluate_at_start(w, before, reach, w.scratch[1]);
  return only(cells[TIME] != time, (cells[LEVELS[j]] - level) / (cells[TIME] - time));
}

// Pulls a cotangent of level j back into g.cells, and on the lanes that are `on` into the sums.
APART void pull_level(Work& w, Adjoints& g, int j, V cotangent, M on) {
  clear(g.cells);
  clear(g.k[0]);
  g.cells[LEVELS[j]] = cotangent;
  pull(w.inputs, g.sums, spare_cells(w), g.cells, g.k[0], on);
}

// Adds λ·Δf · δg / divisor. The outputs of the step itself lie before the switch, and have no share in λ.
APART void pull_jump(Work& w, Adjoints& g, int j, const V* jump, V divisor, M on) {
  V power = V();
  for (int d = 0; d < WIDTH; d++) power += g.deviation[d] * jump[d];
  on &= power != 0;
  pull_level(w, g, j, only(on, power / divisor), on);
  FOR_ENTRIES(d) g.y[d] += only(on, g.cells[d]);
  g.variation += only(on, g.cells[TIME]);
}

// For the attempt that has just been pulled back. Its switches are flipped one at a time, at its start.
SELDOM void pull_switches(Work& w, Reversal& r, const Clocks& before) {
  const Attempt& a = w.attempt;
  const V* cells = spare_cells(w);
  V *forced = w.inputs.forced, *slope = w.scratch[0], *jump = w.scratch[1], *incoming = w.scratch[2];
  // Every switch meets λ as it is beyond them all. The deviations serve to hold that.
  FOR_ENTRIES(d) r.gradient.deviation[d] = r.gradient.y[d] - r.gradient.polynomial[DEGREE][d];
  FOR_ENTRIES(d) r.error.deviation[d] = r.error.y[d];
  for (int j = 0; j < SWITCHES; j++) forced[j] = READS_Y[j] ? forced[j] : before.sides[j];
  evaluate_at_start(w, before, V(), slope);
  FOR_ENTRIES(d) incoming[d] = slope[d];
  for (int j = 0; j < SWITCHES; j++) {
    const V side = cells[SIDES[j]];
    M on = differ(side, a.sides[j]) & a.accepted & a.crosses;
    if (!any(on)) continue;
    forced[j] = on | unless(before.running) ? a.sides[j] : side;
    V rate = USES_TIME ? rate_in_time(w, before, j) : V(), change = V();
    evaluate_at_start(w, before, V(), jump);
    pull_level(w, r.gradient, j, splat(1), M());
    for (int d = 0; d < WIDTH; d++) {
      // A branch may be NaN before its switch.
      const V after = m::finite(jump[d]) ? jump[d] : a.k[STAGES - 1][d];
      jump[d] = after - slope[d];
      slope[d] = after;
      rate += r.gradient.cells[d] * incoming[d];
      change += r.gradient.cells[d] * jump[d];
    }
    const V divisor = rate * (rate + change) < 0 ? -change : rate;
    on &= m::abs(divisor) > 0;
    pull_jump(w, r.gradient, j, jump, divisor, on);
    if (r.weight != 0) pull_jump(w, r.error, j, jump, divisor, on);
  }
  for (int j = 0; j < SWITCHES; j++) forced[j] = splat(S(NOT_A_NUMBER));
  clear(r.gradient.deviation);
}
#endif
