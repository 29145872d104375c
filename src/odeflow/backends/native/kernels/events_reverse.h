// The reverse of an event: through its action, and by the implicit function theorem through its time.
#pragma once
#include "events.h"
#include "stages_reverse.h"

#if EVENTS
// Takes in the cotangents of the outputs that lane l has held since it stopped, and that of the time.
FN void pull_held(const Job& job, const Pullback& back, const Work& w, Adjoints& g, int l) {
  const Long row = w.rows[l];
  for (Long output = LANE(w.attempt.interpolated, l); output < job.outputs; output++)
    FOR_LEAVES(leaf)
      for (int d = 0; back.cotangents[leaf] && d < width_of(leaf); d++)
        LANE(g.y[OFFSETS[leaf] + d], l) += back.cotangents[leaf][(output * job.rows + row) * width_of(leaf) + d];
  if (back.event_times) LANE(g.variation, l) += S(back.event_times[row]);
}

FN void pull_actions(Work& w, Adjoints& g, M on) {
  V* const cotangents = w.room->event_cotangents;
  for (int e = 0; e < EVENTS; e++) {
    const M acting = on & (w.attempt.event == e);
    if (TERMINAL[e] || !any(acting)) continue;
    act(e, w.inputs, event_point(w), w.scratch[0]);
    clear(w.room->event_cotangents);
    pull_action(e, w.inputs, g.sums, w.room->event_cells, cotangents, g.y, acting);
    FOR_ENTRIES(d) g.y[d] = acting ? cotangents[d] : g.y[d];
    g.variation += only(acting, cotangents[TIME]);
  }
}

// Turns the cotangent of the event's time into that of its condition. Returns the clocks that have a root.
FN M pull_root(Work& w, Adjoints& g, V of_time, M on) {
  const Attempt& a = w.attempt;
  V values[EVENTS];
  conditions::field(w.inputs, event_point(w), values);
  const V rate = rate_along(w, differentiate(w, a.event), a.theta);
  const M rooted = on & a.rooted & ((rate != 0) | (a.theta > 0)), moves = rooted & (of_time != 0);
  if (!any(moves)) return rooted;
  // A root that is only touched has no finite gradient.
  for (int e = 0; e < EVENTS; e++) values[e] = only(moves & (a.event == e), -of_time / (rate != 0 ? rate : splat(m::TINY)));
  clear(w.room->event_cotangents);
  conditions::pull(w.inputs, g.sums, w.room->event_cells, w.room->event_cotangents, values, moves);
  FOR_ENTRIES(d) g.y[d] += only(moves, w.room->event_cotangents[d]);
  return rooted;
}

// Leaves what the clocks that have fired owe to the attempt as that of an output at a fixed time.
APART void pull_events(const Job& job, const Pullback& back, Work& w, Adjoints& g) {
  const Attempt& a = w.attempt;
  if (!any(a.fired)) return;
  FOR_LANES(l, a.terminal) pull_held(job, back, w, g, l);
  const M on = a.fired & (any_entry(g.y) | (g.variation != 0));
  if (!any(on)) return;
  pull_actions(w, g, on);
  V of_time = g.variation;
  for (int d = 0; d < WIDTH; d++) of_time += g.y[d] * velocity_at(w, d, a.theta);
  // An event without a root of its own moves with the one before it.
  g.time += only(on & unless(pull_root(w, g, of_time, on)), of_time);
  g.variation = only(unless(on), g.variation);
  for (int d = 0; d < WIDTH; d++) {
    const V cotangent = only(on, g.y[d]), theta = only(on, a.theta);
    pull_basis(theta, only(on, theta * a.h * cotangent), [&](int p, V share) { g.polynomial[p][d] += share; });
    g.polynomial[DEGREE][d] += cotangent;
    g.time -= only(on, cotangent * velocity_at(w, d, theta));
    g.h -= only(on, cotangent * theta * theta * bend(w, d, theta));
    g.y[d] -= cotangent;
  }
}
#else
FN void pull_events(const Job&, const Pullback&, Work&, Adjoints&) {}
#endif
