// What a backward solve does at its stops, which are those of Stops.backward. Its own outputs are the forward
// solve's in reverse, where z is compared with the stored path.
#pragma once
#include "timeline.h"

// At an output, z is noted and put back on the stored path, and a takes in the cotangent. A jump is undone.
APART void pass_changes(const Job& job, const Pullback& back, Work& w) {
  Clocks& c = w.clocks;
  FOR_LANES(l, c.fresh) {
    const Long row = w.rows[l], change = job.changes[stop_index(job, LANE(c.segment, l), row)];
    const bool is_output = change < job.outputs;
    FOR_LEAVES(leaf)
      for (int d = 0; change >= 0 && d < width_of(leaf); d++) {
        const Long at = ((is_output ? change : change - job.outputs) * job.rows + row) * width_of(leaf) + d;
        const int z = OFFSETS[leaf] + d, a = FIELD_WIDTH + z;
        if (is_output) {
          job.ys[leaf][((job.outputs - 1 - change) * job.rows + row) * width_of(leaf) + d] = LANE(c.y[z], l);
          LANE(c.y[z], l) = back.stored[leaf][at];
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

FN void store_adjoint(const Pullback& back, const Work& w, int l) {
  FOR_LEAVES(leaf)
    for (int d = 0; back.y0[leaf] && d < width_of(leaf); d++)
      back.y0[leaf][w.rows[l] * width_of(leaf) + d] = LANE(w.clocks.y[FIELD_WIDTH + OFFSETS[leaf] + d], l);
}
