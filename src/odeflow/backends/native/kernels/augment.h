// The adjoint's system as one more field: z′ = f, a′ = -aᵀ ∂f/∂z. The cells are [z, a, t], then the plain
// field's own, and then their cotangents.
//
// The parameters' gradient is summed over rows, so it cannot be in a row's error control. With a clock per row,
// a sketch of the row's share in it stands in, after a: s′ = -aᵀ (∂f/∂θ) r, for a fixed r that looks random.
#pragma once
#include "config.h"
#if WARP_PER_ROW
#include "warp_field.h"
#else
#include "field.h"
#endif

constexpr int PLAIN = CELLS - 2 * PLAIN_CELLS;

FN void clear_cotangents(V* cells) {
  for (int i = 0; i < CLEARED; i++) cells[PLAIN + PLAIN_CELLS + i] = V();
}

FN void evaluate_plain(const Inputs& in, V* cells, V* k) {
  V* own = cells + PLAIN;
  for (int d = 0; d < FIELD_WIDTH; d++) own[d] = cells[d];
  own[FIELD_WIDTH] = cells[TIME];
  plain_field(in, own, k);
  clear_cotangents(cells);
}

#if ONE_CLOCK
// Where a thread sums aᵀ ∂f/∂θ over its rows, at one stage.
struct Stage {
  Sums sums;
  S* gradients[TENSORS];
};

APART void field(const Inputs& in, V* cells, V* k, Stage& stage, M on, Long rows) {
  V *own = cells + PLAIN, *g = own + PLAIN_CELLS;
  evaluate_plain(in, cells, k);
  clear(stage.sums.rows);
  pull(in, stage.sums, own, g, cells + FIELD_WIDTH, on);
  FOR_LANES(l, on) store_row(stage.sums, stage.gradients, l, in.rows[l], rows);
  for (int d = 0; d < FIELD_WIDTH; d++) k[FIELD_WIDTH + d] = -g[d];
}
#else
APART void field(const Inputs& in, V* cells, V* k) {
  V *own = cells + PLAIN, *g = own + PLAIN_CELLS;
  evaluate_plain(in, cells, k);
  k[2 * FIELD_WIDTH] = -sketch(in, own, g, cells + FIELD_WIDTH);
  for (int d = 0; d < FIELD_WIDTH; d++) k[FIELD_WIDTH + d] = -g[d];
}
#endif
