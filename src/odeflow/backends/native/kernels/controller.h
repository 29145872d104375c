// The choice of step sizes, by the rules of odeflow/control, whose constants config.h holds.
#pragma once
#include "method.h"

FN V finite_root(V squared) { return m::finite(squared) ? m::sqrt(squared) : splat(1e30f); }

FN V first_guess(V state, V speed, V span) {
  using namespace first_step;
  const V guess = (state < S(NEGLIGIBLE)) | (speed < S(NEGLIGIBLE)) ? splat(FALLBACK) : S(SHARE) * state / speed;
  return m::at_least(guess, S(LEAST_OF_SPAN) * span);
}

// Leaves in scratch[0] how the slope changes over an Euler step.
FN void probe_euler(Work& w, V ahead, M counted) {
  const Clocks& c = w.clocks;
  FOR_ENTRIES(d) spare_cells(w)[d] = c.y[d] + w.direction * ahead * c.slope[d];
  probe(w, ahead, w.scratch[0], counted);
  FOR_ENTRIES(d) w.scratch[0][d] -= c.slope[d];
}

FN V first_size(V speed, V difference, V guess, V ahead) {
  using namespace first_step;
  const V change = m::at_most(m::at_least(speed, difference / m::at_least(ahead, splat(1e-30f))), splat(1e30f));
  const V size = m::exp(m::rough_log(S(SHARE) / change) * (S(1) / (ERROR_ORDER + 1)));
  return m::at_most(S(1 / SHARE) * guess, change <= S(FLAT) ? m::at_least(S(CAUTION) * guess, splat(FALLBACK)) : size);
}

#if !ONE_CLOCK
// For the clocks that have no size yet.
APART void choose_first_step(const Job& job, Work& w) {
  Clocks& c = w.clocks;
  const auto size_of = [&](const V* x) {
    return finite_root(mean_square(job, [&](int d) { return x[d] / error_scale(w, d, c.y[d], c.y[d]); }));
  };
  const V speed = size_of(c.slope), guess = first_guess(size_of(c.y), speed, w.span), ahead = m::at_most(guess, w.span);
  probe_euler(w, ahead, c.running & (c.size == 0));
  c.size = c.size == 0 ? first_size(speed, size_of(w.scratch[0]), guess, ahead) : c.size;
}
#endif

FN Interval next_interval(const Job& job, const Work& w) {
  using namespace steps;
  const Clocks& c = w.clocks;
  const V remaining = narrow(c.stop - c.position);
  Interval step;
  step.smallest = m::at_least(S(SMALLEST_OF_SPAN) * w.span, splat(S(job.min_step)));
  step.smallest = m::at_least(S(SMALLEST_OF_POSITION) * m::abs(narrow(c.position)), step.smallest);
#if NOISE
  step.end = w.cells.start + widen(CONVERTED(c.passed + 1, Whole)) * w.cells.size;
  step.lands = c.passed >= c.landing;
#else
  if (has_fixed_steps(job)) {
    const V slack = S(FIXED_SLACK * job.step_size) + S(job.time_rounding) * m::abs(narrow(c.stop));
    step.end = c.position + job.step_size;
    step.size = splat(S(job.step_size));
    step.lands = narrow(c.stop - step.end) <= m::at_most(slack, S(LARGEST_FIXED_SLACK) * step.size);
  } else {
    const V size = m::at_least(m::at_most(c.size, splat(S(job.max_step))), step.smallest);
    // The second of two even steps must not miss the stop by a rounding.
    step.lands = size * S(1 + LANDING_SLACK) >= remaining;
    step.size = m::at_most(size, m::at_least(remaining * S(0.5), step.smallest));
    step.end = c.position + widen(step.size);
  }
#endif
  // Far from zero, a position rounds. The step is as long as the clock really moves.
  step.end = choose(step.lands, c.stop, step.end);
  step.size = only(c.running, narrow(step.end - c.position));
  return step;
}

// Which clocks accept the attempt, given its error; and their next sizes.
FN M judge(const Job& job, Clocks& c, const Interval& step, Error error) {
  using namespace controller;
  const V squared = error.worst();
  const M accepted = c.running & (squared <= 1), rejected = c.running & unless(accepted);
  const S exponent = S(0.5) / (ERROR_ORDER + 1);
  const V next = m::at_least(expected_error(c, step, error, accepted), splat(SMALLEST_RATIO * SMALLEST_RATIO));
  V power = S(-(job.integral + job.proportional)) * exponent * m::rough_log(next);
  const V previous = m::at_least(c.ratio, splat(SMALLEST_PREVIOUS * SMALLEST_PREVIOUS));
  if (job.proportional > 0) power += only(accepted, S(job.proportional) * exponent * m::rough_log(previous));
  V factor = only(m::finite(squared), S(job.safety) * m::rough_exp(power));
  const V most = accepted ? (c.retrying ? splat(1) : splat(S(job.max_factor))) : splat(steps::AFTER_REJECTION);
  factor = m::at_most(m::at_least(factor, splat(S(job.min_factor))), most);
  c.size = step.lands & (factor >= 1) ? m::at_least(step.size * factor, c.size) : step.size * factor;
  c.ratio = accepted ? squared : c.ratio;
  c.retrying = rejected;
  c.rejected += count(rejected);
  if (any(rejected)) {
    V broken = V();
    FOR_ENTRIES(d) broken += c.slope[d] * S(0);
    const M stuck = rejected & ((step.size <= S(steps::STUCK) * step.smallest) | (broken != 0));
    fail(c, stuck, STEP_UNDERFLOW);
    fail(c, stuck & ((squared != squared) | (broken != 0)), NOT_FINITE);
  }
  return accepted;
}
