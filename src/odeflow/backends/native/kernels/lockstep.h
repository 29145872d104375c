// The loop on one clock. `Extra` is what the state holds beside its rows: nothing, or the adjoint's gradient.
#pragma once
#include "batch.h"

struct NoExtra {
  // Runs a task that evaluates the stages from `first` up to `last`, on every block.
  template <class Task> FN void evaluate(Batch& b, int first, int last, const Task& task) { b.each(task); }
  FN S speed() const { return 0; }
  FN S curvature() const { return 0; }
  FN S error(S h) { return 0; }
};

APART void measure_at_start(Batch& b, Work& w, const V* x) {
  const Clocks& c = w.clocks;
  for (int d = 0; d < WIDTH; d++) w.scratch[1][d] = x[d] / error_scale(w, d, c.y[d], c.y[d]);
  b.measure(w, w.scratch[1]);
}

template <class Extra> SELDOM void choose_first_step(Batch& b, Extra& extra) {
  const auto size_of = [&](S more) { return finite_root(splat(worse(b.norm(), more))); };
  Work& lead = b.lead();
  b.each([&](Work& w) { measure_at_start(b, w, w.clocks.y); });
  const V state = size_of(0);
  b.each([&](Work& w) { measure_at_start(b, w, w.clocks.slope); });
  const V speed = size_of(extra.speed()), guess = first_guess(state, speed, lead.span), ahead = m::at_most(guess, lead.span);
  extra.evaluate(b, ALL_STAGES, ALL_STAGES + 1, [&](Work& w) {
    probe_euler(w, ahead, w.clocks.running);
    measure_at_start(b, w, w.scratch[0]);
  });
  lead.clocks.size = first_size(speed, size_of(extra.curvature()), guess, ahead);
}

// Tries steps until one is accepted. Each block then holds its part of that attempt.
template <class Extra> APART bool find_step(Batch& b, Extra& extra) {
  const Job& job = b.job;
  Clocks& c = b.lead().clocks;
  const bool is_adaptive = !has_fixed_steps(job);
  if (!FSAL || any(c.fresh)) extra.evaluate(b, 0, 1, [](Work& w) { restart(w); });
  if (is_adaptive && LANE(c.size, 0) == 0) choose_first_step(b, extra);
  for (;;) {
    const Long attempts = Long(LANE(c.accepted, 0)) + LANE(c.rejected, 0);
    if (is_adaptive && attempts >= LANE(c.next_check, 0)) {
      const V size = splat(LANE(c.size, 0));
      extra.evaluate(b, ALL_STAGES, ALL_STAGES + 1, [&](Work& w) {
        w.clocks.size = size;
        stop_if_stalled(job, w, w.clocks.running);
      });
    }
    b.gather();
    if (!b.status && b.is_out_of_steps(attempts)) b.fail_with(MAX_STEPS);
    if (b.status || b.team.interrupted()) return false;
    const Interval interval = next_interval(job, b.lead());
    const double end = LANE(interval.end, 0);
    extra.evaluate(b, 1, STAGES, [&](Work& w) {
      const Interval own = interval_to(w, end);
      evaluate_stages(job, w, own, false);
      read_switches(job, w, false);
      cut_short(job, w, own, splat(LANE(interval.smallest, 0)));
      scale_errors(job, w);
      if (WATCHES) count_refusals(job, w, mean_square(job, [&](int d) { return w.scratch[0][d]; }));
      b.measure(w, w.scratch[0]);
      b.note_attempt(w);
    });
    b.end = end;
    const S squared = worse(b.norm(), is_adaptive ? extra.error(LANE(b.lead().attempt.h, 0)) : 0);
    const Error error{splat(squared), splat(b.between())};
    if (is_adaptive ? any(judge_near_switches(job, c, interval, error, splat(b.shortest()))) : squared == 0) return true;
    if (!is_adaptive || LANE(c.status, 0)) b.fail_with(is_adaptive ? LANE(c.status, 0) : NOT_FINITE);
  }
}

// Where the field was called last, and how the last step's terms compare.
SELDOM void note_last_step(const Job& job, const Work& w) {
  const Attempt& a = w.attempt;
  FOR_LANES(l, a.lands)
    FOR_LEAVES(leaf)
      for (int d = 0, at = OFFSETS[leaf]; job.ends[leaf] && d < width_of(leaf); d++, at++) {
        const V parts[] = {a.y[at] + a.h * combine(A[STAGES - 1], STAGES - 1, a.k, at), a.y[at], a.h * a.k[0][at]};
        for (int part = 0; part < 3; part++) job.ends[leaf][(part * job.rows + w.rows[l]) * width_of(leaf) + d] = LANE(parts[part], l);
      }
}

#if !ADJOINT
APART void accept_step(Batch& b, Work& w) {
  const Job& job = b.job;
  Tape tape(job, &w - b.blocks.items);
  if (REVERSIBLE && job.tape && tape.header->length++ % STRETCH == 0) tape.offer(w.clocks);
  w.attempt.accepted = w.clocks.running;
  commit(job, w, interval_to(w, b.end), true);
  if (any(w.attempt.lands) && !any(w.clocks.running)) note_last_step(job, w);
}

// Returns whether there was the memory for it.
static bool solve_batch(const Job& job, int threads) {
  Batch b(job, threads);
  if (!b.has_memory()) return false;
  NoExtra none;
  b.start();
  for (Long block = 0; REVERSIBLE && job.tape && block < b.size; block++) clear(*Tape(job, block).header);
  for (; !b.status && any(b.lead().clocks.running) && find_step(b, none); b.steps++) {
    if (job.steps && b.steps == job.most_steps) b.status = OUT_OF_ROOM;
    if (b.status) break;
    if (job.steps) job.steps[b.steps] = b.end;
    b.each_later(accept_step);
  }
  b.each([](Work&) {});
  b.gather();
  b.report();
  for (Long row = 0; b.status && row < job.rows; row++) fill_unreached(job, b.blocks.items[row / L], row % L);
  return true;
}

// Takes a block through the accepted step that comes next on the tape.
APART void repeat_step(const Job& job, Work& w, bool keep) {
  const Interval interval = interval_to(w, job.steps[w.clocks.attempts]);
  restart(w);
  evaluate_stages(job, w, interval, keep);
  read_switches(job, w, keep);
  w.attempt.accepted = w.clocks.running;
  commit(job, w, interval, false);
}
#endif
