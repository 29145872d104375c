// On one clock a block's rows meet each output together. Laid out as the output is, they need no lanes.
#pragma once
#include "method.h"

#if ONE_CLOCK
// The entries of a leaf that belong to the block's rows.
struct Stretch {
  Long first, size;
  FN Stretch(const Job& job, const Work& w, int leaf, Long output)
      : first((output * job.rows + w.rows[0]) * width_of(leaf)),
        size((job.rows - w.rows[0] < L ? job.rows - w.rows[0] : L) * width_of(leaf)) {}
};

FN void to_rows(const V* lanes, S* __restrict rows) {
  FOR_LEAVES(leaf)
    for (int l = 0; l < L; l++)
      UNROLL_BY_4 for (int d = 0; d < width_of(leaf); d++)
        rows[OFFSETS[leaf] * L + l * width_of(leaf) + d] = LANE(lanes[OFFSETS[leaf] + d], l);
}

FN void to_lanes(const S* __restrict rows, V* lanes) {
  FOR_LEAVES(leaf)
    for (int l = 0; l < L; l++)
      UNROLL_BY_4 for (int d = 0; d < width_of(leaf); d++)
        ((S*)lanes)[(OFFSETS[leaf] + d) * L + l] = rows[OFFSETS[leaf] * L + l * width_of(leaf) + d];
}

// Calls task(at, Number()) on so many entries: on whole packs, and then on single ones.
template <class Task> FN void in_packs(Long size, Task task) {
  Long at = 0;
  for (; at + PACK <= size; at += PACK) task(at, Pack());
  for (; at < size; at++) task(at, S());
}

template <class Number> FN Number load(const S* from, Number) {
  Number x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <class Number> FN void store(S* to, Number x) { __builtin_memcpy(to, &x, sizeof x); }

APART void copy_output(const Job& job, Work& w, Long output, const V* y) {
  S* const rows = w.room->rows[DEGREE];
  to_rows(y, rows);
  FOR_LEAVES(leaf) {
    const Stretch own(job, w, leaf, output);
    __builtin_memcpy(job.ys[leaf] + own.first, rows + OFFSETS[leaf] * L, own.size * sizeof(S));
  }
}

#if !NOISE
// Writes the outputs from `first` up to `last`, which lie strictly inside the attempt.
FN void interpolate_outputs(const Job& job, Work& w, Long first, Long last) {
  auto& rows = w.room->rows;
  find_path(w, w.clocks.running);
  for (int p = 0; p <= DEGREE; p++) to_rows(p < DEGREE ? w.polynomial[p] : w.attempt.y, rows[p]);
  const double start = LANE(w.direction, 0) * LANE(w.clocks.position, 0);
  const S rate = 1 / LANE(w.attempt.h, 0);
  for (Long output = first; output < last; output++) {
    const S since = S(job.times[output] - start), theta = since * rate;
    FOR_LEAVES(leaf) {
      const Stretch own(job, w, leaf, output);
      S* const out = job.ys[leaf] + own.first;
      in_packs(own.size, [&](Long at, auto kind) {
        const auto coefficient = [&](int p) { return load(rows[p] + OFFSETS[leaf] * L + at, kind); };
        store(out + at, coefficient(DEGREE) + since * in_basis(theta, coefficient));
      });
    }
  }
}

// Moves the cursor past the outputs of the step that ends at `end`, and writes them if asked to.
APART void save_block(const Job& job, Work& w, const T& ends, M due, M closed, bool writes) {
  Clocks& c = w.clocks;
  const double sign = LANE(w.direction, 0), start = LANE(c.position, 0), end = LANE(ends, 0);
  const auto position = [&](Long output) { return output < job.outputs ? sign * job.times[output] : INF; };
  Long output = LANE(c.saved, 0);
  for (; position(output) == start && start < end; output++)
    if (writes) copy_output(job, w, output, w.attempt.y);
  const Long first = output;
  while (position(output) < end) output++;
  if (writes && output > first) interpolate_outputs(job, w, first, output);
  for (; LANE(closed, 0) && position(output) == end; output++)
    if (writes) copy_output(job, w, output, w.attempt.end);
  if (!writes && ALL_STAGES > STAGES) find_path(w, due);
  c.saved = due ? M() + I(output) : c.saved;
  c.due = position(output);
}

// The reverse: sums the cotangents of those outputs into those of the polynomial's coefficients, and then of y.
FN void pull_rows(const Job& job, const Pullback& back, Work& w, const Clocks& before, V (&coefficients)[DEGREE + 1][WIDTH]) {
  auto& rows = w.room->rows;
  clear(rows);
  const double start = LANE(w.direction, 0) * LANE(before.position, 0);
  const S h = LANE(w.attempt.h, 0), rate = h == 0 ? 0 : 1 / h;
  for (Long output = LANE(before.saved, 0); output < LANE(w.attempt.interpolated, 0); output++) {
    const S since = S(job.times[output] - start), theta = since * rate;
    FOR_LEAVES(leaf) {
      const Stretch own(job, w, leaf, output);
      in_packs(back.cotangents[leaf] ? own.size : 0, [&](Long at, auto kind) {
        const auto cotangent = load(back.cotangents[leaf] + own.first + at, kind);
        const auto add = [&](int p, decltype(kind) share) {
          S* const sum = rows[p] + OFFSETS[leaf] * L + at;
          store(sum, load(sum, kind) + share);
        };
        pull_basis(theta, since * cotangent, add);
        add(DEGREE, cotangent);
      });
    }
  }
  for (int p = 0; p <= DEGREE; p++) to_lanes(rows[p], coefficients[p]);
}
#endif
#endif
