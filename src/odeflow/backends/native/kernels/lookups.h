// What the statements of lookups.py and scalars.py call.
#pragma once
#include "notes.h"

// The temporaries, as a reverse pass sees them. It loads some, and uses none.
struct Unread {
  FN V operator[](int) const { return splat(S(NOT_A_NUMBER)); }
};

// Lane l reads a table from entry first + step·rows[l] on.
struct Places {
  Long first, step, pitch;
  const Long* rows;
  FN Long of(int l) const { return first + step * rows[l]; }
};

template <bool UNIFORM> FN V look_up(const S* table, Places at, V position) {
  V x = splat(table[at.of(0) + Long(LANE(position, 0)) * at.pitch]);
  for (int l = 1; !UNIFORM && l < L; l++) LANE(x, l) = table[at.of(l) + Long(LANE(position, l)) * at.pitch];
  return x;
}

// Other threads may owe a share to the same entry.
FN void pull_up(S* gradient, Places at, V position, V cotangent, M on) {
  FOR_LANES(l, on) {
    S* entry = gradient + at.of(l) + Long(LANE(position, l)) * at.pitch;
#ifdef __CUDACC__
    deposit(entry, LANE(cotangent, l));
#else
    S seen = *entry, sum;
    do sum = seen + LANE(cotangent, l);
    while (!__atomic_compare_exchange(entry, &seen, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
#endif
  }
}

// By bisection. As in PyTorch, NaN comes after everything.
template <bool UNIFORM, bool RIGHT> FN V search(const S* table, Places at, V value) {
  V found = V();
  for (int l = 0; l < (UNIFORM ? 1 : L); l++) {
    const S *line = table + at.of(l) * at.pitch, x = LANE(value, l);
    Long low = 0;
    for (Long high = at.pitch; low < high;) {
      const Long middle = (low + high) / 2;
      if (RIGHT ? line[middle] > x : line[middle] >= x) high = middle;
      else low = middle + 1;
    }
    LANE(found, l) = S(low);
  }
  return UNIFORM ? splat(LANE(found, 0)) : found;
}

// An index that all rows share, as a graph's edges are, moves whole vectors.
FN bool is_shared(V position) { return !lanes_of(position != splat(LANE(position, 0))); }

FN V take(const V* cells, int pitch, V position) {
  V x = cells[int(LANE(position, 0)) * pitch];
  if (!is_shared(position))
    for (int l = 1; l < L; l++) LANE(x, l) = LANE(cells[int(LANE(position, l)) * pitch], l);
  return x;
}

FN void put(V* cells, int pitch, V position, V x) {
  if (is_shared(position)) cells[int(LANE(position, 0)) * pitch] += x;
  else for (int l = 0; l < L; l++) LANE(cells[int(LANE(position, l)) * pitch], l) += LANE(x, l);
}

#ifdef __CUDACC__
#define WIDE(name, ...) ::name(__VA_ARGS__)
#else
#define WIDE(name, ...) __builtin_##name(__VA_ARGS__)
#endif

FN double first_lane(V x) { return LANE(x, 0); }

// A product that is not fused into the next sum, as Python's never is.
FN double rounded(double x) {
  volatile double kept = x;
  return kept;
}

FN double wide_remainder(double x, double y) {
  const double rest = WIDE(fmod, x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}
