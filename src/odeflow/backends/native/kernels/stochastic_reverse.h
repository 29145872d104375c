// The reverse of a step with noise. Its random numbers are constants, and its times have no gradient.
#pragma once
#include "stages_reverse.h"
#include "stochastic_outputs.h"

#if NOISE
FN M pull_stages(Work& w, Adjoints& g, M on, bool) {
  // The next lag is the last stage's point less the end.
  V* const of_last = w.scratch[1];
  if (LAGS) FOR_ENTRIES(d) {
    of_last[d] = only(on, g.lag[d]);
    g.lag[d] -= of_last[d];
    g.y[d] -= of_last[d];
  }
  pull_results(w, g, on, false);
  if (LAGS) FOR_ENTRIES(d) {
    g.y[d] += of_last[d];
    g.lag[d] += S(LAG[STAGES - 1]) * of_last[d];
    UNROLL for (int s = 0; s < STAGES - 1; s++) g.k[s][d] += only(on, S(A[STAGES - 1][s]) * w.attempt.h) * of_last[d];
  }
  for (int s = STAGES - 1; s > 0; s--) {
    pull_evaluation(w, g, s, g.k[s], on, false);
    if (LAGS) FOR_ENTRIES(d) g.lag[d] += S(LAG[s]) * g.cells[d];
  }
  FOR_ENTRIES(d) {
    g.slope[d] += g.k[0][d];
    g.y[d] += g.gap[d];
    if (LAGS) g.lag[d] += S(LAG[1]) * g.gap[d];
    g.gap[d] = V();
  }
  return M();
}

// Takes in the cotangents of the attempt's outputs: those of its chord's slope and start, and of the gap's point.
SHARED_ON_CPU void pull_outputs(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before) {
  V *const cotangent = w.scratch[1], *const gap = w.scratch[0];
  for (M output = before.saved; any(output < w.attempt.interpolated); output += 1) {
    T position = before.position;
    FOR_ENTRIES(d) cotangent[d] = V();
    FOR_LANES(l, output < w.attempt.interpolated) {
      LANE(position, l) = LANE(w.direction, l) * time_of(job, LANE(output, l), w.rows[l]);
      for_places(job, w, l, LANE(output, l), [&](int d, int leaf, Long place) {
        if (back.cotangents[leaf]) LANE(cotangent[d], l) = back.cotangents[leaf][place];
      });
    }
    const V since = w.direction * narrow(position - before.position);
    FOR_ENTRIES(d) {
      g.polynomial[0][d] += since * cotangent[d];
      g.polynomial[DEGREE][d] += cotangent[d];
    }
    const M inside = evaluate_gap(job, w, before, position, any_entry(cotangent) & (since != 0), gap);
    if (!any(inside)) continue;
    pull_diffusion(w, g, spare_cells(w), cotangent, inside);
    FOR_ENTRIES(d) g.gap[d] += only(inside, g.cells[d]);
  }
}

FN void pull_settling(Work&, Adjoints& g, const Clocks& before) {
  if (LAGS) FOR_ENTRIES(d) g.lag[d] = only(unless(before.fresh & before.running), g.lag[d]);
}
#endif
