// The parts of an attempt's reverse that all methods share.
#pragma once
#include "adjoints.h"
#include "method.h"

#if NOISE
// Through the diffusion in those cells, times the numbers that it now has, into g.cells.
SHARED_ON_CPU void pull_diffusion(Work& w, Adjoints& g, const V* cells, const V* cotangent, M on) {
  for (int i = 0; i < diffusion::CLEARED && i < COTANGENTS; i++) g.cells[i] = V();
  diffusion::pull(w.inputs, g.sums, cells, g.cells, cotangent, on);
}
#endif

FN void pull_field(Work& w, Adjoints& g, int s, const V* cotangent, M on) {
#if NOISE
  if (is_diffusion(s)) return mix_noise(w, s), pull_diffusion(w, g, stage_cells(w, s, true), cotangent, on);
#endif
  for (int i = 0; i < CLEARED; i++) g.cells[i] = V();
  pull(w.inputs, g.sums, stage_cells(w, s, true), g.cells, cotangent, on);
}

// Pulls a cotangent back through stage s into g.cells. A lane that is not `on` may hold NaN, as after a
// rejected trial, so it is masked wherever its values would be kept.
APART void pull_stage(Work& w, Adjoints& g, int s, const V* cotangent, M on) {
  pull_field(w, g, s, cotangent, on);
  FOR_ENTRIES(d) g.y[d] += g.cells[d] = only(on, g.cells[d]);
  g.time += g.cells[TIME] = only(on, g.cells[TIME]);
}

FN M any_entry(const V* x) {
  M found = M();
  FOR_ENTRIES(d) found |= x[d] != 0;
  return found;
}

// Adds to g.h what the step's size owes to y + h Σⱼ weights[j] k[j], whose cotangent is given.
APART void pull_size(const Work& w, Adjoints& g, const double* weights, const V* cotangent, M on) {
  V sum = V();
  for (int j = 0; j < ALL_STAGES; j++)
    for (int d = 0; weights[j] != 0 && d < WIDTH; d++) sum += S(weights[j]) * w.attempt.k[j][d] * cotangent[d];
  g.h += only(on, sum);
}

// Gives the slopes the cotangents of what they make: the end, the deviation, the interpolant and the next slope.
FN void pull_results(const Work& w, Adjoints& g, M on, bool timed) {
  const Attempt& a = w.attempt;
  if (timed) pull_size(w, g, B, g.y, on);
  for (int d = 0; d < WIDTH; d++) {
    const V of_end = only(on, a.h * g.y[d]), of_error = only(on, a.h * g.deviation[d]);
    UNROLL for (int s = 0; s < ALL_STAGES; s++) {
      V sum = S(B[s]) * of_end + S(E[s]) * of_error;
      UNROLL for (int p = 0; p < DEGREE; p++)
        if (INTERPOLANT[s][p] != 0) sum += S(INTERPOLANT[s][p]) * g.polynomial[p][d];
      g.k[s][d] = sum;
    }
    g.y[d] += g.polynomial[DEGREE][d];
    g.k[STAGES - 1][d] += only(on, g.slope[d]);
    g.slope[d] = only(unless(on), g.slope[d]);
  }
}

// Pulls the cotangent of the field's value at stage s back to all that its point is made of.
FN void pull_evaluation(Work& w, Adjoints& g, int s, const V* cotangent, M on, bool timed) {
  pull_stage(w, g, s, cotangent, on);
  for (int j = 0; j < s; j++) {
    if (A[s][j] == 0) continue;
    const V weight = only(on, S(A[s][j]) * w.attempt.h);
    FOR_ENTRIES(d) g.k[j][d] += weight * g.cells[d];
  }
  g.h += S(C[s]) * g.cells[TIME];
  if (timed) pull_size(w, g, A[s], g.cells, on);
}
