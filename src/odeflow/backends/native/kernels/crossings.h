// Finds the first crossing of zero inside an attempt, as integrate/events/crossings.py does.
#pragma once
#include "conditions.h"

#if EVENTS
struct Bracket {
  V low, high, before[EVENTS], after[EVENTS], side[EVENTS], peak[EVENTS];

  // Whether a condition has crossed, in its direction, between `low` and where it has that value.
  FN M fires(int e, V value) const {
    const M crossed = (side[e] * value < 0) | ((value == 0) & (before[e] != 0));
    return crossed & (side[e] * S(DIRECTIONS[e]) <= 0);
  }

  // On the `open` clocks, moves the end that the values belong to. Returns those on which that is the upper.
  FN M narrow_to(V theta, const V* values, M open) {
    M fired = M();
    for (int e = 0; e < EVENTS; e++) fired |= open & fires(e, values[e]);
    const M passed = open & unless(fired);
    low = passed ? theta : low;
    high = fired ? theta : high;
    for (int e = 0; e < EVENTS; e++) {
      before[e] = passed ? values[e] : before[e];
      after[e] = fired ? values[e] : after[e];
      side[e] = passed & (values[e] != 0) ? m::sign(values[e]) : side[e];
      peak[e] = passed ? m::at_least(peak[e], m::abs(values[e])) : peak[e];
    }
    return fired;
  }
};

// The conditions, less the offsets of their sides.
FN void sample_sides(Work& w, V theta, V* values) {
  sample(w, theta, values);
  for (int e = 0; e < EVENTS; e++) values[e] -= w.clocks.events[e].offset;
}

FN M changes_sign(V a, V b) { return m::sign(a) * m::sign(b) < 0; }

// Whether the polynomial through one condition's samples leaves room for a root that they do not show.
APART M may_hide_a_root(const V (&samples)[NODES][EVENTS], int e) {
  V values[NODES], series[NODES], largest = V(), all = V();
  for (int n = 0; n < NODES; n++) values[n] = only(m::finite(samples[n][e]), samples[n][e]);
  for (int k = 0; k < NODES; k++) {
    series[k] = V();
    UNROLL for (int n = 0; n < NODES; n++) series[k] += S(TO_CHEBYSHEV[k][n]) * values[n];
    if (k) largest = m::at_least(m::abs(series[k]), largest), all += m::abs(series[k]);
  }
  const V tail = m::abs(series[NODES - 1]) + m::abs(series[NODES - 2]);
  // Most steps are so far from a root that none of the tests below could hold.
  if (!any(m::abs(series[0]) <= S(5) * all + S(crossings::TAIL_REACH) * tail)) return M();
  V fine[FINE_POINTS], nearest = splat(S(INF));
  for (int i = 0; i < FINE_POINTS; i++) {
    fine[i] = V();
    UNROLL for (int k = 0; k < NODES; k++) fine[i] += S(TO_FINE_GRID[i][k]) * series[k];
    nearest = m::at_most(m::abs(fine[i]), nearest);
  }
  const V rounding = S(crossings::ROUNDINGS) * m::EPSILON * m::abs(series[0]);
  M hides = (tail > S(crossings::RESOLVED) * largest + rounding) & (S(crossings::TAIL_REACH) * tail > nearest), unseen = M();
  for (int i = 1; i < FINE_POINTS - 1; i++) {
    const V rise = fine[i] - fine[i - 1], next = fine[i + 1] - fine[i];
    hides |= changes_sign(rise, next) & (m::abs(fine[i]) < m::abs(next - rise));
    if (i > 1) unseen += count(changes_sign(fine[i - 1], fine[i]));
  }
  for (int n = 1; n < NODES; n++) unseen -= count(changes_sign(values[n - 1], values[n]));
  return hides | (unseen > 0);
}

// Walks to the first crossing or to the attempt's end, in windows that are halved until no root can hide in one.
// Returns the clocks that have found one.
FN M scan(Work& w, Bracket& b, M active, V narrowest) {
  M found = M();
  V width = splat(1);
  for (int windows = 1; any(active &= unless(found) & (b.low < 1)); windows++) {
    const V rest = S(1) - b.low;
    width = m::at_most(width, rest);
    V thetas[NODES], samples[NODES][EVENTS];
    for (int e = 0; e < EVENTS; e++) samples[0][e] = b.before[e];
    for (int n = 1; n < NODES; n++) {
      thetas[n] = width < rest ? b.low + width * S(NODE[n]) : S(1) - rest * S(1 - NODE[n]);
      sample_sides(w, thetas[n], samples[n]);
    }
    M split = M();
    for (int e = 0; e < EVENTS; e++) split |= may_hide_a_root(samples, e);
    split &= active & (width > narrowest);
    if (windows > crossings::MOST_WINDOWS) fail(w.clocks, split, NEEDS_PYTHON), active &= unless(split);
    for (int n = 1; n < NODES; n++) found |= b.narrow_to(thetas[n], samples[n], active & unless(split | found));
    width *= split ? splat(0.5) : splat(2);
  }
  return found;
}

// Closes each bracket that was found to that precision, or to neighbouring numbers.
APART void bisect(Work& w, Bracket& b, M found, S precision) {
  for (V values[EVENTS];;) {
    const V theta = S(0.5) * (b.low + b.high);
    const M wide = found & (b.high - b.low > precision) & (theta > b.low) & (theta < b.high);
    if (!any(wide)) return;
    sample_sides(w, theta, values);
    b.narrow_to(theta, values, wide);
  }
}
#endif
