// The exact reverse of the steps taken. Each attempt is repeated from its checkpoint, and then pulled back.
// Step sizes are constants, so the steps of a segment move with its start, and the landing step absorbs
// the difference from its end.
//
// A second set of adjoints carries the estimate of the first's error, as gradients/refinement.py explains.
#pragma once
#include "events_reverse.h"
#include "method_reverse.h"
#include "saltation.h"
#if ONE_CLOCK
#include "lockstep.h"
#else
#include "stepper.h"
#endif

#if !ONE_CLOCK && !NOISE
// Takes in the cotangents of lane l's outputs in this step. The last row of the polynomial is that of y.
FN void pull_outputs(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before, int l) {
  const Long row = w.rows[l];
  const double start = LANE(w.direction, l) * LANE(before.position, l);
  const S h = LANE(w.attempt.h, l), rate = h == 0 ? 0 : 1 / h;
  S few[DEGREE + 1][WIDTH <= 16 ? WIDTH : 1];
  const auto sums = [&](int p) -> S* { return WIDTH <= 16 ? few[p] : w.room->rows[p]; };
  UNROLL for (int p = 0; p <= DEGREE; p++)
    for (int d = 0; d < WIDTH; d++) sums(p)[d] = 0;
  for (Long output = LANE(before.saved, l); output < LANE(w.attempt.interpolated, l); output++) {
    const S since = S(time_of(job, output, row) - start), theta = since * rate;
    FOR_LEAVES(leaf) {
      if (!back.cotangents[leaf]) continue;
      const S* __restrict cotangent = back.cotangents[leaf] + (output * job.rows + row) * width_of(leaf);
      for (int d = 0; d < width_of(leaf); d++) {
        pull_basis(theta, since * cotangent[d], [&](int p, S share) { sums(p)[OFFSETS[leaf] + d] += share; });
        sums(DEGREE)[OFFSETS[leaf] + d] += cotangent[d];
      }
    }
  }
  FOR_ENTRIES(d)
    UNROLL for (int p = 0; p <= DEGREE; p++) LANE(g.polynomial[p][d], l) = sums(p)[d];
}
#endif

// The same outputs depend on their own times, on the step's start and on its size.
APART void pull_output_times(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before, int l) {
  const Long row = w.rows[l];
  const double start = LANE(w.direction, l) * LANE(before.position, l), h = LANE(w.attempt.h, l);
  for (Long output = LANE(before.saved, l); output < LANE(w.attempt.interpolated, l); output++) {
    const double theta = h == 0 ? 0 : (time_of(job, output, row) - start) / h;
    double of_time = 0, of_h = 0;
    for (int leaf = 0; leaf < LEAVES; leaf++)
      for (int d = 0; back.cotangents[leaf] && d < width_of(leaf); d++) {
        const S cotangent = back.cotangents[leaf][(output * job.rows + row) * width_of(leaf) + d];
        if (cotangent == 0) continue;
        of_time += cotangent * LANE(velocity_at(w, OFFSETS[leaf] + d, splat(S(theta))), l);
        of_h -= cotangent * theta * theta * LANE(bend(w, OFFSETS[leaf] + d, splat(S(theta))), l);
      }
    if (back.times) ONCE(back.times[output * job.rows + row] += of_time);
    LANE(g.time, l) -= S(of_time);
    LANE(g.h, l) += S(of_h);
  }
}

APART void pull_jumps(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before) {
  FOR_LANES(l, w.attempt.stopped) {
    const Long row = w.rows[l], jump = job.changes[stop_index(job, LANE(before.segment, l), row)];
    FOR_LEAVES(leaf)
      for (int d = 0; jump >= 0 && back.deltas[leaf] && d < width_of(leaf); d++)
        back.deltas[leaf][(jump * job.rows + row) * width_of(leaf) + d] =
            LANE(w.direction, l) * LANE(g.y[OFFSETS[leaf] + d], l);
  }
}

