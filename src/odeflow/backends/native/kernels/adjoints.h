// What the reverse of the steps carries from one to the next.
#pragma once
#include "state.h"

struct Adjoints {
  Sums sums;
  V y[WIDTH], slope[WIDTH], variation;  // of the clocks' state, slope and time
  V k[ALL_STAGES][WIDTH], polynomial[DEGREE + 1][WIDTH], h, time;  // within one attempt
  alignas(L == 1 ? 64 : sizeof(V)) V cells[COTANGENTS];
  V deviation[WIDTH];                                          // of its error estimate
#if ROSENBROCK
  V jacobian[WIDTH][WIDTH + 1], linear_cells[linear::CELLS];
#endif
#if NOISE
  V lag[LAGS ? WIDTH : 1], gap[WIDTH];  // the second is of the point at which the outputs' diffusion is evaluated
#endif
#if HAS_MASS
  V mass[WIDTH][WIDTH];
#endif
};

struct Reversal {
  Adjoints gradient, error;
  S weight;  // how many blocks this one's error stands for; zero while it is not checked
#if FRAMES
  Frame frames[STRETCH];
#endif
#if REGROUPS
  Clocks gathered;
#endif
};
