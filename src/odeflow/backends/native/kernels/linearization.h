// The field's derivatives at a point, and the matrix of a stiff method, as in linalg/linearization.py.
#pragma once
#include "factors.h"
#include "norm.h"

#if ROSENBROCK
// At the clocks' own time. An infinite derivative, as that of √y at 0, counts as zero.
APART void linearize(Work& w, const V* y) {
  Room& room = *w.room;
  FOR_ENTRIES(d) room.linear_cells[d] = y[d];
  room.linear_cells[TIME] = field_time(w, T());
  V* const entries = room.jacobian[0];
  clear(room.jacobian);
  linear::field(w.inputs, room.linear_cells, entries);
  for (int i = 0; i < WIDTH * (WIDTH + 1); i++) entries[i] = only(m::finite(entries[i]), entries[i]);
}

FN V mass_entry(const Work& w, int i, int j) {
#if HAS_MASS
  return w.mass[i][j];
#else
  return splat(i == j);
#endif
}

FN M is_algebraic(const Work& w, int i) {
  M found = M();
  for (int j = 0; HAS_MASS && j < WIDTH; j++) found |= mass_entry(w, i, j) != 0;
  return HAS_MASS ? unless(found) : found;
}

// Entry i of M·x, or with `TRANSPOSED` of Mᵀ·x.
template <bool TRANSPOSED = false> FN V times_mass(const Work& w, const V* x, int i) {
  V sum = HAS_MASS ? V() : x[i];
  for (int j = 0; HAS_MASS && j < WIDTH; j++) sum += (TRANSPOSED ? mass_entry(w, j, i) : mass_entry(w, i, j)) * x[j];
  return sum;
}

// Factorizes M - weight·J. Where the weight is zero, algebraic equations get -1 in its place.
APART void factorize_matrix(Work& w, Factors& f, V weight) {
  for (int i = 0; i < WIDTH; i++) {
    const V own = is_algebraic(w, i) & (weight == 0) ? splat(-1) : weight;
    FOR_ENTRIES(j) f.entries[i][j] = mass_entry(w, i, j) - own * w.room->jacobian[i][j];
  }
  factorize(f);
}
#endif
