// The continuous adjoint: a solve of augment.h's system from the last time back to the first. Its stops are
// those of Stops.backward.
#pragma once
#include "stepper.h"

struct Adjoints {
  Sums sums;
  V weighted[FIELD_WIDTH];
};

// At an output, z is noted and put back on the stored path, and a takes in the cotangent. A jump is undone.
APART void pass_changes(const Job& job, const Pullback& back, Work& w) {
  Clocks& c = w.clocks;
  FOR_LANES(l, c.fresh) {
    const Long row = w.rows[l], change = job.changes[stop_index(job, LANE(c.segment, l), row)];
    const bool is_output = change < back.outputs;
    FOR_LEAVES(leaf)
      for (int d = 0; change >= 0 && d < width_of(leaf); d++) {
        const Long at = ((is_output ? change : change - back.outputs) * job.rows + row) * width_of(leaf) + d;
        const int z = OFFSETS[leaf] + d, a = FIELD_WIDTH + z;
        if (is_output) {
          back.rebuilt[leaf][at] = LANE(c.y[z], l);
          LANE(c.y[z], l) = job.ys[leaf][at];
          LANE(c.y[a], l) += back.cotangents[leaf][at];
        } else {
          LANE(c.y[z], l) += LANE(w.direction, l) * job.deltas[leaf][at];
          if (back.deltas[leaf]) back.deltas[leaf][at] = -LANE(w.direction, l) * LANE(c.y[a], l);
        }
      }
    LANE(c.segment, l) += 1;
    enter_segment(job, w, l);
  }
}

// Adds an accepted step's share of -∫ aᵀ ∂f/∂θ dt, by the method's own quadrature.
APART void integrate_parameters(Work& w, Adjoints& g, M on) {
  for (int s = 0; s < STAGES; s++) {
    if (B[s] == 0) continue;
    V* cells = w.cells[s];
    for (int d = 0; d < FIELD_WIDTH; d++) g.weighted[d] = S(-B[s]) * w.attempt.h * cells[FIELD_WIDTH + d];
    clear_cotangents(cells);
    pull(w.inputs, g.sums, cells + PLAIN, cells + PLAIN + PLAIN_CELLS, g.weighted, on);
  }
}

// Solves the rows from `first_row` on. The gradients that rows share stay in g.sums.
template <class Interrupted>
FN void reverse_block(const Job& job, const Pullback& back, Work& w, Adjoints& g, Long first_row,
                      Interrupted interrupted) {
  Clocks& c = w.clocks;
  load_block(job, w, first_row);
  start_clocks(job, w, first_row);
  clear(g.sums.rows);
  while (any(c.running) && !interrupted()) {
    advance(job, w, false, true);
    const M on = w.attempt.accepted & (w.attempt.h != 0);
    if (any(on)) integrate_parameters(w, g, on);
    pass_changes(job, back, w);
  }
  for (int l = 0; l < L && first_row + l < job.rows; l++) {
    const Long row = first_row + l;
    report_row(job, w, l);
    FOR_LEAVES(leaf)
      for (int d = 0; back.y0[leaf] && d < width_of(leaf); d++)
        back.y0[leaf][row * width_of(leaf) + d] = LANE(c.y[FIELD_WIDTH + OFFSETS[leaf] + d], l);
    back.evaluations[row] = LANE(c.evaluations, l);
    store_row(g.sums, back.tensors, l, row, job.rows);
  }
}
