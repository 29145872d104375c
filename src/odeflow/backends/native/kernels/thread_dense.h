// dense.h for CUDA, where a thread holds one row and a warp is a block of rows.
#pragma once
#include "cuda_dense.h"

// All threads read the same weight at once, which the cache serves as one load.
template <int N, int K, int WN, int WK, int XS, int OS, bool ADD>
FN void product(const S* __restrict w, const S* __restrict x, S* __restrict out) {
  constexpr int R = N < 16 ? N : 16;
  for (int first = 0; first < N; first += R) {
    S sums[R] = {};
    UNROLL_BY_4 for (int k = 0; k < K; k++)
      UNROLL for (int r = 0; r < R; r++)
        if (N % R == 0 || first + r < N) sums[r] += w[(first + r) * WN + k * WK] * x[k * XS];
    UNROLL for (int r = 0; r < R; r++)
      if (N % R == 0 || first + r < N) out[(first + r) * OS] = ADD ? out[(first + r) * OS] + sums[r] : sums[r];
  }
}

// A thread block is one warp. The extra column keeps a transposed read free of bank conflicts.
__shared__ S square[WARP][WARP + 1];

// The warp's rows meet in shared memory, and each thread sums every 32nd line of the gradient.
template <int N, int K> struct Outer : Lines<N, K> {
  using Lines<N, K>::ALONG_K, Lines<N, K>::ALONG, Lines<N, K>::ACROSS, Lines<N, K>::BLOCKS, Lines<N, K>::sums;

  template <int XS> APART void add(const S* g, const S* x, M on) {
    for (int block = 0; block < BLOCKS; block++) {
      for (int i = 0, j = block * WARP; i < WARP; i++, j++)
        square[i][threadIdx.x] = on && j < ALONG ? (ALONG_K ? x[j * XS] : g[j]) : 0;
      __syncwarp();
      S line[WARP];
      UNROLL for (int row = 0; row < WARP; row++) line[row] = square[threadIdx.x][row];
      __syncwarp();
      for (int i = 0; i < ACROSS; i++) {
        const S own = only(on, ALONG_K ? g[i] : x[i * XS]);
        S sum = 0;
        UNROLL for (int row = 0; row < WARP; row++) sum += __shfl_sync(~0u, own, row) * line[row];
        sums[block][i] += sum;
      }
    }
  }
};
