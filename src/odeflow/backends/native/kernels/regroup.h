// A reverse pass with few idle lanes. Where the tapes hold every attempt, a row can be reversed beside any
// others, so rows that took about as many steps are put together, and their rejected attempts are left out.
#pragma once
#include "reverse.h"

constexpr int WINDOW = 16 * L;  // rows that are sorted together: few enough for their tapes to stay in cache

FN bool holds_every_attempt(const Job& job, Long window) {
  for (Long row = window; row < window + WINDOW && row < job.rows; row += L)
    if (Tape(job, row / L).header->length > job.budget) return false;
  return true;
}

// The window's rows by their accepted steps, in a counting sort. Returns how many there are.
static int sort_window(const Job& job, Long window, Long (&sorted)[WINDOW]) {
  const int size = job.rows - window < WINDOW ? job.rows - window : WINDOW;
  const auto key = [&](int i) { return 255 - (unsigned char)job.report[job.rows + window + i]; };
  int starts[257] = {};
  for (int i = 0; i < size; i++) starts[key(i) + 1]++;
  for (int i = 0; i < 256; i++) starts[i + 1] += starts[i];
  for (int i = 0; i < size; i++) sorted[starts[key(i)]++] = window + i;
  return size;
}

// Walks back over the attempts of one row that have a derivative. On a full tape, slot n holds attempt n.
struct Trail {
  const Clocks* slots;
  int lane, length, attempt, left = 0;

  // A rejected attempt counts only if it evaluated the first stage for the next.
  FN bool counts(int n) const {
    return slots[n].running[lane] && (slots[n].fresh[lane] || n + 1 == length || !slots[n + 1].retrying[lane]);
  }

  FN void start(const Job& job, Long row) {
    const Tape tape(job, row / L);
    slots = tape.slots;
    lane = row % L;
    attempt = length = tape.header->length;
    for (int n = 0; n < length; n++) left += counts(n);
  }

  FN const Clocks& step_back() {
    while (!counts(--attempt)) {}
    left--;
    return slots[attempt];
  }
};

// As reverse_block, but for the rows that sorting puts in that block's place.
template <class Interrupted>
FN void reverse_regrouped(const Job& job, const Pullback* back, Work& w, Reversal& r, Long first_row,
                          Interrupted interrupted) {
  const Long window = first_row / WINDOW * WINDOW;
  if (!holds_every_attempt(job, window)) return reverse_block(job, back, w, r, first_row, interrupted);
  Long sorted[WINDOW];
  const int first = first_row - window, rest = sort_window(job, window, sorted) - first, size = rest < L ? rest : L;
  Trail trails[L];
  int longest = 0;
  for (int l = 0; l < L; l++) {
    load_lane(job, w, l, sorted[first + (l < size ? l : 0)]);
    if (l < size) trails[l].start(job, w.rows[l]);
    longest = trails[l].left > longest ? trails[l].left : longest;
  }
  open_block(job, back, r, first_row);
  clear(r.gathered);
  M evaluations = M();
  // The rows are in step at their first attempts, which all need one more evaluation.
  for (; longest > 0 && !interrupted(); longest--) {
    for (int l = 0; l < size; l++)
      if (trails[l].left == longest) copy_lane(trails[l].step_back(), trails[l].lane, r.gathered, l);
    w.clocks = r.gathered;
    advance(job, w, false, true);
    evaluations += w.clocks.evaluations - r.gathered.evaluations;
    retreat_both(job, back, w, r, r.gathered);
  }
  for (int l = 0; l < size; l++) store_lane(job, back, w, r, l, evaluations[l]);
}
