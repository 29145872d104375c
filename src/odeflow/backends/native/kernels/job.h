// What Python hands a kernel. runtime/job.py reads these declarations, so each member has a line of its own.
#pragma once
#include "config.h"

struct Job {
  Long rows;
  Long outputs;
  Long time_columns;
  Long stop_columns;
  Long max_steps;
  Long budget;                // the most checkpoints
  Long rows_per_norm;         // on one clock, how many rows make up one of the state's leading dimension
  Long most_steps;            // how many there is room for in `steps`
  Long nudges_stops;          // whether the field is called just inside each stop
  Long nudges_ends;           // and just inside the ends
  Long steps_per_leg;         // on one clock, the most attempts from one of `legs` to the next
  Long kept_attempts;         // how many have room in `activations`
  Long is_lenient;            // whether stiffness is only reported
  Long seed;                  // of the noise
  double stiff_steps;         // from here to entry_allowance, as in Options
  double chatter_steps;
  double row_allowance;
  double entry_allowance;
  double rtol[LEAVES];        // the least of each
  double atol[LEAVES];
  double adjoint_rtol;        // of a, and of the parameters' gradient or its sketch
  double adjoint_atol;
  double gradient_atol;
  double step_size;           // zero under error control
  double time_rounding;
  double proportional;        // from here to check_gradient, the fields of Controller
  double integral;
  double safety;
  double min_factor;
  double max_factor;
  double first_step;
  double min_step;
  double max_step;
  Long check_gradient;
  const double* times;        // [outputs, time_columns]
  const double* stops;        // [segments, stop_columns], the positions of Stops; null for the end alone
  const Long* changes;        // [segments, stop_columns]
  const Long* last;           // [stop_columns]
  const double* legs;         // rising positions, of which the last is infinite; or null
  const double* cells;        // [4, time_columns] with noise: the start, size, first and label of Cells
  Long* report;               // [members, clocks], the Report of job.py
  double* reached;            // [clocks], within the report
  double* steps;              // [most_steps, clocks] or null: the position at which each step ends
  char* tape;                 // null if there is to be no reverse pass
  char* activations;
  double* spans;              // [most_steps, clocks] or null: each step's length, before any event cuts it short
  S* path;                    // [most_steps, DEGREE + 1, rows, WIDTH] or null: their polynomials, and then y
  const S* mass;              // [rows, WIDTH, WIDTH]
  const S* rtols[LEAVES];     // [rows, width]; or null, where `rtol` holds for all entries
  const S* atols[LEAVES];     // likewise
  const S* y0[LEAVES];        // [rows, width]
  S* ys[LEAVES];              // [outputs, rows, width]
  S* ends[LEAVES];            // [3, rows, width] or null: y at the last stage; the last step's start, and h·slope
  const S* deltas[LEAVES];    // [jumps, rows, width]
  const S* tensors[TENSORS];  // what the field reads
  double numbers[NUMBERS];
};

// The cotangents of a pass back, and where it puts the gradients. Those start at zero, and may be null.
// The reverse of the steps takes a second one, without cotangents, for the errors of the gradients.
struct Pullback {
  Long sizes[TENSORS];          // the entries of each gradient in `tensors`
  double power;                 // in the second, as in control/sampling.py
  Long* evaluations;            // [rows]
  Long* slides;                 // is set if the gradient meets a state that slides along a switch
  double* times;                // [outputs, rows]
  double* stops;                // [segments, rows]; given whenever `times` is
  const double* event_times;  // [rows], the cotangents of the times at which events have stopped the clocks
  const S* cotangents[LEAVES];  // [outputs, rows, width]
  const S* stored[LEAVES];      // likewise: for the adjoint, the forward solve's outputs
  S* y0[LEAVES];
  S* deltas[LEAVES];
  S* mass;
  S* tensors[TENSORS];
};

// Under a method without an error estimate this is a constant, so the control of step sizes is never compiled.
FN bool has_fixed_steps(const Job& job) { return !HAS_ERROR || job.step_size > 0; }
