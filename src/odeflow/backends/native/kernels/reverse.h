// The exact reverse of the steps taken. Each attempt is repeated from its checkpoint, and then pulled back.
#pragma once
#include "retreat.h"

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
