// Linear systems with a matrix of their own in each lane, by Gaussian elimination with partial pivoting.
// A singular matrix gives NaN or infinity, for which a step is rejected.
#pragma once
#include "state.h"

FN void exchange(V& a, V& b, M lanes) {
  const V first = a;
  a = lanes ? b : a;
  b = lanes ? first : b;
}

// Brings each lane's largest entry of the column up to the diagonal.
FN void pivot(Factors& f, int column) {
  V largest = m::abs(f.entries[column][column]);
  M chosen = M();
  for (int row = column + 1; row < WIDTH; row++) {
    const V size = m::abs(f.entries[row][column]);
    chosen = size > largest ? M() + row : chosen;
    largest = m::at_least(largest, size);
  }
  for (M left = chosen != 0; any(left);) {
    const int row = LANE(chosen, __builtin_ctz(lanes_of(left)));
    const M lanes = chosen == row;
    FOR_ENTRIES(j) exchange(f.entries[column][j], f.entries[row][j], lanes);
    f.swaps[f.swapped++] = {column, row, lanes};
    left &= unless(lanes);
  }
}

// Leaves L below the diagonal and U above it. The diagonal holds the reciprocals of U's.
APART void factorize(Factors& f) {
  f.swapped = 0;
  for (int column = 0; column < WIDTH; column++) {
    pivot(f, column);
    const V* __restrict upper = f.entries[column];
    const V reciprocal = f.entries[column][column] = S(1) / upper[column];
    for (int row = column + 1; row < WIDTH; row++) {
      V* __restrict lower = f.entries[row];
      if (!any(lower[column] != 0)) continue;  // Most Jacobians are sparse.
      const V factor = lower[column] *= reciprocal;
      for (int j = column + 1; j < WIDTH; j++) lower[j] -= factor * upper[j];
    }
  }
}

// Few unknowns stay in registers.
#define FOR_UNKNOWNS(...) _Pragma("GCC unroll 8") for (__VA_ARGS__)

// Replaces x by the solution of A·z = x.
APART void solve(const Factors& f, V* __restrict x) {
  for (int i = 0; i < f.swapped; i++) exchange(x[f.swaps[i].first], x[f.swaps[i].second], f.swaps[i].lanes);
  FOR_UNKNOWNS(int i = 1; i < WIDTH; i++)
    FOR_UNKNOWNS(int j = 0; j < i; j++) x[i] -= f.entries[i][j] * x[j];
  FOR_UNKNOWNS(int i = WIDTH - 1; i >= 0; i--) {
    FOR_UNKNOWNS(int j = WIDTH - 1; j > i; j--) x[i] -= f.entries[i][j] * x[j];
    x[i] *= f.entries[i][i];
  }
}

// The same for Aᵀ·z = x.
APART void solve_transposed(const Factors& f, V* __restrict x) {
  for (int j = 0; j < WIDTH; j++) {
    x[j] *= f.entries[j][j];
    for (int i = j + 1; i < WIDTH; i++) x[i] -= f.entries[j][i] * x[j];
  }
  for (int j = WIDTH - 1; j > 0; j--)
    for (int i = 0; i < j; i++) x[i] -= f.entries[j][i] * x[j];
  for (int i = f.swapped - 1; i >= 0; i--) exchange(x[f.swaps[i].first], x[f.swaps[i].second], f.swaps[i].lanes);
}
