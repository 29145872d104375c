// What all methods share: the evaluation of a stage, and the interpolant of the scheme in config.h.
#pragma once
#include "brownian.h"
#include "timeline.h"

// On one clock several loops share the parts of a step. Otherwise there is one, in which they are inlined.
#if ONE_CLOCK
#define STEP_PART APART
#else
#define STEP_PART FN
#endif

// Σⱼ weights[j] k[j][d] over the first `stages`; the zeros among the weights cost nothing.
FN V combine(const double (&weights)[ALL_STAGES], int stages, const V (&k)[ALL_STAGES][WIDTH], int d) {
  V sum = -V();
  UNROLL for (int j = 0; j < ALL_STAGES; j++)
    if (j < stages && weights[j] != 0) sum += S(weights[j]) * k[j][d];
  return sum;
}

// An explicit method's weights cancel, so they multiply differences of slopes.
FN void fit_polynomial(Work& w) {
  const auto& k = w.attempt.k;
  for (int d = 0; d < WIDTH; d++) {
    const V base = ROSENBROCK ? V() : k[0][d];
    UNROLL for (int p = 0; p < DEGREE; p++) {
      V sum = p ? -V() : base;
      UNROLL for (int s = !ROSENBROCK; s < ALL_STAGES; s++)
        if (INTERPOLANT[s][p] != 0) sum += S(INTERPOLANT[s][p]) * (k[s][d] - base);
      w.polynomial[p][d] = sum;
    }
  }
}

// Σₚ coefficient(p) bₚ(θ), in the basis b₀ = 1 and bₚ = θ (2θ - 1)ᵖ⁻¹.
template <class Number, class Coefficient> FN auto in_basis(Number theta, Coefficient coefficient) {
  auto sum = coefficient(DEGREE - 1);
  UNROLL for (int p = DEGREE - 2; p >= 0; p--) sum = sum * (p ? S(2) * theta - S(1) : theta) + coefficient(p);
  return sum;
}

// The reverse of that: calls share(p, cotangent · bₚ(θ)) for each p.
template <class Number, class Cotangent, class Share> FN void pull_basis(Number theta, Cotangent cotangent, Share share) {
  UNROLL for (int p = 0; p < DEGREE; p++) {
    share(p, cotangent);
    cotangent *= p ? S(2) * theta - S(1) : theta;
  }
}

// The mean slope of entry d over that fraction of the attempt.
FN V mean_slope(const Work& w, int d, V theta) {
  return in_basis(theta, [&](int p) { return w.polynomial[p][d]; });
}

// Its derivative by the fraction.
FN V bend(const Work& w, int d, V theta) {
  V sum = V(), derivative = V();
  UNROLL for (int p = DEGREE - 1; p > 0; p--) {
    derivative = derivative * (S(2) * theta - S(1)) + S(2) * sum;
    sum = sum * (S(2) * theta - S(1)) + w.polynomial[p][d];
  }
  return sum + theta * derivative;
}

FN V state_at(const Work& w, int d, V theta) { return w.attempt.y[d] + theta * w.attempt.h * mean_slope(w, d, theta); }
FN V velocity_at(const Work& w, int d, V theta) { return mean_slope(w, d, theta) + theta * bend(w, d, theta); }

// A step that is to be tried.
struct Interval {
  T end;
  V size, smallest;
  M lands;
};

// Where the activations of the next attempt are kept, if there is room for them.
FN void find_activations(Work& w) {
#if KEEPS
  w.kept = w.clocks.attempts < w.store.length ? w.store.first + w.clocks.attempts * w.store.pitch : nullptr;
#endif
}

// `keep` gives each stage cells of its own, for the reverse pass.
FN V* stage_cells(Work& w, int s, bool keep) {
#if KEEPS
  if (w.kept) return w.kept->cells[s];
#endif
#if FRAMES
  if (w.frame) return w.frame->cells[s];
#endif
  return w.room->cells[REVERSIBLE && keep ? s : 0];
}

// The cells for evaluations that the reverse pass does not need.
FN V* spare_cells(Work& w) { return w.room->cells[REVERSIBLE ? ALL_STAGES : 0]; }

// Stage s, or with s = ALL_STAGES one of a probe. It counts on the clocks that are `counted`.
FN void evaluate(Work& w, int s, V* cells, V* k, M counted) {
#if KEEPS
  V* const kept = w.kept && s < STAGES ? w.kept->k[s] : nullptr;
  if (kept && w.store.is_filled) {
    FOR_ENTRIES(d) k[d] = kept[d];
    return;
  }
#endif
  w.clocks.evaluations += count(counted);
#if ADJOINT && ONE_CLOCK
  field(w.inputs, cells, k, w.stages[s], w.clocks.running, w.all_rows);
#elif NOISE
  if (is_diffusion(s)) mix_noise(w, s), diffusion::field(w.inputs, cells, k);
  else field(w.inputs, cells, k);
#else
  field(w.inputs, cells, k);
#endif
#if KEEPS
  if (kept) FOR_ENTRIES(d) kept[d] = k[d];
#endif
}

// Evaluates the field at the y in the spare cells.
APART void probe(Work& w, V ahead, V* slope, M counted) {
  spare_cells(w)[TIME] = field_time(w, widen(ahead));
  evaluate(w, ALL_STAGES, spare_cells(w), slope, counted);
}

FN void open_attempt(Work& w, const Interval& step) {
  Attempt& a = w.attempt;
  find_activations(w);
  a.length = choose(w.clocks.running, step.end - w.clocks.position, T());
  a.h = step.size * w.direction;
  a.has_path = false;
}

// Evaluates the field where stage s is.
FN void evaluate_stage(Work& w, int s, V* cells, V* slope, M counted) {
  const Attempt& a = w.attempt;
  FOR_ENTRIES(d) cells[d] = a.y[d] + a.h * combine(A[s], s, a.k, d);
  cells[TIME] = field_time(w, C[s] * a.length);
  evaluate(w, s, cells, slope, counted);
}

// Fits the attempt's polynomial, once. The stages that only this needs count on the `wanted` clocks.
APART void find_path(Work& w, M wanted) {
  if (w.attempt.has_path) return;
  w.attempt.has_path = true;
  UNROLL for (int s = STAGES; s < ALL_STAGES; s++) evaluate_stage(w, s, stage_cells(w, s, true), w.attempt.k[s], wanted);
  fit_polynomial(w);
}
