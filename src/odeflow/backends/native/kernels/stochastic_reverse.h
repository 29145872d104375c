// The reverse of a step with noise. Its random numbers are constants, and its times have no gradient.
#pragma once
#include "stages_reverse.h"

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
  FOR_ENTRIES(d) g.slope[d] += g.k[0][d];
  return M();
}

// Takes in what the outputs of the attempt owe to the noise between its ends.
APART void pull_bridges(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before) {
  for_bridged(job, w, before, before.saved, w.attempt.interpolated, [&](M output, M lanes, V* cotangent) {
    FOR_ENTRIES(d) cotangent[d] = V();
    FOR_LANES(l, lanes)
      FOR_LEAVES(leaf)
        for (int d = 0; back.cotangents[leaf] && d < width_of(leaf); d++)
          LANE(cotangent[OFFSETS[leaf] + d], l) = back.cotangents[leaf][(LANE(output, l) * job.rows + w.rows[l]) * width_of(leaf) + d];
    pull_diffusion(w, g, spare_cells(w), cotangent, lanes & any_entry(cotangent));
    if (LAGS) FOR_ENTRIES(d) g.lag[d] += S(LAG[1]) * g.cells[d];
  });
}

FN void pull_settling(Work&, Adjoints& g, const Clocks& before) {
  if (LAGS) FOR_ENTRIES(d) g.lag[d] = only(unless(before.fresh & before.running), g.lag[d]);
}
#endif
