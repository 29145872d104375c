// The events' conditions along an attempt, as in integrate/events/conditions.py. θ is a fraction of it.
#pragma once
#include "method.h"

#if EVENTS
FN T position_at(const Work& w, V theta) { return w.clocks.position + widen(theta) * w.attempt.length; }

// Unlike the field, a condition is called on a stop itself, so that a root there is seen.
FN V time_at(const Work& w, V theta) { return w.direction * narrow(position_at(w, theta)); }

APART void sample(Work& w, V theta, V* values) {
  V* const cells = w.room->event_cells;
  FOR_ENTRIES(d) cells[d] = theta == 0 ? w.attempt.y[d] : state_at(w, d, theta);
  cells[TIME] = time_at(w, theta);
  read_signals_at(w, position_at(w, theta));
  conditions::field(w.inputs, cells, values);
}

// The derivatives by y and t of the chosen condition in each lane, where they were last evaluated.
APART const V* differentiate(Work& w, M chosen) {
  Room& room = *w.room;
  V picks[EVENTS];
  for (int e = 0; e < EVENTS; e++) picks[e] = truth(chosen == e);
  clear(room.event_cotangents);
  conditions::sketch(w.inputs, room.event_cells, room.event_cotangents, picks);
  return room.event_cotangents;
}

// The derivative in time along the path, from those by y and t.
FN V rate_along(const Work& w, const V* derivatives, V theta) {
  V rate = derivatives[TIME];
  for (int d = 0; d < WIDTH; d++) rate += derivatives[d] * velocity_at(w, d, theta);
  return rate;
}

// Each condition's rate, and how far the rounding of the time and the state can move it.
struct Tangents {
  V rate[EVENTS], noise[EVENTS];
};

SELDOM Tangents tangents_at(Work& w, V theta) {
  const Attempt& a = w.attempt;
  const V* const cells = w.room->event_cells;
  Tangents found;
  sample(w, theta, found.rate);
  for (int e = 0; e < EVENTS; e++) {
    const V* const derivatives = differentiate(w, M() + e);
    V noise = m::abs(derivatives[TIME] * cells[TIME]);
    for (int d = 0; d < WIDTH; d++) {
      // A state inside a step is a sum, and is as uncertain as its terms are large.
      V fastest = V();
      for (int s = 0; s < ALL_STAGES; s++) fastest = m::at_least(fastest, m::abs(a.k[s][d]));
      noise += m::abs(derivatives[d]) * (m::abs(cells[d]) + fastest * m::abs(theta * a.h));
    }
    const V rate = rate_along(w, derivatives, theta);
    found.rate[e] = only(rate == rate, rate);
    found.noise[e] = only(m::finite(noise), S(RESOLUTION) * noise);
  }
  return found;
}
#endif
