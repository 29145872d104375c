// Products with a weight matrix that all rows share, W[n, k] = w[n·WN + k·WK], on the CPU.
//   Matrix::apply  out[n] = Σₖ W[n, k] x[k·XS]
//   Matrix::pull   gx[k·XS] += Σₙ W[n, k] g[n]
//   Matrix::put    the same, for a gx that holds nothing yet
//   Outer::add     sums g[n] x[k·XS] over the rows that are on, for the gradient of W
#pragma once
#include "elementary.h"

#if ROWS_IN_LANES
// R results stay in registers, and each weight is broadcast to all lanes.
template <int R, int K, int WN, int WK, int XS, int OS, bool ADD>
FN void strip(const S* __restrict w, const V* __restrict x, V* __restrict out) {
  // With few results, several partial sums hide the latency of the additions.
  constexpr int PARTS = K < 8 || R > 7 ? 1 : R > 3 ? 2 : 4;
  V sums[PARTS][R];
  UNROLL for (int part = 0; part < PARTS; part++)
    UNROLL for (int r = 0; r < R; r++) sums[part][r] = ADD && !part ? out[r * OS] : V();
  const auto add = [&](int part, int k) {
    UNROLL for (int r = 0; r < R; r++) sums[part][r] += w[r * WN + k * WK] * x[k * XS];
  };
  UNROLL_BY_4 for (int k = 0; k < K / PARTS * PARTS; k += PARTS)
    UNROLL for (int part = 0; part < PARTS; part++) add(part, k + part);
  UNROLL for (int k = K / PARTS * PARTS; k < K; k++) add(k % PARTS, k);
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int part = 1; part < PARTS; part++) sums[0][r] += sums[part][r];
    out[r * OS] = sums[0][r];
  }
}

template <int N, int K, int WN, int WK, int XS, int OS, bool ADD>
APART void product(const S* __restrict w, const V* __restrict x, V* __restrict out) {
  constexpr int MOST = REGISTERS / 2 + (REGISTERS == 16 ? 4 : 0), STRIPS = (N + MOST - 1) / MOST;
  constexpr int R = (N + STRIPS - 1) / STRIPS, WHOLE = N / R * R;
  for (int n = 0; n < WHOLE; n += R) strip<R, K, WN, WK, XS, OS, ADD>(w + n * WN, x, out + n * OS);
  if constexpr (WHOLE < N) strip<N - WHOLE, K, WN, WK, XS, OS, ADD>(w + WHOLE * WN, x, out + WHOLE * OS);
}

template <int N, int K, int WN, int WK> struct Matrix {
  const S* w;
  FN void prepare(const S* weights) { w = weights; }
  template <int XS> FN void apply(const V* x, V* out) const { product<N, K, WN, WK, XS, 1, false>(w, x, out); }
  template <int XS> FN void pull(const V* g, V* gx) const { product<K, N, WK, WN, 1, XS, true>(w, g, gx); }
  template <int XS> FN void put(const V* g, V* gx) const { product<K, N, WK, WN, 1, XS, false>(w, g, gx); }
};

// Interleaves the lanes of a and b, from lane FROM on.
template <int FROM, int... LANES> FN V zip(V a, V b) {
  if constexpr (sizeof...(LANES) < L) {
    constexpr int i = sizeof...(LANES);
    return zip<FROM, LANES..., FROM + i / 2 + i % 2 * L>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, LANES...);
#else
    return __builtin_shuffle(a, b, M{LANES...});
#endif
  }
}

FN void transpose(V (&square)[L]) {
  UNROLL for (int round = 1; round < L; round *= 2) {
    V zipped[L];
    UNROLL for (int i = 0; i < L / 2; i++) {
      zipped[2 * i] = zip<0>(square[i], square[i + L / 2]);
      zipped[2 * i + 1] = zip<L / 2>(square[i], square[i + L / 2]);
    }
    UNROLL for (int i = 0; i < L; i++) square[i] = zipped[i];
  }
}

