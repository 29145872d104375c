// What a field meets as it runs, in one more tensor that starts at zero. notes.py reads it.
#pragma once
#include "elementary.h"

enum Note { INEXACT, MISSED, VISITED, MISSED_AT = VISITED + BRANCHES };  // The last holds a row's y, and t.

FN void note(const S* notes, int place) { ((volatile S*)notes)[place] = 1; }

// Returns x, which is an integer that must lie between the bounds.
FN V within(V x, V low, V high, const S* notes) {
  if (lanes_of((x < low) | (x > high))) note(notes, INEXACT);
  return x;
}

// An index into `length` entries, which is safe to use even if it was out of range.
FN V position(V index, V length, V wraps, const S* notes) {
  index += only((index < 0) & (wraps != 0), length);
  return only((within(index, V(), length - S(1), notes) >= 0) & (index < length), index);
}

FN void note_branch(const S* notes, int branch) {
  if (notes[VISITED + branch] == 0) note(notes, VISITED + branch);
}

// No recorded branch holds at the cells `a`. The solve fails, and Python records the field there.
FN void note_miss(const S* notes, const V* a, V* k) {
  for (int d = 0; notes[MISSED] == 0 && d <= FIELD_WIDTH; d++) ((S*)notes)[MISSED_AT + d] = LANE(a[d], 0);
  note(notes, MISSED);
  for (int d = 0; d < FIELD_WIDTH; d++) k[d] = splat(S(NOT_A_NUMBER));
}
