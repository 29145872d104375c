// The continuous adjoint: a solve of augment.h's system from the last time back to the first. Its stops are
// the forward solve's outputs and stops, and at each `ys` records the state on arrival.

struct Adjoints {
  Sums sums;
  V weighted[HALF];
};

// The first `job.resets` jumps are outputs: they put z back on the stored path, and add the cotangent to a.
// The others undo a jump of the forward solve.
APART void pass_knots(const Job& job, Work& w) {
  Clocks& c = w.clocks;
  FOR_LANES(l, c.fresh) {
    const Long row = w.rows[l], knot = job.jumps[stop_index(job, LANE(c.segment, l), row)];
    for (int leaf = 0; knot >= 0 && leaf < LEAVES - 1; leaf++)
      for (int d = 0; d < width_of(leaf); d++) {
        const Long at = (knot * job.rows + row) * width_of(leaf) + d;
        const S before = job.ys[leaf][at] = LANE(c.y[OFFSETS[leaf] + d], l);
        const bool resets = knot < job.resets && OFFSETS[leaf] < HALF;
        LANE(c.y[OFFSETS[leaf] + d], l) = resets ? job.deltas[leaf][at] : before + job.deltas[leaf][at];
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
    for (int d = 0; d < HALF; d++) g.weighted[d] = S(-B[s]) * w.attempt.h * cells[HALF + d];
    clear_cotangents(cells);
    pull(w.inputs, g.sums, cells + PLAIN, cells + PLAIN + PLAIN_CELLS, g.weighted, on);
  }
}

// Leaves the final state in `job.y0`, and the gradients that rows share in g.sums.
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
    pass_knots(job, w);
  }
  for (int l = 0; l < L && first_row + l < job.rows; l++) {
    const Long row = first_row + l;
    LANE(c.saved, l) = I(job.outputs);
    finish_row(job, w, l);
    FOR_LEAVES(leaf)
      for (int d = 0; d < width_of(leaf); d++) job.y0[leaf][row * width_of(leaf) + d] = LANE(c.y[OFFSETS[leaf] + d], l);
    store_row(g.sums, back.tensors, l, row, job.rows);
  }
}
