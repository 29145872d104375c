// dense.h for CUDA, where a warp holds one row. Vectors are in shared memory, and weights are read along
// whichever side is contiguous, so that the warp's loads are one transaction.
#pragma once
#include "cuda_dense.h"

// Every thread gets the same sum, to the last bit.
FN S warp_sum(S x) {
  UNROLL for (int distance = WARP / 2; distance; distance /= 2) x += __shfl_sync(~0u, x, threadIdx.x ^ distance);
  return x;
}

template <int N, int K, int WN, int WK, int XS, int OS, bool ADD>
FN void product(const S* __restrict w, const S* x, S* out) {
  constexpr bool ALONG_K = WK == 1 && K >= WARP;
  for (int n = ALONG_K ? 0 : threadIdx.x; n < N; n += ALONG_K ? 1 : WARP) {
    S sum = 0;
    UNROLL_BY_4 for (int k = ALONG_K ? threadIdx.x : 0; k < K; k += ALONG_K ? WARP : 1) sum += w[n * WN + k * WK] * x[k * XS];
    if (ALONG_K) sum = warp_sum(sum);
    if (!ALONG_K || threadIdx.x == 0) out[n * OS] = ADD ? out[n * OS] + sum : sum;
  }
  __syncwarp();
}

// Each thread sums every 32nd line of the gradient, over all the rows that its warp takes.
template <int N, int K> struct Outer : Lines<N, K> {
  using Own = Lines<N, K>;

  // A single row is only ever pulled back when it is on.
  template <int XS> FN void add(const S* g, const S* x, M) {
    for (int j = threadIdx.x; j < Own::ALONG; j += WARP) {
      const S entry = Own::ALONG_K ? x[j * XS] : g[j];
      UNROLL_BY_4 for (int i = 0; i < Own::ACROSS; i++) Own::sums[j / WARP][i] += entry * (Own::ALONG_K ? g[i] : x[i * XS]);
    }
  }
};
