// The stages and the interpolant of the tableau in config.h, as in methods/explicit/runge_kutta.py.
#pragma once
#include "timeline.h"

// On one clock several loops share the parts of a step. Otherwise there is one, in which they are inlined.
#if ONE_CLOCK
#define STEP_PART APART
#else
#define STEP_PART FN
#endif

// Σⱼ weights[j] k[j][d] over the first `stages`; the zeros among the weights cost nothing.
FN V combine(const double (&weights)[STAGES], int stages, const V (&k)[STAGES][WIDTH], int d) {
  V sum = -V();
  UNROLL for (int j = 0; j < STAGES; j++)
    if (j < stages && weights[j] != 0) sum += S(weights[j]) * k[j][d];
  return sum;
}

// The interpolant's weights are large and cancel, so they multiply differences of slopes.
FN void fit_polynomial(Work& w) {
  const auto& k = w.attempt.k;
  for (int d = 0; d < WIDTH; d++)
    UNROLL for (int p = 0; p < DEGREE; p++) {
      V sum = p ? -V() : k[0][d];
      UNROLL for (int s = 1; s < STAGES; s++)
        if (INTERPOLANT[s][p] != 0) sum += S(INTERPOLANT[s][p]) * (k[s][d] - k[0][d]);
      w.polynomial[p][d] = sum;
    }
}

// A step that is to be tried.
struct Interval {
  T end;
  V size, smallest;
  M lands;
};

// Stage s, or with s = STAGES one of a probe.
FN void evaluate(Work& w, int s, V* cells, V* k) {
#if ADJOINT && ONE_CLOCK
  field(w.inputs, cells, k, w.stages[s], w.clocks.running, w.all_rows);
#else
  field(w.inputs, cells, k);
#endif
}

// Evaluates the first stage wherever the last step did not leave it behind.
STEP_PART void restart(Work& w) {
  Clocks& c = w.clocks;
  Attempt& a = w.attempt;
  a.restarted = FSAL ? c.fresh & c.running : c.running;
  if (!any(a.restarted)) return;
  FOR_ENTRIES(d) w.cells[0][d] = c.y[d];
  w.cells[0][TIME] = field_time(w, T());
  evaluate(w, 0, w.cells[0], a.k[0]);
  FOR_ENTRIES(d) c.slope[d] = a.restarted ? a.k[0][d] : c.slope[d];
  c.evaluations += count(a.restarted);
#if WATCHES
  // A jump that takes y past a switch is no crossing. One of t alone keeps its side, to cross after the stop.
  for (int j = 0; j < SWITCHES; j++) {
    const M is_new = READS_Y[j] ? a.restarted : a.restarted & (c.sides[j] != c.sides[j]);
    c.sides[j] = is_new ? w.cells[0][SIDES[j]] : c.sides[j];
    c.levels[j] = is_new ? w.cells[0][LEVELS[j]] : c.levels[j];
  }
#endif
}

STEP_PART void evaluate_stages(Work& w, const Interval& step, bool keep) {
  Attempt& a = w.attempt;
  const T length = choose(w.clocks.running, step.end - w.clocks.position, T());
  a.h = step.size * w.direction;
  FOR_ENTRIES(d) {
    a.y[d] = w.clocks.y[d];
    a.k[0][d] = w.clocks.slope[d];
  }
  UNROLL for (int s = 1; s < STAGES; s++) {
    V* cells = w.cells[REVERSIBLE && keep ? s : 0];
    FOR_ENTRIES(d) {
      cells[d] = a.y[d] + a.h * combine(A[s], s, a.k, d);
      if (FSAL && s == STAGES - 1) a.end[d] = cells[d];
    }
    cells[TIME] = field_time(w, C[s] * length);
    evaluate(w, s, cells, a.k[s]);
  }
  if (!FSAL) FOR_ENTRIES(d) a.end[d] = a.y[d] + a.h * combine(B, STAGES, a.k, d);
  w.clocks.evaluations += count(w.clocks.running) * (STAGES - 1);
}

// The cells for evaluations that the reverse pass does not need.
FN V* spare_cells(Work& w) { return w.cells[REVERSIBLE ? STAGES : 0]; }

// Evaluates the field at the y in the spare cells.
APART void probe(Work& w, V ahead, V* slope, M counted) {
  spare_cells(w)[TIME] = field_time(w, widen(ahead));
  evaluate(w, STAGES, spare_cells(w), slope);
  w.clocks.evaluations += count(counted);
}
