// Each lane's place in a signal. compiler/signals.py writes the calls, and knots.py lays out the knots.
#pragma once
#include "lookups.h"
#include "times.h"

struct Knot {
  double start, origin;  // of a piece, and of its polynomial
};

// It only remembers the last search, so no checkpoint needs it.
struct Cursor {
  T low, high, origin;
  V piece;

  FN void forget(int l) { LANE(piece, l) = 0, LANE(low, l) = LANE(high, l) = 0; }

  // A step goes on to a neighbour. Only a start, or a return to a checkpoint, needs the bisection.
  APART void seek(const Knot* knots, Long size, double now, int l) {
    Long at = Long(LANE(piece, l));
    const auto holds = [&] { return knots[at].start <= now && now < knots[at + 1].start; };
    if (!holds()) at = now < knots[at].start ? at - 1 : at + 2 < size ? at + 1 : at;
    if (!holds()) {
      at = 0;
      for (Long end = size - 1; at + 1 < end;) {
        const Long middle = (at + end) / 2;
        if (knots[middle].start <= now) at = middle;
        else end = middle;
      }
    }
    LANE(piece, l) = S(at);
    LANE(low, l) = knots[at].start;
    LANE(high, l) = knots[at + 1].start;
    LANE(origin, l) = knots[at].origin;
  }

  // Finds the piece of `now`, and the time since its origin.
  FN void locate(const S* table, Places at, T now, V& found, V& elapsed) {
    const M is_inside = (narrow(now - low) > 0) & (narrow(high - now) > 0);
    FOR_LANES(l, unless(is_inside)) seek((const Knot*)table + at.of(l) * at.pitch, at.pitch, LANE(now, l), l);
    found = piece;
    elapsed = narrow(now - origin);
  }
};

// The coefficients of each lane's piece, which serve all the stages of a step.
template <int N> struct Coefficients {
  V piece, values[N];

  FN void forget(int l) { LANE(piece, l) = -1; }

  FN void load(int i, const S* table, Places at, V wanted, int l) {
    LANE(values[i], l) = table[at.of(l) + Long(LANE(wanted, l)) * at.pitch];
  }
};

// A number just above x, or with a negative sign just below it. It is never subnormal, which is slow.
FN T beside(T x, double sign) { return x + sign * (later_of(x, T() - x) * 0x1p-52 + 1e-30); }