// Pulls the adjoints back through the attempt that led from `before` to w.clocks. Leaves in `reached` the
// cotangent of all the states that it made, and returns what pull_stages does.
SHARED_ON_CPU M retreat(const Job& job, const Pullback& back, Work& w, Adjoints& g, const Clocks& before, V* reached) {
  const Attempt& a = w.attempt;
  const bool timed = EVENTS || (!NOISE && back.times);
  if (any(a.stopped)) pull_jumps(job, back, w, g, before);
  g.h = g.time = V();
  clear(g.polynomial);
  const M saved = reached ? a.interpolated > before.saved : M();
#if NOISE
  if (any(saved)) pull_outputs(job, back, w, g, before);
#elif ONE_CLOCK
  if (any(saved)) pull_rows(job, back, w, before, g.polynomial);
#else
  FOR_LANES(l, saved) pull_outputs(job, back, w, g, before, l);
#endif
  if (timed && any(saved)) {
    find_path(w, M());
    FOR_LANES(l, saved) pull_output_times(job, back, w, g, before, l);
  }
  pull_events(job, back, w, g);
  // Rows that the loss does not depend on stay off, so that one on its way to infinity does no harm.
  M on = any_entry(g.y) | any_entry(g.slope) | any_entry(g.deviation);
  for (int p = 0; p <= DEGREE; p++) on |= any_entry(g.polynomial[p]);
#if NOISE
  if (LAGS) on |= any_entry(g.lag);
#endif
  on &= a.accepted;
  for (int d = 0; reached && d < WIDTH; d++) reached[d] = g.y[d] + g.polynomial[DEGREE][d];
  const M fast = any(on) ? pull_stages(w, g, on, timed) : M();

  on = a.restarted & any_entry(g.slope);
  if (any(on)) {
    pull_stage(w, g, 0, g.slope, on);
    FOR_ENTRIES(d) g.slope[d] = only(unless(on), g.slope[d]);
  }
  pull_settling(w, g, before);
  if (!timed) return fast;
  FOR_LANES(l, back.times ? a.lands : M())
    ONCE(back.stops[LANE(before.segment, l) * job.rows + w.rows[l]] += LANE(g.variation, l) + LANE(g.h, l));
  g.variation = g.time + (a.lands ? -g.h : g.variation);
  return fast;
}

// `back` holds the pullback of the gradient, and then that of its error.
FN void retreat_both(const Job& job, const Pullback* back, Work& w, Reversal& r, const Clocks& before) {
  const M fast = retreat(job, back[0], w, r.gradient, before, r.error.deviation);
  if (r.weight == 0 && job.check_gradient && any(fast)) r.weight = 1;
  if (HAS_ERROR && r.weight != 0) {
    FOR_ENTRIES(d) r.error.deviation[d] *= r.weight;
    retreat(job, back[1], w, r.error, before, nullptr);
  }
#if WATCHES
  if (any(w.attempt.accepted & w.attempt.crosses)) pull_switches(back[0], w, r, before);
#endif
}

FN void clear_rows(Adjoints& g) {
  clear(g.y);
  clear(g.slope);
  clear(g.variation);
  clear(g.sums.rows);
#if NOISE
  clear(g.lag);
  clear(g.gap);
#endif
#if HAS_MASS
  clear(g.mass);
#endif
}

FN void open_sums(const Pullback* back, Reversal& r) {
  clear(r.gradient.sums);
  clear(r.gradient.deviation);
  clear(r.error.sums);
  r.gradient.sums.gradients = back[0].tensors;
  r.error.sums.gradients = back[1].tensors;
}

FN void flush_sums(const Job& job, const Pullback* back, const Reversal& r) {
  flush(r.gradient.sums, back[0].tensors);
  if (job.check_gradient) flush(r.error.sums, back[1].tensors);
}

// Where a block is one row, it is always checked: on CUDA, its neighbours would have to wait for it anyway.
APART void open_block(const Job& job, const Pullback* back, Reversal& r, Long first_row) {
  clear_rows(r.gradient);
  clear_rows(r.error);
  const Long blocks = (job.rows + L - 1) / L, block = first_row / L, group = block / sampling::STRIDE;
  r.weight = job.check_gradient;
  if (L == 1 || blocks * VALUES <= sampling::FEW_CELLS) return;
  const Long left = blocks - group * sampling::STRIDE, size = left < sampling::STRIDE ? left : sampling::STRIDE;
  // The place within each group moves on, so that the threads get equal shares.
  if (block % sampling::STRIDE != group % size) r.weight = 0;
  r.weight *= back[1].power == 1 ? S(size) : LANE(m::sqrt(splat(S(size))), 0);
}

