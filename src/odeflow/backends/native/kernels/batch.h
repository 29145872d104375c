// All the blocks of a solve on one clock. Each keeps a copy of that clock, and the first one decides for all.
#pragma once
#include "stepper.h"
#include "team.h"

// A thread is worth waking for so many cells in each evaluation.
constexpr Long CELLS_PER_PART = 1500, EFFORT = VALUES + (ROSENBROCK ? 4 * WIDTH * WIDTH : 0);

FN S worse(S a, S b) { return a != a || a > b ? a : b; }

// What a thread has found in its blocks, so that the first need not look into each of them.
struct alignas(128) Findings {
  V largest, between;  // the squares of the largest entry that was measured, and of the error between the ends
  V shortest;          // the least size to which a switch has cut the attempt
  M status;
};

// The step of a block that ends where the one clock's does.
FN Interval interval_to(const Work& w, double end) {
  const Clocks& c = w.clocks;
  Interval step;
  step.end = end;
  step.size = only(c.running, narrow(step.end - c.position));
  step.lands = LANE(c.stop, 0) == end ? c.running : M();
  return step;
}

struct Batch {
  const Job& job;
  const Long size = (job.rows + L - 1) / L;
  Team team;
  const Array<Work> blocks{size};
  const Array<Room> rooms{team.parts};
  const Array<Findings> findings{team.parts};
  const Array<S> squares{job.rows * WIDTH};  // from OFFSETS[member]·rows on, a sum for each row of the norm
  Long steps = 0, status = SUCCESS, culprit = 0, is_stiff = 0;
  Long leg = 0, leg_start = 0;
  void (*owed)(Batch&, Work&) = nullptr;  // what every block but the first is still to do, before its next task
  double end = 0;                         // of the latest attempt

  Batch(const Job& job, int threads)
      : job(job), team(threads, EFFORT >= CELLS_PER_PART ? size : 1 + (size - 1) * EFFORT / CELLS_PER_PART) {}

  FN bool has_memory() const { return blocks.items && rooms.items && findings.items && squares.items; }
  FN Work& lead() const { return blocks.items[0]; }

  template <class Task> FN void each_of(int part, const Task& task) {
    Findings& found = findings.items[part] = {V(), V(), splat(S(INF)), M()};
    for (Long block = size * part / team.parts; block < size * (part + 1) / team.parts; block++) {
      Work& w = blocks.items[block];
      enter_room(w, rooms.items + part);
      w.findings = &found;
      if (owed && block) owed(*this, w);
      task(w);
      found.status |= w.clocks.status;
    }
  }

  template <class Task> FN void each(const Task& task) {
    team.run([&](int part) { each_of(part, task); });
    owed = nullptr;
  }

  // Has the first block do that now. The others do it when they are in a cache anyway.
  FN void each_later(void (*task)(Batch&, Work&)) { (owed = task)(*this, lead()); }

