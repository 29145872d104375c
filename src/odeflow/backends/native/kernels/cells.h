// The grid on which a solve with noise steps, as in methods/stochastic/cells.py.
#pragma once
#include "job.h"
#include "threefry.h"

FN T nearest_whole(T x) { return (x + 6755399441055744.) - 6755399441055744.; }

// Of a count, which is not negative.
FN Whole whole_part(T x) { return CONVERTED(x, Whole); }

struct Cells {
  T start, size;
  Word first, label, row;

  FN void load(const Job& job, int l, Long own_row) {
    const double* column = job.cells + (job.time_columns > 1 ? own_row : 0);
    LANE(start, l) = column[0];
    LANE(size, l) = column[job.time_columns];
    LANE(first, l) = unsigned(column[2 * job.time_columns]);
    LANE(label, l) = unsigned(column[3 * job.time_columns]);
    LANE(row, l) = unsigned(own_row);
  }

  // How many cells lie before that position, with the fraction of one more. W magnifies any rounding of this,
  // so it is computed as Python does.
  FN T count(const Job& job, T position) const {
    const T exact = (position - start) / size, whole = nearest_whole(exact);
    const V reach = m::at_least(m::abs(narrow(position)), m::abs(narrow(start))) / narrow(size);
    const V slack = m::at_most(S(steps::FIXED_SLACK) + S(job.time_rounding) * reach, splat(steps::LARGEST_FIXED_SLACK));
    return choose(m::abs(narrow(exact - whole)) <= slack, whole, exact);
  }
};

// Where a step lies on the grid, and what the Wiener processes do in it.
struct Increment {
  T passed, ends[2];  // the whole cells before it; and its fractions of the next, from that one's earlier end in time
  Word cell;
  bool is_cut;        // whether `bridges` holds anything
  V change[DRAWS], other[HAS_AREAS || HAS_SIGNS ? DRAWS : 1], bridges[2][DRAWS];
};
