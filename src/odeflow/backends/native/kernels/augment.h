// The adjoint's system as one more field: z′ = f, a′ = -aᵀ ∂f/∂z, and s′ = -aᵀ (∂f/∂θ) r for a fixed r
// that looks random. The parameters' gradient is summed over rows, so it cannot be in a row's error
// control; s, a sketch of each row's share in it, stands in. The cells are [z, a, s, t], then the plain
// field's own, and then their cotangents.

constexpr int HALF = WIDTH / 2, PLAIN = CELLS - 2 * PLAIN_CELLS;

FN void clear_cotangents(V* cells) {
  for (int i = 0; i < PLAIN_CELLS; i++) cells[PLAIN + PLAIN_CELLS + i] = V();
}

APART void field(const Inputs& in, V* cells, V* k) {
  V *own = cells + PLAIN, *g = own + PLAIN_CELLS;
  for (int d = 0; d < HALF; d++) own[d] = cells[d];
  own[HALF] = cells[TIME];
  plain_field(in, own, k);
  clear_cotangents(cells);
  k[2 * HALF] = -sketch(in, own, g, cells + HALF);
  for (int d = 0; d < HALF; d++) k[HALF + d] = -g[d];
}
