// All the blocks of a solve on one clock. Each keeps a copy of that clock, and the first one decides for all.
#pragma once
#include "stepper.h"
#include "team.h"

typedef V Cells[REVERSIBLE ? STAGES + 1 : 1][CELLS];

// A thread is worth waking for so many cells in each evaluation.
constexpr Long CELLS_PER_PART = 1500;

struct Batch {
  const Job& job;
  const Long size = (job.rows + L - 1) / L;
  Team team;
  const Array<Work> blocks{size};
  const Array<Cells> cells{team.parts};
  const Array<S> squares{job.rows * WIDTH};  // from OFFSETS[member]·rows on, a sum for each row of the norm
  Long evaluations = 0, steps = 0, status = SUCCESS, culprit = 0, is_stiff = 0;
  Long leg = 0, leg_start = 0;

  Batch(const Job& job, int threads)
      : job(job), team(threads, CELLS >= CELLS_PER_PART ? size : 1 + (size - 1) * CELLS / CELLS_PER_PART) {}

  FN bool has_memory() const { return blocks.items && cells.items && squares.items; }
  FN Work& lead() const { return blocks.items[0]; }

  template <class Task> FN void each_of(int part, const Task& task) {
    for (Long block = size * part / team.parts; block < size * (part + 1) / team.parts; block++) {
      blocks.items[block].cells = cells.items[part];
      task(blocks.items[block]);
    }
  }

  template <class Task> FN void each(const Task& task) {
    team.run([&](int part) { each_of(part, task); });
  }

  APART void start() {
    each([&](Work& w) {
      const Long first_row = (&w - blocks.items) * L;
      prepare(w.inputs, job.tensors, job.numbers);
      load_block(job, w, first_row);
      start_clocks(job, w, first_row);
    });
    gather();
  }

  FN bool is_out_of_steps(Long attempts) {
    for (; job.legs && job.legs[leg] <= LANE(lead().clocks.position, 0); leg++) leg_start = attempts;
    return attempts >= job.max_steps || (job.legs && attempts - leg_start >= job.steps_per_leg);
  }

  // Takes in what the blocks have found by themselves: failures, and evaluations.
  APART void gather() {
    M most = M();
    for (Work* w = blocks.items; w < blocks.items + size; w++) {
      Clocks& c = w->clocks;
      most = c.evaluations > most ? c.evaluations : most;
      c.evaluations = M();
      FOR_LANES(l, c.status != 0) {
        const bool goes_on = job.is_lenient && LANE(c.status, l) == STIFF;
        is_stiff |= goes_on;
        if (goes_on) LANE(c.running, l) = YES, LANE(c.status, l) = SUCCESS;
        else if (!status) status = LANE(c.status, l), culprit = w->rows[l] / job.rows_per_norm;
      }
    }
    Long largest = 0;
    for (int l = 0; l < L; l++) largest = LANE(most, l) > largest ? LANE(most, l) : largest;
    evaluations += largest;
  }

  // Notes the squares of a block's entries, which are in tolerances.
  APART void measure(Work& w, const V* scaled) const {
    V largest = V();
    UNROLL for (int member = 0; member < MEMBERS; member++) {
      const int width = NORM_WIDTHS[member], count = width_of(member) / width;
      for (int row = 0; row < count; row++) {
        V sum = V();
        UNROLL_BY_4 for (int d = 0; d < width; d++) {
          const V x = scaled[OFFSETS[member] + row * width + d];
          sum += x * x;
          largest = m::at_least(x * x, largest);
        }
        FOR_LANES(l, w.clocks.running) squares.items[OFFSETS[member] * job.rows + w.rows[l] * count + row] = LANE(sum, l);
      }
    }
    w.largest = only(w.clocks.running, largest);
  }

  // The square of the norm of what was measured: in the worst member, the mean or else the worst row.
  APART S norm() {
    S worst = 0, worst_row = -1;
    for (int member = 0; member < MEMBERS; member++) {
      const S* sums = squares.items + OFFSETS[member] * job.rows;
      const Long rows = job.rows * (width_of(member) / NORM_WIDTHS[member]) / job.rows_per_norm;
      const S share = S(1) / (NORM_WIDTHS[member] * job.rows_per_norm), allowance = S(job.row_allowance);
      double total = 0;
      for (Long row = 0; row < rows; row++) {
        S mean = 0;
        for (Long part = 0; part < job.rows_per_norm; part++) mean += *sums++ * share;
        total += mean;
        if (!(mean <= worst_row) && worst_row == worst_row) worst_row = mean, culprit = row;
      }
      worst = total != total || total / rows > worst ? S(total / rows) : worst;
      worst = worst_row > worst * allowance * allowance ? worst_row / (allowance * allowance) : worst;
    }
    V largest = V();
    for (Work* w = blocks.items; w < blocks.items + size; w++) largest = m::at_least(outlier(job, w->largest), largest);
    for (int l = 0; l < L; l++) worst = LANE(largest, l) > worst ? LANE(largest, l) : worst;
    return worst;
  }

  // The least size to which a switch has cut the attempt, or zero.
  FN S shortest() const {
    S least = 0;
#if WATCHES
    for (const Work* w = blocks.items; w < blocks.items + size; w++)
      FOR_LANES(l, w->attempt.shorter > 0)
        if (least == 0 || LANE(w->attempt.shorter, l) < least) least = LANE(w->attempt.shorter, l);
#endif
    return least;
  }

  SELDOM void report() const {
    const Clocks& c = lead().clocks;
    const Long members[] = {status, LANE(c.accepted, 0), LANE(c.rejected, 0), evaluations, 0, culprit, is_stiff};
    for (int i = 0; i < 7; i++) job.report[i] = members[i];
    ((double*)job.report)[7] = (1 - C[STAGES - 1]) * LANE(lead().attempt.h, 0);
    *job.reached = LANE(c.position, 0) * LANE(lead().direction, 0);
  }
};

// The step of a block that ends where the one clock's does.
FN Interval interval_to(const Work& w, double end) {
  const Clocks& c = w.clocks;
  Interval step;
  step.end = end - T();
  step.size = only(c.running, narrow(step.end - c.position));
  step.lands = LANE(c.stop, 0) == end ? c.running : M();
  return step;
}
