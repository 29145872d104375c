// The method of config.h. Each kind has the functions that runge_kutta.h describes.
#pragma once
#include "config.h"
#if ROSENBROCK
#include "rosenbrock.h"
#elif NOISE
#include "stochastic.h"
#else
#include "runge_kutta.h"
#endif

// Evaluates the first stage wherever the last step did not leave it behind.
STEP_PART void restart(Work& w) {
  Clocks& c = w.clocks;
  Attempt& a = w.attempt;
  a.restarted = FSAL ? c.fresh & c.running : c.running;
  if (!any(a.restarted)) return;
  start_method(w);
  find_activations(w);
  V* cells = stage_cells(w, 0, true);
  FOR_ENTRIES(d) cells[d] = c.y[d];
  cells[TIME] = field_time(w, T());
  evaluate(w, 0, cells, a.k[0], a.restarted);
  FOR_ENTRIES(d) c.slope[d] = a.restarted ? a.k[0][d] : c.slope[d];
#if WATCHES
  // A jump that takes y past a switch is no crossing. One of t alone keeps its side, to cross after the stop.
  for (int j = 0; j < SWITCHES; j++) {
    const M is_new = READS_Y[j] ? a.restarted : a.restarted & (c.sides[j] != c.sides[j]);
    c.sides[j] = is_new ? cells[SIDES[j]] : c.sides[j];
    c.levels[j] = is_new ? cells[LEVELS[j]] : c.levels[j];
  }
#endif
}

// What to multiply the square of an error ratio by, where a coarser error shows that it is too cautious.
FN V error_share(const Job& job, const Work& w, V squared) {
  if (!HAS_COARSE_ERROR) return splat(1);
  const V both = squared + mean_square(job, [&](int d) { return scaled_error(w, COARSE_E, d); });
  return both > 0 ? squared / both : splat(1);
}
