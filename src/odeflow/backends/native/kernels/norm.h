// How large an error is against the tolerances, as in control/norm.py.
#pragma once
#include "stages.h"

FN V error_scale(const Work& w, int d, V y0, V y1) {
  return w.atol[d] + w.rtol[d] * m::at_least(m::abs(y1), m::abs(y0));
}

FN double tightest_rtol(const Job& job) {
  double rtol = job.rtol[0];
  FOR_LEAVES(leaf) rtol = job.rtol[leaf] < rtol ? job.rtol[leaf] : rtol;
  return rtol;
}

// What the largest square of an entry counts for in the norm.
FN V outlier(const Job& job, V squared) { return squared * S(1 / (job.entry_allowance * job.entry_allowance)); }

// The mean square of entry(d), in the worst member. A single system may still have rows; none hides behind another.
template <class Entry> FN V mean_square(const Job& job, Entry entry) {
  V worst = V();
  UNROLL for (int member = 0; member < MEMBERS; member++) {
    const int size = NORM_WIDTHS[member];
    for (int first = OFFSETS[member]; first < OFFSETS[member + 1]; first += size) {
      V sum = V(), largest = V();
      UNROLL_BY_4 for (int d = 0; d < size; d++) {
        const V x = entry(first + d);
        sum += x * x;
        if (size > NARROW) largest = m::at_least(x * x, largest);
      }
      const V mean = size > NARROW ? m::max(sum * (S(1) / size), outlier(job, largest)) : sum * (S(1) / size);
      worst = NORM_WIDTHS[0] == WIDTH ? mean : m::max(worst, mean);
    }
  }
  return worst;
}

// An entry of the attempt's error, in tolerances.
FN V in_tolerances(const Work& w, int d, V error) { return error / error_scale(w, d, w.attempt.y[d], w.attempt.end[d]); }

FN V scaled_error(const Work& w, const double (&weights)[ALL_STAGES], int d) {
  return in_tolerances(w, d, w.attempt.h * combine(weights, STAGES, w.attempt.k, d));
}

// The squares of an attempt's error ratios: at its end, and between its ends.
struct Error {
  V end, between;
  FN V worst() const { return ROSENBROCK ? m::max(end, between) : end; }
};
