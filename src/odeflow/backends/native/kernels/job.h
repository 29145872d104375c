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
  double rtol;
  double atol;
  double adjoint_rtol;        // of a, and of the sketch of the parameters' gradient
  double adjoint_atol;
  double sketch_atol;
  double step_size;           // zero under error control
  double time_rounding;
  double proportional;        // from here to max_step, the fields of Controller
  double integral;
  double safety;
  double min_factor;
  double max_factor;
  double first_step;
  double min_step;
  double max_step;
  double rest_visibility;     // as in control/rest.py
  double rest_reach;
  const double* times;        // [outputs, time_columns]
  const double* stops;        // [segments, stop_columns], the positions of Stops; null for the end alone
  const Long* changes;        // [segments, stop_columns]
  const Long* last;           // [stop_columns]
  Long* report;               // [4, rows]: status, accepted, rejected, evaluations
  double* reached;            // [rows]
  char* tape;                 // null if there is to be no reverse pass
  const S* y0[LEAVES];        // [rows, width]
  S* ys[LEAVES];              // [outputs, rows, width]; the adjoint reads those of the forward solve
  const S* deltas[LEAVES];    // [jumps, rows, width]
  const S* tensors[TENSORS];  // what the field reads
  double numbers[NUMBERS];
};

// The cotangents of a pass back, and where it puts the gradients. Those start at zero, and may be null.
struct Pullback {
  Long outputs;                 // those of the forward solve
  Long* evaluations;            // [rows]
  double* times;                // [outputs, rows]
  double* stops;                // [segments, rows]; given whenever `times` is
  const S* cotangents[LEAVES];  // [outputs, rows, width]
  S* rebuilt[LEAVES];           // likewise: the adjoint's z on reaching each output
  S* y0[LEAVES];
  S* deltas[LEAVES];
  S* tensors[TENSORS];
};