// A matrix product over the rows. The side that fills vectors best is transposed to run along the lanes.
template <int N, int K> struct Outer {
  static constexpr bool ALONG_K = (K + L - 1) / L * (N + 4) <= (N + L - 1) / L * (K + 4);
  static constexpr int ALONG = ALONG_K ? K : N, ACROSS = ALONG_K ? N : K;
  // A tile of so many blocks by so many lines stays in registers.
  static constexpr int BLOCKS = (ALONG + L - 1) / L, WIDE = BLOCKS > 1 ? 2 : 1, MOST = (REGISTERS * 5 / 8) / WIDE;
  static constexpr int TILES = (ACROSS + MOST - 1) / MOST, TALL = (ACROSS + TILES - 1) / TILES;
  V sums[BLOCKS][TILES * TALL], across[TILES * TALL];

  template <int XS> FN static void turn(const V* along, int block, M on, V (&square)[L]) {
    UNROLL for (int l = 0; l < L; l++) square[l] = only(on, along[(ALONG % L && block * L + l >= ALONG ? 0 : block * L + l) * XS]);
    transpose(square);
  }

  template <int XS, int SOME> FN void add_blocks(const V* along, int first, M on) {
    V squares[SOME][L];
    for (int block = 0; block < SOME; block++) turn<XS>(along, first + block, on, squares[block]);
    for (int i = 0; i < TILES * TALL; i += TALL) {
      const S* entries = (const S*)(across + i);
      V tile[SOME][TALL];
      UNROLL for (int block = 0; block < SOME; block++)
        UNROLL for (int r = 0; r < TALL; r++) {
          tile[block][r] = V();
          if (N * K > 4096) __builtin_prefetch(&sums[first + block][i + r], 1);
        }
      UNROLL_BY_4 for (int l = 0; l < L; l++)
        UNROLL for (int r = 0; r < TALL; r++)
          UNROLL for (int block = 0; block < SOME; block++) tile[block][r] += entries[r * L + l] * squares[block][l];
      UNROLL for (int block = 0; block < SOME; block++)
        UNROLL for (int r = 0; r < TALL; r++) sums[first + block][i + r] += tile[block][r];
    }
  }

  template <int XS> APART void add(const V* g, const V* x, M on) {
    constexpr int STRIDE = ALONG_K ? XS : 1;
    for (int i = 0; i < ACROSS; i++) across[i] = only(on, ALONG_K ? g[i] : x[i * XS]);
    for (int first = 0; first + WIDE <= BLOCKS; first += WIDE) add_blocks<STRIDE, WIDE>(ALONG_K ? x : g, first, on);
    if constexpr (BLOCKS % WIDE) add_blocks<STRIDE, 1>(ALONG_K ? x : g, BLOCKS - 1, on);
  }

  template <int WN, int WK> FN void flush(S* gradient) const {
    for (int i = 0; i < ACROSS; i++)
      for (int j = 0; j < ALONG; j++) gradient[ALONG_K ? i * WN + j * WK : j * WN + i * WK] += sums[j / L][i][j % L];
  }
};

#else
// With one row, a call may take COUNT vectors x, which lie XM apart; their results follow each other.
// SIMD vectors run along the results. That needs a copy of W whose columns are contiguous.
template <int N, int K> struct Columns {
  static constexpr int PACKS = (N + PACK - 1) / PACK, R = PACKS < 8 ? PACKS : 8, STRIPS = (PACKS + R - 1) / R;
  // With few packs, several partial sums hide the latency of the additions.
  static constexpr int PARTS = R > 4 || K < 8 ? 1 : R > 2 ? 2 : 4;
  Pack packs[STRIPS][K][R];

  FN void fill(const S* w, int wn, int wk) {
    clear(packs);
    for (int n = 0; n < N; n++)
      for (int k = 0; k < K; k++) packs[n / (R * PACK)][k][n / PACK % R][n % PACK] = w[n * wn + k * wk];
  }

  template <int XS, int OS, bool ADD> FN void times(const S* __restrict x, S* __restrict out) const {
    for (int strip = 0; strip < STRIPS; strip++) {
      Pack sums[PARTS][R] = {};
      UNROLL_BY_4 for (int k = 0; k < K / PARTS * PARTS; k += PARTS)
        UNROLL for (int part = 0; part < PARTS; part++)
          UNROLL for (int r = 0; r < R; r++) sums[part][r] += x[(k + part) * XS] * packs[strip][k + part][r];
      UNROLL for (int k = K / PARTS * PARTS; k < K; k++)
        UNROLL for (int r = 0; r < R; r++) sums[0][r] += x[k * XS] * packs[strip][k][r];
      UNROLL for (int half = PARTS / 2; half; half /= 2)
        UNROLL for (int part = 0; part < half; part++)
          UNROLL for (int r = 0; r < R; r++) sums[part][r] += sums[part + half][r];
      const int first = strip * R * PACK, size = N - first < R * PACK ? N - first : R * PACK;
      const S* results = (const S*)sums[0];
      for (int n = 0; n < size; n++) out[(first + n) * OS] = ADD ? out[(first + n) * OS] + results[n] : results[n];
    }
  }

  // Each pack of weights that is loaded serves ROWS vectors.
  static constexpr int WIDE = R % 3 == 0 ? 3 : R % 2 == 0 ? 2 : 1, ROWS = WIDE == 1 ? 8 : 12 / WIDE;

  template <int XS, int XM, int OS, int OM, bool ADD> FN void tile(const S* __restrict x, S* __restrict out) const {
    for (int pack = 0; pack < PACKS; pack += WIDE) {
      Pack sums[ROWS][WIDE] = {};
      for (int k = 0; k < K; k++)
        UNROLL for (int m = 0; m < ROWS; m++)
          UNROLL for (int r = 0; r < WIDE; r++) sums[m][r] += x[m * XM + k * XS] * packs[pack / R][k][pack % R + r];
      Pack results[ROWS][WIDE];
      UNROLL for (int m = 0; m < ROWS; m++)
        UNROLL for (int r = 0; r < WIDE; r++) results[m][r] = sums[m][r];
      const int size = N % (WIDE * PACK) == 0 || N - pack * PACK > WIDE * PACK ? WIDE * PACK : N - pack * PACK;
      for (int m = 0; m < ROWS; m++) {
        S* line = out + m * OM + pack * PACK * OS;
        for (int n = 0; n < size; n++) line[n * OS] = ((const S*)results[m])[n] + (ADD ? line[n * OS] : S(-0.));
      }
    }
  }

  template <int COUNT, int XS, int XM, int OS, int OM, bool ADD> APART void many(const S* x, S* out) const {
    for (int m = 0; m + ROWS <= COUNT; m += ROWS) tile<XS, XM, OS, OM, ADD>(x + m * XM, out + m * OM);
    for (int m = COUNT / ROWS * ROWS; m < COUNT; m++) times<XS, OS, ADD>(x + m * XM, out + m * OM);
  }
};

