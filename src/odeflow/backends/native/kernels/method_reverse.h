// The reverse of the method's stages.
#pragma once
#include "stages_reverse.h"

#if ROSENBROCK
#include "rosenbrock_reverse.h"
#elif NOISE
#include "stochastic_reverse.h"
#else
// Pulls the attempt back to its start and its first slope. Returns the rows whose adjoint changes much within it.
FN M pull_stages(Work& w, Adjoints& g, M on, bool timed) {
  pull_results(w, g, on, timed);
  V given = V(), pulled = V();
  for (int s = ALL_STAGES - 1; s > 0; s--) {
    const M own = s < STAGES ? on : on & any_entry(g.k[s]);  // A late stage may not have been evaluated.
    if (!any(own)) continue;
    pull_evaluation(w, g, s, g.k[s], own, timed);
    for (int d = 0; L > 1 && d < WIDTH; d++) given += m::abs(g.k[s][d]), pulled += m::abs(g.cells[d]);
  }
  FOR_ENTRIES(d) g.slope[d] += g.k[0][d];
  return on & (m::abs(w.attempt.h) * pulled > S(sampling::REACH) * given);
}

// Pulls the adjoints back through what start_method did.
FN void pull_settling(Work&, Adjoints&, const Clocks&) {}
#endif
