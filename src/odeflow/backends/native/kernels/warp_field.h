// The field as the solver sees it when a warp holds one row. All 32 threads run the solver alike, each on its
// own copy of the clock, and share out only the field. Their own cells hold just y and t, so a pull starts by
// computing the rest again.
#pragma once
#include "field.h"

__shared__ S values[WARP_CELLS], cotangents[REVERSIBLE ? WARP_CELLS : 1], rates[FIELD_WIDTH];

template <auto FIELD> APART void evaluate_together(const Inputs& in, const S* a) {
  __syncwarp();
  for (int d = threadIdx.x; d <= FIELD_WIDTH; d += WARP) values[d] = a[d];
  __syncwarp();
  FIELD(in, values, rates);
  __syncwarp();
}

#if ADJOINT
FN void plain_field(const Inputs& in, const S* a, S* k) {
#else
FN void field(const Inputs& in, const S* a, S* k) {
#endif
  evaluate_together<warp_field>(in, a);
  for (int d = 0; d < FIELD_WIDTH; d++) k[d] = rates[d];
}

#if REVERSIBLE
// Adds to the cotangents of y and t what `reverse` leaves in the shared ones.
template <class Reverse> FN void pull_together(S* g, Reverse reverse) {
  for (int i = threadIdx.x; i < WARP_CELLS; i += WARP) cotangents[i] = 0;
  __syncwarp();
  reverse();
  __syncwarp();
  for (int d = 0; d <= FIELD_WIDTH; d++) g[d] += cotangents[d];
}

FN void pull(const Inputs& in, Sums& sums, const S* a, S* g, const S* gk, M on) {
  evaluate_together<warp_field>(in, a);
  pull_together(g, [&] { warp_pull(in, sums, values, cotangents, gk, on); });
}
#endif

#if NOISE
namespace diffusion {
FN void field(const Inputs& in, const S* a, S* k) {
  evaluate_together<warp_field>(in, a);
  for (int d = 0; d < FIELD_WIDTH; d++) k[d] = rates[d];
}

#if REVERSIBLE
FN void pull(const Inputs& in, Sums& sums, const S* a, S* g, const S* gk, M on) {
  evaluate_together<warp_field>(in, a);
  pull_together(g, [&] { diffusion::warp_pull(in, sums, values, cotangents, gk, on); });
}
#endif
}  // namespace diffusion
#endif

#if ADJOINT
// It follows plain_field at once, so the shared values are still those of `a`.
FN S sketch(const Inputs& in, const S* a, S* g, const S* gk) {
  S share;
  pull_together(g, [&] { share = warp_sketch(in, values, cotangents, gk); });
  return warp_sum(share);
}
#endif
