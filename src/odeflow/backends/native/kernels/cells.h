// The grid on which a solve with noise steps, as in methods/wiener/cells.py.
#pragma once
#include "job.h"
#include "threefry.h"
#include "times.h"

#if NOISE
struct Cells {
  T start, size;
  V unit;  // the root of the size
  Word first, label, row;

  FN void load(const Job& job, int l, Long own_row) {
    const double* column = job.cells + (job.time_columns > 1 ? own_row : 0);
    LANE(start, l) = column[0];
    LANE(size, l) = column[job.time_columns];
    LANE(unit, l) = LANE(m::sqrt(splat(S(column[job.time_columns]))), 0);
    LANE(first, l) = unsigned(column[2 * job.time_columns]);
    LANE(label, l) = unsigned(column[3 * job.time_columns]);
    LANE(row, l) = unsigned(own_row);
  }

  // How many of lane l's cells lie before that position, with the fraction of one more. W magnifies any
  // rounding of this, so it is computed as Python does.
  FN double before(const Job& job, int l, double position) const {
    constexpr double ROUNDER = 6755399441055744.;
    const auto larger = [](double a, double b) { return a > b ? a : b; };
    const double from = LANE(start, l), exact = (position - from) / LANE(size, l), whole = exact + ROUNDER - ROUNDER;
    const double gap = larger(exact - whole, whole - exact), reach = larger(position, -from);
    const bool is_near = (gap - steps::FIXED_SLACK) * LANE(size, l) <= job.time_rounding * reach;
    return is_near && gap <= steps::LARGEST_FIXED_SLACK ? whole : exact;
  }

  // How many whole cells lie before the one in which a step lands on that stop.
  FN int before_landing(const Job& job, int l, double stop) const {
    const double cells = before(job, l, stop);
    return cells > job.max_steps ? int(job.max_steps) : int(cells) - (int(cells) == cells);
  }
};

// What the Wiener processes do in a step.
struct Increment {
  V change[DRAWS], other[HAS_AREAS || HAS_SIGNS ? DRAWS : 1];  // ΔW; and its area or its sign
};

// Where in its cell a step lies.
struct Cut {
  T ends[2];  // as fractions, from the cell's earlier end in time
  Word cell;
  bool has_bridges;
  V bridges[2][DRAWS];
};
#endif
