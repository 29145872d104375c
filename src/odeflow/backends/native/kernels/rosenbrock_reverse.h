// The reverse of rosenbrock.h and settling.h. J is a part of the step, so this holds second derivatives of the field.
#pragma once
#include "stages_reverse.h"

#if ROSENBROCK
// Turns the cotangent of stage s's slope into that of its force, and gives the matrix and the earlier slopes theirs.
// g.jacobian gets that of h·J.
FN void pull_solution(Work& w, Adjoints& g, int s, M on) {
  const Attempt& a = w.attempt;
  V* const force = g.k[s];
  solve_transposed(w.room->factors[0], force);
  FOR_ENTRIES(d) force[d] = only(on, GAMMA * force[d]);
  for (int i = 0; i < WIDTH; i++) {
    FOR_ENTRIES(j) g.jacobian[i][j] += force[i] * a.k[s][j];
    g.jacobian[i][WIDTH] += S(RATES[s]) * force[i];
    const V coupled = times_mass<true>(w, force, i);
    for (int j = 0; j < s; j++) g.k[j][i] += S(COUPLING[s][j]) * coupled;
  }
#if HAS_MASS
  couple(w, s, w.scratch[0]);
  for (int i = 0; i < WIDTH; i++)
    FOR_ENTRIES(j) g.mass[i][j] += only(on, force[i] * (w.scratch[0][j] - a.k[s][j] / GAMMA));
#endif
}

APART void pull_linearization(Work& w, Adjoints& g, M on) {
  V* const cotangents = g.jacobian[0];
  for (int i = 0; i < WIDTH * (WIDTH + 1); i++) {
    g.h += only(on, cotangents[i] * w.room->jacobian[0][i]);
    cotangents[i] = only(on, cotangents[i] * w.attempt.h);
  }
  for (int i = 0; i < linear::CLEARED; i++) g.linear_cells[i] = V();
  linear::pull(w.inputs, g.sums, w.room->linear_cells, g.linear_cells, cotangents, on);
  FOR_ENTRIES(d) g.y[d] += only(on, g.linear_cells[d]);
  g.time += only(on, g.linear_cells[TIME]);
}

FN M pull_stages(Work& w, Adjoints& g, M on, bool timed) {
  pull_results(w, g, on, timed);
  clear(g.jacobian);
  for (int s = STAGES - 1; s >= 0; s--) {
    pull_solution(w, g, s, on);
    if (s) pull_evaluation(w, g, s, g.k[s], on, timed);
  }
  FOR_ENTRIES(d) g.slope[d] += g.k[0][d];
  pull_linearization(w, g, on);
  return on;  // On a stiff problem, no block can stand for another.
}

#if HAS_MASS
// By the implicit function theorem. The attempt has left its linearization at the settled state.
SELDOM void pull_settled(Work& w, Adjoints& g, M on) {
  V *of_residual = w.scratch[0], *of_field = w.scratch[1], *velocity = w.scratch[2];
  Factors& factors = w.room->factors[1];
  factorize_matrix(w, factors, V());
  for (int d = 0; d < WIDTH; d++) {
    of_residual[d] = g.y[d];
    velocity[d] = is_algebraic(w, d) ? -w.room->jacobian[d][WIDTH] : w.clocks.slope[d];
  }
  solve_transposed(factors, of_residual);
  solve(factors, velocity);
  for (int i = 0; i < WIDTH; i++) {
    of_field[i] = only(on & is_algebraic(w, i), -of_residual[i]);
    // A zero row of M has a gradient too, through its term of M·y′.
    FOR_ENTRIES(j) {
      const V moved = w.attempt.y[j] - w.clocks.given[j];
      g.mass[i][j] += only(on, of_residual[i] * (is_algebraic(w, i) ? velocity[j] : -moved));
    }
  }
  pull_stage(w, g, 0, of_field, on);
  for (int d = 0; d < WIDTH; d++) g.y[d] = on ? times_mass<true>(w, of_residual, d) : g.y[d];
}
#endif

FN void pull_settling(Work& w, Adjoints& g, const Clocks& before) {
#if HAS_MASS
  const M on = before.fresh & before.running & any_entry(g.y);
  if (any(on)) pull_settled(w, g, on);
#endif
}
#endif
