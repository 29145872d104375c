// A Rosenbrock method, as in methods/implicit/rosenbrock.py and stiff.py.
#pragma once
#include "settling.h"

#if ROSENBROCK
constexpr S GAMMA = S(RATES[0]);

FN void start_method(Work& w) {
  Clocks& c = w.clocks;
  const M fresh = c.fresh & c.running;
  if (!any(fresh)) return;
  c.last_size = only(unless(fresh), c.last_size);
  settle(w, fresh);
}

// Σⱼ Cᵢⱼ kⱼ
FN void couple(const Work& w, int s, V* sum) {
  FOR_ENTRIES(d) sum[d] = combine(COUPLING[s], s, w.attempt.k, d);
}

// Turns the field's value at stage s into that stage's slope.
FN void solve_stage(Work& w, int s, const V* value) {
  Attempt& a = w.attempt;
  V* const coupled = w.scratch[0];
  couple(w, s, coupled);
  FOR_ENTRIES(d) {
    const V force = value[d] + times_mass(w, coupled, d);
    a.k[s][d] = GAMMA * (USES_TIME && RATES[s] != 0 ? force + S(RATES[s]) * a.h * w.room->jacobian[d][WIDTH] : force);
  }
  solve(w.room->factors[0], a.k[s]);
}

STEP_PART void evaluate_stages(const Job&, Work& w, const Interval& step, bool keep) {
  Attempt& a = w.attempt;
  open_attempt(w, step);
  FOR_ENTRIES(d) a.y[d] = w.clocks.y[d];
  linearize(w, a.y);
  factorize_matrix(w, w.room->factors[0], GAMMA * a.h);
  solve_stage(w, 0, w.clocks.slope);
  UNROLL for (int s = 1; s < STAGES; s++) {
    evaluate_stage(w, s, stage_cells(w, s, keep), a.last_slope, w.clocks.running);
    solve_stage(w, s, a.last_slope);
  }
  FOR_ENTRIES(d) a.end[d] = a.y[d] + a.h * combine(B, STAGES, a.k, d);
  a.between = V();
}

FN V last_slope(const Work& w, int d) { return w.attempt.last_slope[d]; }

// With d = f(u) - M·u′ the defect of the interpolant u, γh (M - γhJ)⁻¹ d tends to its error as the stiffness grows.
APART V error_between(const Job& job, Work& w) {
  Attempt& a = w.attempt;
  const V theta = splat(S(defect::CHECKED_AT));
  V *velocity = w.scratch[1], *error = w.scratch[2];
  find_path(w, M());
  FOR_ENTRIES(d) {
    spare_cells(w)[d] = state_at(w, d, theta);
    velocity[d] = velocity_at(w, d, theta);
  }
  probe(w, theta * narrow(a.length), error, w.clocks.running);
  FOR_ENTRIES(d) error[d] = S(GAMMA / defect::SLACK) * a.h * (error[d] - times_mass(w, velocity, d));
  solve(w.room->factors[0], error);
  return a.between = mean_square(job, [&](int d) { return in_tolerances(w, d, error[d]); });
}

// The error's coefficient is expected to grow as it did since the step before (Gustafsson's controller).
FN V expected_error(Clocks& c, const Interval& step, Error error, M accepted) {
  const V least = splat(S(defect::NEGLIGIBLE * defect::NEGLIGIBLE)), now = m::at_least(error.end, least);
  const V shrink = c.last_size / step.size;
  V growth = now / c.last_error;
  UNROLL for (int power = 0; power <= ERROR_ORDER; power++) growth *= shrink * shrink;
  const V trend = accepted & (now > least) & m::finite(growth) ? m::at_least(growth, splat(1)) : splat(1);
  c.last_error = accepted ? now : c.last_error;
  c.last_size = accepted ? step.size : c.last_size;
  return m::max(error.end * trend, error.between);
}
#endif
