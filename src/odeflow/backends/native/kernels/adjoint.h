// The continuous adjoint with a clock per row: a solve of augment.h's system from the last time back to the first.
#pragma once
#include "changes.h"
#include "stepper.h"

struct Reversal {
  Sums sums;
  V weighted[FIELD_WIDTH];
};

FN void open_sums(const Pullback* back, Reversal& g) {
  clear(g.sums);
  g.sums.gradients = back->tensors;
}

FN void flush_sums(const Job&, const Pullback* back, const Reversal& g) { flush(g.sums, back->tensors); }

// Adds an accepted step's share of -∫ aᵀ ∂f/∂θ dt, by the method's own quadrature.
APART void integrate_parameters(Work& w, Reversal& g, M on) {
  for (int s = 0; s < STAGES; s++) {
    if (B[s] == 0) continue;
    V* cells = stage_cells(w, s, true);
    for (int d = 0; d < FIELD_WIDTH; d++) g.weighted[d] = S(-B[s]) * w.attempt.h * cells[FIELD_WIDTH + d];
    clear_cotangents(cells);
    pull(w.inputs, g.sums, cells + PLAIN, cells + PLAIN + PLAIN_CELLS, g.weighted, on);
  }
}

// Solves the rows from `first_row` on. The gradients that rows share stay in g.sums.
template <class Interrupted>
FN void reverse_block(const Job& job, const Pullback* backs, Work& w, Reversal& g, Long first_row,
                      Interrupted interrupted) {
  const Pullback& back = *backs;
  Clocks& c = w.clocks;
  load_block(job, w, first_row);
  start_clocks(job, w, first_row);
  clear(g.sums.rows);
  while (any(c.running) && !interrupted()) {
    advance(job, w, true, true);
    const M on = w.attempt.accepted & (w.attempt.h != 0);
    if (any(on)) integrate_parameters(w, g, on);
    pass_changes(job, back, w);
  }
  for (int l = 0; l < L && first_row + l < job.rows; l++) {
    const Long row = first_row + l;
    report_row(job, w, l);
    store_adjoint(back, w, l);
    back.evaluations[row] = LANE(c.evaluations, l);
    store_row(g.sums, back.tensors, l, row, job.rows);
  }
}
