// The continuous adjoint on one clock. The parameters' gradient g is a part of the state, under error control.
#pragma once
#include "changes.h"
#include "lockstep.h"

// g and its slopes, with all tensors end to end. A slope is +aᵀ ∂f/∂θ, which is -g′.
struct Gradient {
  const Job& job;
  const Pullback& back;
  const int parts;
  const Long size = start_of(TENSORS);
  const Array<Stage> stages{parts * (STAGES + 1)};
  const Array<S> memory{(parts * (STAGES + 1) + 3) * size};
  S *now = slope(parts, 0), *next = now + size, *scaled = next + size;

  FN Long start_of(int tensor) const {
    Long start = 0;
    for (int i = 0; i < tensor; i++) start += back.sizes[i];
    return start;
  }

  FN S* slope(int part, int s) const { return memory.items + (part * (STAGES + 1) + s) * size; }
  FN S scale(S a, S b) const { return S(job.gradient_atol) + S(job.adjoint_rtol) * worse(a < 0 ? -a : a, b < 0 ? -b : b); }

  APART void open(int part, int first, int last) {
    for (int s = first; s < last; s++) {
      Stage& stage = stages.items[part * (STAGES + 1) + s];
      clear(stage.sums);
      __builtin_memset(slope(part, s), 0, size * sizeof(S));
      for (int i = 0; i < TENSORS; i++) stage.gradients[i] = slope(part, s) + start_of(i);
      stage.sums.gradients = stage.gradients;
    }
  }

  APART void close(int part, int first, int last) {
    for (Stage* stage = stages.items + part * (STAGES + 1) + first; first++ < last; stage++) flush(stage->sums, stage->gradients);
  }

  APART static void add(S* __restrict total, S weight, const S* __restrict x, Long size) {
    in_packs(size, [&](Long at, auto kind) { store(total + at, load(total + at, kind) + weight * load(x + at, kind)); });
  }

  template <class Task> FN void evaluate(Batch& b, int first, int last, const Task& task) {
    b.team.run([&](int part) {
      open(part, first, last);
      b.each_of(part, [&](Work& w) {
        w.stages = stages.items + part * (STAGES + 1);
        w.all_rows = job.rows;
        task(w);
      });
      close(part, first, last);
    });
    for (int part = 1; part < parts; part++) add(slope(0, first), 1, slope(part, first), (last - first) * size);
  }

  // The square of the worst tensor's norm, for the differences in `scaled` between `now` and `end`.
  APART S norm(const S* end) const {
    S worst = 0;
    for (Long tensor = 0, i = 0; tensor < TENSORS; tensor++) {
      S sum = 0;
      for (const Long last = i + back.sizes[tensor]; i < last; i++) {
        const S x = scaled[i] / scale(now[i], end[i]);
        sum += x * x;
      }
      worst = back.sizes[tensor] ? worse(sum / back.sizes[tensor], worst) : worst;
    }
    return worst;
  }

  APART void combine_into(S* total, const S* start, S h, const double* weights) const {
    if (start) __builtin_memcpy(total, start, size * sizeof(S));
    else __builtin_memset(total, 0, size * sizeof(S));
    for (int s = 0; s < STAGES; s++)
      if (weights[s] != 0) add(total, S(-h * weights[s]), slope(0, s), size);
  }

  FN S speed() const {
    __builtin_memcpy(scaled, slope(0, 0), size * sizeof(S));
    return norm(now);
  }

  FN S curvature() const {
    add(scaled, -1, slope(0, STAGES), size);
    return norm(now);
  }

  FN S error(S h) {
    if (job.gradient_atol == INF) return 0;
    combine_into(next, now, h, B);
    combine_into(scaled, nullptr, h, E);
    return norm(next);
  }

  FN void accept(S h) {
    S* const before = now;
    combine_into(next, now, h, B);
    now = next;
    next = before;
    if (FSAL) __builtin_memcpy(slope(0, 0), slope(0, STAGES - 1), size * sizeof(S));
  }
};

// Returns whether there was the memory for it.
static bool solve_adjoint(const Job& job, const Pullback& back, int threads) {
  Batch b(job, threads);
  Gradient g{job, back, b.team.parts};
  if (!b.has_memory() || !g.stages.items || !g.memory.items) return false;
  __builtin_memset(g.now, 0, g.size * sizeof(S));
  b.start();
  const Clocks& c = b.lead().clocks;
  while (any(c.running)) {
    if (LANE(c.stop, 0) == LANE(c.position, 0)) {  // Stops that coincide need no step between them.
      if (any(c.finishing)) break;
      b.each([&](Work& w) { w.clocks.fresh = w.clocks.running, pass_changes(job, back, w); });
      continue;
    }
    if (!find_step(b, g)) break;
    g.accept(LANE(b.lead().attempt.h, 0));
    b.each([&](Work& w) {
      w.attempt.accepted = w.clocks.running;
      commit(job, w, interval_to(w, b.end), true);
      pass_changes(job, back, w);
    });
  }
  b.gather();
  b.report();
  for (Long row = 0; row < job.rows; row++) store_adjoint(back, b.blocks.items[row / L], row % L);
  for (int i = 0; i < TENSORS; i++)
    if (back.sizes[i]) __builtin_memcpy(back.tensors[i], g.now + g.start_of(i), back.sizes[i] * sizeof(S));
  return true;
}
