// A start that satisfies the algebraic equations, and has the same M·y as the given one; see methods/implicit/stiff.py.
// Where plain Newton steps do not find it, the solve is left to Python, which damps them or names the cause.
#pragma once
#include "linearization.h"

#if HAS_MASS
constexpr int NEWTON_STEPS = 16;

// Leaves Newton's correction of the clocks' y in `delta`.
FN void find_correction(Work& w, V* delta, M counted) {
  const Clocks& c = w.clocks;
  V* moved = w.scratch[1];
  FOR_ENTRIES(d) {
    spare_cells(w)[d] = c.y[d];
    moved[d] = c.y[d] - c.given[d];
  }
  probe(w, V(), delta, counted);
  for (int d = 0; d < WIDTH; d++) delta[d] = is_algebraic(w, d) ? delta[d] : times_mass(w, moved, d);
  linearize(w, c.y);
  factorize_matrix(w, w.room->factors[1], V());
  solve(w.room->factors[1], delta);
}

FN V relative_size(const V* y, const V* delta) {
  const auto reach = [&](int d) { return m::max(m::abs(y[d]), m::abs(y[d] - delta[d])) + S(DOUBLE ? 1e-77 : 3e-10); };
  V largest = V(), sum = V();
  for (int d = 0; d < WIDTH; d++) largest = m::max(largest, reach(d));
  for (int d = 0; d < WIDTH; d++) {
    const V share = delta[d] / (reach(d) + S(DOUBLE ? 1.2e-4 : 1.9e-2) * largest);
    sum += share * share;
  }
  return m::sqrt(sum);
}

// Whether the algebraic equations determine their unknowns: an irregular right side has a solution of its size.
FN M is_regular(Work& w) {
  V *x = w.scratch[0], *columns = w.scratch[1];
  FOR_ENTRIES(d) columns[d] = V();
  for (int i = 0; i < WIDTH; i++) {
    const auto entry = [&](int j) { return m::abs(is_algebraic(w, i) ? w.room->jacobian[i][j] : w.mass[i][j]); };
    V row = V();
    for (int j = 0; j < WIDTH; j++) row = m::max(row, entry(j));
    for (int j = 0; j < WIDTH; j++) columns[j] = m::max(columns[j], entry(j) / row);
    x[i] = row * scrambled(i);
  }
  solve(w.room->factors[1], x);
  V largest = V();
  for (int j = 0; j < WIDTH; j++) largest = m::max(largest, m::abs(x[j]) * columns[j]);
  return largest * m::EPSILON < S(1e-3);
}

SELDOM void settle(Work& w, M fresh) {
  Clocks& c = w.clocks;
  // On one clock, a checkpoint is taken after this.
  FOR_ENTRIES(d) c.y[d] = c.given[d] = c.is_settled ? c.given[d] : c.y[d];
  c.is_settled = fresh;
  V *delta = w.scratch[0], before = splat(S(INF));
  M open = fresh;
  for (int round = 0; round < NEWTON_STEPS && any(open); round++) {
    find_correction(w, delta, open);
    const V size = relative_size(c.y, delta);
    FOR_ENTRIES(d) c.y[d] -= only(open, delta[d]);
    fail(c, open & unless(size <= before), NEEDS_PYTHON);
    open &= c.running & (size > S(DOUBLE ? 4e-10 : 7e-5));  // Convergence is quadratic, so that leaves rounding.
    before = S(2) * size;
  }
  fail(c, open | (fresh & unless(is_regular(w))), NEEDS_PYTHON);
}
#else
FN void settle(Work&, M) {}
#endif
