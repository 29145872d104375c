// Writes the outputs that a step covers, and the report on each row.
#pragma once
#include "rowwise.h"
#include "stochastic_outputs.h"

#if !ONE_CLOCK && !NOISE
// Moves lane l's cursor past the outputs of the step that ends at `end`, and writes them if asked to.
FN void save_outputs(const Job& job, Work& w, int l, double end, bool closed, bool write) {
  Clocks& c = w.clocks;
  const Long row = w.rows[l], outputs = job.outputs;
  const double sign = LANE(w.direction, l), start = LANE(c.position, l);
  const S h = LANE(w.attempt.h, l), rate = h == 0 ? 0 : 1 / h;
  // A small state's coefficients stay in registers.
  S few[DEGREE + 1][WIDTH <= 16 ? WIDTH : 1];
  const auto coefficients = [&](int p) -> S* { return WIDTH <= 16 ? few[p] : w.room->rows[p]; };
  if (write)
    FOR_ENTRIES(d) {
      UNROLL for (int p = 0; p < DEGREE; p++) coefficients(p)[d] = LANE(w.polynomial[p][d], l);
      coefficients(DEGREE)[d] = LANE(w.attempt.y[d], l);
    }
  Long output = LANE(c.saved, l);
  double due = LANE(c.due, l);
  for (; due < end || (closed && due == end); due = ++output < outputs ? sign * time_of(job, output, row) : INF) {
    if (!write) continue;
    const S since = S(sign * (due - start)), theta = since * rate;
    FOR_LEAVES(leaf) {
      S* __restrict out = job.ys[leaf] + (output * job.rows + row) * width_of(leaf);
      if (due == end) {
        for (int d = 0; d < width_of(leaf); d++) out[d] = LANE(w.attempt.end[OFFSETS[leaf] + d], l);
        continue;
      }
      for (int d = 0; d < width_of(leaf); d++) {
        const S sum = in_basis(theta, [&](int p) { return coefficients(p)[OFFSETS[leaf] + d]; });
        out[d] = coefficients(DEGREE)[OFFSETS[leaf] + d] + since * sum;
      }
    }
  }
  LANE(c.saved, l) = I(output);
  LANE(c.due, l) = due;
}

APART void save_block(const Job& job, Work& w, const T& end, M due, M closed, bool write) {
  if (write || ALL_STAGES > STAGES) find_path(w, due);
  FOR_LANES(l, due) save_outputs(job, w, l, LANE(end, l), LANE(closed, l), write);
}
#endif

// Adds the attempt to the dense output of the clocks that have accepted it. On one clock, `steps` is noted for all.
SELDOM void extend_path(const Job& job, Work& w, const T& end) {
  Clocks& c = w.clocks;
  const Attempt& a = w.attempt;
  find_path(w, a.accepted);
  FOR_LANES(l, a.accepted) {
    const Long row = w.rows[l], step = ONE_CLOCK ? c.attempts - 1 : LANE(c.recorded, l)++;
    if (step >= job.most_steps) continue;
    const Long slot = ONE_CLOCK ? step : step * job.rows + row;
    if (!ONE_CLOCK) job.steps[slot] = LANE(end, l);
    if (!ONE_CLOCK || row == 0) job.spans[slot] = LANE(a.length, l);
    for (int p = 0; p <= DEGREE; p++)
      for (int d = 0; d < WIDTH; d++)
        job.path[((step * (DEGREE + 1) + p) * job.rows + row) * WIDTH + d] = LANE(p < DEGREE ? w.polynomial[p][d] : a.y[d], l);
  }
  fail(c, c.recorded > I(job.most_steps), OUT_OF_ROOM);
}

FN void report_row(const Job& job, const Work& w, int l) {
  const Clocks& c = w.clocks;
  const Long row = w.rows[l];
  job.report[row] = LANE(c.status, l);
  job.report[job.rows + row] = LANE(c.accepted, l);
  job.report[2 * job.rows + row] = LANE(c.rejected, l);
  job.report[3 * job.rows + row] = LANE(c.evaluations, l);
#if EVENTS
  job.report[8 * job.rows + row] = LANE(c.halted, l) != 0;
#endif
  job.reached[row] = LANE(c.position, l) * LANE(w.direction, l);
}

FN void fill_unreached(const Job& job, const Work& w, int l) {
  for (Long output = LANE(w.clocks.saved, l); output < job.outputs; output++)
    FOR_LEAVES(leaf)
      for (int d = 0; d < width_of(leaf); d++)
        job.ys[leaf][(output * job.rows + w.rows[l]) * width_of(leaf) + d] = S(NOT_A_NUMBER);
}

FN void finish_row(const Job& job, const Work& w, int l) {
  report_row(job, w, l);
  fill_unreached(job, w, l);
}