  // The largest of what the threads have found.
  template <class Member> FN S worst_of(Member member) const {
    V worst = member(findings.items[0]);
    for (int part = 1; part < team.parts; part++) worst = m::max(worst, member(findings.items[part]));
    S found = LANE(worst, 0);
    for (int l = 1; l < L; l++) found = worse(LANE(worst, l), found);
    return found;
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

  // Takes in the failures that the blocks have found by themselves.
  FN void gather() {
    if (any(lead().clocks.status != 0) || worst_of([](const Findings& found) { return real(found.status); })) gather_failures();
  }

  SELDOM void gather_failures() {
    for (Work* w = blocks.items; w < blocks.items + size; w++) {
      Clocks& c = w->clocks;
      FOR_LANES(l, c.status != 0) {
        const bool goes_on = job.is_lenient && LANE(c.status, l) == STIFF;
        is_stiff |= goes_on;
        if (goes_on) LANE(c.running, l) = YES, LANE(c.status, l) = SUCCESS;
        else if (!status) status = LANE(c.status, l), culprit = w->rows[l] / job.rows_per_norm;
      }
    }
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
        S* const sums = squares.items + OFFSETS[member] * job.rows;
        if (count == 1 && w.rows[0] + L <= job.rows) store(sums + w.rows[0], sum);
        else FOR_LANES(l, w.clocks.running) sums[w.rows[l] * count + row] = LANE(sum, l);
      }
    }
    w.findings->largest = m::at_least(w.findings->largest, only(w.clocks.running, largest));
  }

  // Notes what else bears on the attempt.
  FN void note_attempt(const Work& w) const {
    Findings& found = *w.findings;
#if ROSENBROCK
    found.between = m::max(found.between, only(w.clocks.running, w.attempt.between));
#endif
#if WATCHES
    found.shortest = w.attempt.shorter > 0 ? m::at_most(w.attempt.shorter, found.shortest) : found.shortest;
#endif
  }

  // The mean square of one member's row, as the norm counts rows.
  FN S mean_of(int member, Long row) const {
    const S* sums = squares.items + OFFSETS[member] * job.rows + row * job.rows_per_norm;
    S sum = 0;
    for (Long part = 0; part < job.rows_per_norm; part++) sum += sums[part];
    return sum * (S(1) / (NORM_WIDTHS[member] * job.rows_per_norm));
  }

  FN Long rows_of(int member) const { return job.rows * (width_of(member) / NORM_WIDTHS[member]) / job.rows_per_norm; }

  // The square of the norm of what was measured: in the worst member, the mean or else the worst row.
  APART S norm() const {
    S worst = worst_of([&](const Findings& found) { return outlier(job, found.largest); });
    for (int member = 0; member < MEMBERS; member++) {
      const Long rows = rows_of(member), packed = job.rows_per_norm == 1 ? rows / PACK * PACK : 0;
      Pack sums = {}, most = {};
      for (Long row = 0; row < packed; row += PACK) {
        const Pack means = load(squares.items + OFFSETS[member] * job.rows + row, Pack()) * (S(1) / NORM_WIDTHS[member]);
        sums += means;
        most = means > most ? means : most;
      }
      double total = 0;
      S worst_row = 0;
      for (int l = 0; packed && l < PACK; l++) total += sums[l], worst_row = worse(most[l], worst_row);
      for (Long row = packed; row < rows; row++) total += mean_of(member, row), worst_row = worse(mean_of(member, row), worst_row);
      worst = worse(S(total / rows), worse(worst_row / S(job.row_allowance * job.row_allowance), worst));
    }
    return worst;
  }

  // Blames the row whose error was the largest.
  SELDOM void fail_with(Long cause) {
    status = cause;
    S worst = -1;
    for (int member = 0; member < MEMBERS; member++)
      for (Long row = 0; row < rows_of(member) && worst == worst; row++)
        if (!(mean_of(member, row) <= worst)) worst = mean_of(member, row), culprit = row;
  }

  FN S between() const { return ROSENBROCK ? worst_of([](const Findings& found) { return found.between; }) : 0; }

  // The least size to which a switch has cut the attempt, or zero.
  FN S shortest() const {
    const S least = WATCHES ? -worst_of([](const Findings& found) { return -found.shortest; }) : 0;
    return least < INF ? least : 0;
  }

  APART void report() const {
    const Clocks& c = lead().clocks;
    M most = M();
    for (const Work* w = blocks.items; w < blocks.items + size; w++) most = w->clocks.evaluations > most ? w->clocks.evaluations : most;
    Long evaluations = 0;
    for (int l = 0; l < L; l++) evaluations = LANE(most, l) > evaluations ? LANE(most, l) : evaluations;
    const Long members[] = {status, LANE(c.accepted, 0), LANE(c.rejected, 0), evaluations, 0, culprit, is_stiff};
    for (int i = 0; i < 7; i++) job.report[i] = members[i];
    ((double*)job.report)[7] = (1 - C[STAGES - 1]) * LANE(lead().attempt.h, 0);
    *job.reached = LANE(c.position, 0) * LANE(lead().direction, 0);
  }
};