FN void store_adjoints(const Job& job, const Pullback& back, const Work& w, const Adjoints& g, int l) {
  const Long row = w.rows[l];
  FOR_LEAVES(leaf)
    for (int d = 0; back.y0[leaf] && d < width_of(leaf); d++)
      back.y0[leaf][row * width_of(leaf) + d] = LANE(g.y[OFFSETS[leaf] + d], l);
  if (back.times) ONCE(back.times[row] += LANE(g.variation, l));
  store_row(g.sums, back.tensors, l, row, job.rows);
#if HAS_MASS
  for (int i = 0; back.mass && i < WIDTH * WIDTH; i++) back.mass[row * WIDTH * WIDTH + i] = LANE(g.mass[i / WIDTH][i % WIDTH], l);
#endif
}

FN void store_lane(const Job& job, const Pullback* back, const Work& w, const Reversal& r, int l, Long evaluations) {
  store_adjoints(job, back[0], w, r.gradient, l);
  if (r.weight != 0) store_adjoints(job, back[1], w, r.error, l);
  back->evaluations[w.rows[l]] = evaluations;
}

#if FRAMES
// All that the reverse reads of an attempt. Most have no outputs, and so need little.
FN void copy_attempt(const Attempt& from, Attempt& to, const Clocks& before) {
  if (any(from.interpolated > before.saved)) return void(to = from);
  to.h = from.h;
  to.accepted = from.accepted;
  to.stopped = from.stopped;
  to.restarted = from.restarted;
  to.interpolated = from.interpolated;
  to.noise = from.noise;
}

// Repeats so many attempts from the clocks' checkpoint, and pulls them back.
template <class Repeat>
FN void reverse_stretch(const Job& job, const Pullback* back, Work& w, Reversal& r, const Clocks&, int size, Repeat repeat) {
  for (w.frame = r.frames; w.frame < r.frames + size; w.frame++) {
    w.frame->before = w.clocks;
    repeat(true);
    copy_attempt(w.attempt, w.frame->attempt, w.frame->before);
  }
  while (w.frame > r.frames) {
    const Frame& frame = *--w.frame;
    copy_attempt(frame.attempt, w.attempt, frame.before);
    w.clocks.attempts = frame.before.attempts;
    find_activations(w);
    retreat_both(job, back, w, r, frame.before);
  }
  w.frame = nullptr;
}
#else
template <class Repeat>
FN void reverse_stretch(const Job& job, const Pullback* back, Work& w, Reversal& r, const Clocks& before, int, Repeat repeat) {
  repeat(true);
  retreat_both(job, back, w, r, before);
}
#endif

// Reverses the rows from `first_row` on. The gradients that rows share stay in the sums.
template <class Interrupted>
FN void reverse_block(const Job& job, const Pullback* back, Work& w, Reversal& r, Long first_row,
                      Interrupted interrupted) {
  Tape tape(job, first_row / L);
  load_block(job, w, first_row);
#if KEEPS
  w.store.is_filled = true;
#endif
  open_block(job, back, r, first_row);
  M evaluations = M();
  const auto repeat = [&](bool keep) {
    evaluations -= w.clocks.evaluations;
    repeat_step(job, w, keep);
    evaluations += w.clocks.evaluations;
  };
  const Long length = tape.header->length, stretches = (length + STRETCH - 1) / STRETCH;
  // A tape that held every stretch is left as it is; any other keeps at least its first checkpoint.
  const int held = stretches <= job.budget ? tape.header->held : 1;
  for (Long wanted = (stretches - 1) * STRETCH; wanted >= 0; wanted -= STRETCH) {
    w.clocks = tape.top();
    bool stop = interrupted();
    for (; w.clocks.attempts < wanted && !stop; stop = interrupted()) {
      repeat(false);
      if (w.clocks.attempts % STRETCH == 0) ONCE(tape.offer(w.clocks));
    }
    if (stop) break;
    reverse_stretch(job, back, w, r, tape.top(), length - wanted < STRETCH ? length - wanted : STRETCH, repeat);
    ONCE(tape.header->held--);
  }
  ONCE(tape.header->held = held);
  for (int l = 0; l < L && first_row + l < job.rows; l++) store_lane(job, back, w, r, l, LANE(evaluations, l));
}
