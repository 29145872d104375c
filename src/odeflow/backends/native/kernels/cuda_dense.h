// What the two layouts on CUDA have in common: thread_dense.h or warp_dense.h completes it.
#pragma once
#include "elementary.h"

constexpr int WARP = 32;

template <int N, int K, int WN, int WK, int XS, int OS, bool ADD> FN void product(const S* w, const S* x, S* out);

template <int N, int K, int WN, int WK> struct Matrix {
  const S* w;
  FN void prepare(const S* weights) { w = weights; }
  template <int XS> FN void apply(const S* x, S* out) const { product<N, K, WN, WK, XS, 1, false>(w, x, out); }
  template <int XS> FN void pull(const S* g, S* gx) const { product<K, N, WK, WN, 1, XS, true>(w, g, gx); }
  template <int XS> FN void put(const S* g, S* gx) const { product<K, N, WK, WN, 1, XS, false>(w, g, gx); }
};

// A thread's share of a weight's gradient: every 32nd line, along the longer side.
template <int N, int K> struct Lines {
  static constexpr bool ALONG_K = K >= N;
  static constexpr int ALONG = ALONG_K ? K : N, ACROSS = ALONG_K ? N : K, BLOCKS = (ALONG + WARP - 1) / WARP;
  S sums[BLOCKS][ACROSS];

  template <int WN, int WK> FN void flush(S* gradient) const {
    for (int j = threadIdx.x; j < ALONG; j += WARP)
      for (int i = 0; i < ACROSS; i++)
        deposit(gradient + (ALONG_K ? i * WN + j * WK : j * WN + i * WK), sums[j / WARP][i]);
  }
};
