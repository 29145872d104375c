// The adjoint's system as one more field: z′ = f, a′ = -aᵀ ∂f/∂z, and s′ = -aᵀ (∂f/∂θ) r for a fixed r
// that looks random. The parameters' gradient is summed over rows, so it cannot be in a row's error
// control; s, a sketch of each row's share in it, stands in. The cells are [z, a, s, t], then the plain
// field's own, and then their cotangents.
#pragma once
#include "config.h"
#if WARP_PER_ROW
#include "warp_field.h"
#else
#include "field.h"
#endif

constexpr int PLAIN = CELLS - 2 * PLAIN_CELLS;

FN void clear_cotangents(V* cells) {
  for (int i = 0; i < PLAIN_CELLS; i++) cells[PLAIN + PLAIN_CELLS + i] = V();
}

APART void field(const Inputs& in, V* cells, V* k) {
  V *own = cells + PLAIN, *g = own + PLAIN_CELLS;
  for (int d = 0; d < FIELD_WIDTH; d++) own[d] = cells[d];
  own[FIELD_WIDTH] = cells[TIME];
  plain_field(in, own, k);
  clear_cotangents(cells);
  k[2 * FIELD_WIDTH] = -sketch(in, own, g, cells + FIELD_WIDTH);
  for (int d = 0; d < FIELD_WIDTH; d++) k[FIELD_WIDTH + d] = -g[d];
}