template <int N, int K, int WN, int WK> struct Matrix {
  Columns<N, K> forward;
  static constexpr bool PULLS = REVERSIBLE || EVENTS;
  Columns<PULLS ? K : 1, PULLS ? N : 1> backward;
  FN void prepare(const S* w) {
    forward.fill(w, WN, WK);
    if (PULLS) backward.fill(w, WK, WN);
  }
  template <int XS, int COUNT = 1, int XM = 0> FN void apply(const S* x, S* out) const {
    if constexpr (COUNT > 1) forward.template many<COUNT, XS, XM, 1, N, false>(x, out);
    else forward.template times<XS, 1, false>(x, out);
  }
  template <int XS, int COUNT = 1, int XM = 0, bool ADD = true> FN void pull(const S* g, S* gx) const {
    if constexpr (COUNT > 1) backward.template many<COUNT, 1, N, XS, XM, ADD>(g, gx);
    else backward.template times<1, XS, ADD>(g, gx);
  }
  template <int XS, int COUNT = 1, int XM = 0> FN void put(const S* g, S* gx) const { pull<XS, COUNT, XM, false>(g, gx); }
};

template <int N, int K> struct Outer {
  static constexpr bool ALONG_K = K >= N;
  static constexpr int ALONG = ALONG_K ? K : N, ACROSS = ALONG_K ? N : K, PACKS = (ALONG + PACK - 1) / PACK;
  Pack sums[ACROSS][PACKS];

  template <int XS, int ROWS, int XM> FN void add_some(const S* __restrict g, const S* __restrict x) {
    Pack along[ROWS][PACKS] = {};
    for (int m = 0; m < ROWS; m++)
      for (int j = 0; j < ALONG; j++) ((S*)along[m])[j] = ALONG_K ? x[m * XM + j * XS] : g[m * N + j];
    for (int i = 0; i < ACROSS; i++)
      UNROLL_BY_4 for (int j = 0; j < PACKS; j++) {
        Pack sum = sums[i][j];
        UNROLL for (int m = 0; m < ROWS; m++) sum += (ALONG_K ? g[m * N + i] : x[m * XM + i * XS]) * along[m][j];
        sums[i][j] = sum;
      }
  }

  // A single row is only ever pulled back when it is on.
  template <int XS, int COUNT = 1, int XM = 0> FN void add(const S* g, const S* x, M) {
    for (int m = 0; m + 4 <= COUNT; m += 4) add_some<XS, 4, XM>(g + m * N, x + m * XM);
    for (int m = COUNT / 4 * 4; m < COUNT; m++) add_some<XS, 1, XM>(g + m * N, x + m * XM);
  }

  template <int WN, int WK> FN void flush(S* gradient) const {
    for (int i = 0; i < ACROSS; i++)
      for (int j = 0; j < ALONG; j++) gradient[ALONG_K ? i * WN + j * WK : j * WN + i * WK] += ((const S*)sums[i])[j];
  }
};
#endif
