// Elementary functions on V, accurate to a few units in the last place, with NaN and infinity as in C.
// The common ones are free of branches, so that they run on all lanes at once.
#pragma once
#include "lanes.h"

namespace m {

FN V max(V a, V b) { return (a > b) | (a != a) ? a : b; }
FN V min(V a, V b) { return (a < b) | (a != a) ? a : b; }

// NaN in x passes through, and NaN in the bound is ignored. On x86 each is one instruction, which GCC
// does not find when the bound is a constant.
#if ROWS_IN_LANES && defined(__AVX2__) && !defined(__clang__)
#define BOUNDED(function, instruction)                                                   \
  FN V function(V x, V bound) {                                                          \
    if (DOUBLE) asm(instruction "d %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));          \
    else asm(instruction "s %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));                 \
    return x;                                                                            \
  }
BOUNDED(at_least, "vmaxp") BOUNDED(at_most, "vminp")
#else
FN V at_least(V x, V bound) { return bound > x ? bound : x; }
FN V at_most(V x, V bound) { return bound < x ? bound : x; }
#endif

FN V sign(V x) { return truth(x > 0) - truth(x < 0); }

constexpr int MANTISSA = DOUBLE ? 52 : 23;
constexpr I BIAS = DOUBLE ? 1023 : 127, MAGNITUDE = DOUBLE ? I(0x7fffffffffffffff) : 0x7fffffff;
constexpr S EPSILON = S(1) / (I(1) << MANTISSA), TINY = DOUBLE ? S(2.2250738585072014e-308) : 1.17549435e-38f;

FN V abs(V x) { return bits_as<V>(bits_as<M>(x) & MAGNITUDE); }
FN M finite(V x) { return abs(x) < S(INF); }

#ifdef __CUDACC__
#define LIBRARY(name, ...) ::name(__VA_ARGS__)
#else
#define LIBRARY(name, ...) (DOUBLE ? S(__builtin_##name(__VA_ARGS__)) : S(__builtin_##name##f(__VA_ARGS__)))
#endif
#define BY_LANE(function, name)                                         \
  FN V function(V x) {                                                  \
    for (int l = 0; l < L; l++) LANE(x, l) = LIBRARY(name, LANE(x, l)); \
    return x;                                                           \
  }
#define BY_LANE_2(function, name)                                                   \
  FN V function(V x, V y) {                                                         \
    for (int l = 0; l < L; l++) LANE(x, l) = LIBRARY(name, LANE(x, l), LANE(y, l)); \
    return x;                                                                       \
  }

BY_LANE(sqrt, sqrt) BY_LANE(floor, floor) BY_LANE(rint, rint) BY_LANE(trunc, trunc)
BY_LANE(tan, tan) BY_LANE(asin, asin) BY_LANE(acos, acos) BY_LANE(atan, atan)
BY_LANE(sinh, sinh) BY_LANE(cosh, cosh) BY_LANE(asinh, asinh) BY_LANE(atanh, atanh)
BY_LANE_2(atan2, atan2) BY_LANE_2(fmod, fmod)

FN V remainder(V x, V y) {
  const V rest = fmod(x, y);
  return (rest != 0) & ((rest < 0) != (y < 0)) ? rest + y : rest;
}

#ifdef __CUDACC__
BY_LANE(exp, exp) BY_LANE(expm1, expm1) BY_LANE(log, log) BY_LANE(log1p, log1p) BY_LANE(tanh, tanh)
BY_LANE(sin, sin) BY_LANE(cos, cos) BY_LANE(erf, erf) BY_LANE_2(pow, pow)
FN V rough_log(V x) { return log(x); }
FN V rough_exp(V x) { return exp(x); }
#else
BY_LANE(slow_sin, sin) BY_LANE(slow_cos, cos) BY_LANE(slow_erf, erf) BY_LANE_2(slow_pow, pow)

// Adding this rounds to an integer, which then stands in the low bits.
constexpr S ROUNDER = S(1.5) / EPSILON;
constexpr S LN2_HIGH = DOUBLE ? S(6.93147180369123816490e-01) : 0.693359375f;
constexpr S LN2_LOW = DOUBLE ? S(1.90821492927058770002e-10) : -2.12194440e-4f;

constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// 1/FIRST! + x/(FIRST + STEP)! + ... up to 1/LAST!
template <int FIRST, int STEP, int LAST> FN V taylor(V x) {
  constexpr S coefficient = S(1 / factorial(FIRST));
  if constexpr (FIRST >= LAST) return splat(coefficient);
  else return coefficient + x * taylor<FIRST + STEP, STEP, LAST>(x);
}

// 1/FIRST + x/(FIRST + 2) + ... up to 1/LAST
template <int FIRST, int LAST> FN V odd_series(V x) {
  if constexpr (FIRST >= LAST) return splat(S(1) / FIRST);
  else return S(1) / FIRST + x * odd_series<FIRST + 2, LAST>(x);
}

FN V two_to(M n) { return bits_as<V>((n + BIAS) << MANTISSA); }

// Returns p, with exp(x) = 2ⁿ (1 + p).
FN V reduced_exp(V x, M& n) {
  const V shifted = x * S(1.4426950408889634) + ROUNDER, whole = shifted - ROUNDER;
  const V r = x - whole * LN2_HIGH - whole * LN2_LOW;
  n = bits_as<M>(shifted) - bits_as<I>(ROUNDER);
  return r + r * r * taylor<2, 1, DOUBLE ? 13 : 7>(r);
}

FN V exp(V x) {
  M n;
  const V p = reduced_exp(at_most(at_least(x, splat(DOUBLE ? -746 : -104)), splat(DOUBLE ? 710 : 89)), n);
#if ROWS_IN_LANES && defined(__AVX512DQ__) && !defined(__clang__)
  if (DOUBLE) asm("vscalefpd %2, %1, %0" : "=v"(x) : "v"(p + S(1)), "v"(real(n)));
  else asm("vscalefps %2, %1, %0" : "=v"(x) : "v"(p + S(1)), "v"(real(n)));
  return x;
#else
  // In two factors, so that the result can overflow and underflow.
  return (p + S(1)) * two_to(n >> 1) * two_to(n - (n >> 1));
#endif
}

FN V expm1(V x) {
  M n;
  const V p = reduced_exp(at_most(at_least(x, splat(-40)), splat(DOUBLE ? 710 : 89)), n);
  const V half = two_to(n - 1);
  return S(2) * (half * p + (half - S(0.5)));
}

// For a positive, normal x, with the series of atanh cut at that power.
template <int LAST> FN V log_series(V x) {
  const M exponent = (bits_as<M>(x) - bits_as<I>(S(0.7071067811865476))) >> MANTISSA;
  const V f = bits_as<V>(bits_as<M>(x) - (exponent << MANTISSA)) - S(1), s = f / (f + S(2));
  const V e = bits_as<V>(exponent + bits_as<I>(ROUNDER)) - ROUNDER;
  return e * LN2_HIGH + (e * LN2_LOW + S(2) * s * odd_series<1, LAST>(s * s));
}

// These two choose step sizes, for which float32 needs only a few digits, and needs them soon.
FN V rough_log(V x) { return log_series<DOUBLE ? 21 : 3>(x); }

FN V rough_exp(V x) {
  if constexpr (DOUBLE) return exp(x);
  const V shifted = at_most(at_least(x, splat(-80)), splat(80)) * S(1.4426950408889634) + ROUNDER;
  const V r = at_most(at_least(x, splat(-80)), splat(80)) - (shifted - ROUNDER) * S(0.6931471805599453);
  const V p = (S(1) + r) + r * r * (S(0.5) + r * S(1. / 6) + r * r * S(1. / 24));
  return p * two_to(bits_as<M>(shifted) - bits_as<I>(ROUNDER));
}

FN V log(V x) {
  const M small = x < TINY;
  const V y = log_series<DOUBLE ? 21 : 9>(small ? x / EPSILON : x) - only(small, splat(MANTISSA * 0.6931471805599453));
  return x > 0 ? (x < S(INF) ? y : x) : (x == 0 ? splat(-INF) : splat(NOT_A_NUMBER));
}

FN V log1p(V x) {
  const V u = x + S(1);
  return log(u) + only((u > 0) & (u < S(INF)), (x - (u - S(1))) / u);
}

FN V tanh(V x) {
  if constexpr (DOUBLE) {
    const V e = expm1(S(2) * at_most(x, splat(20)));
    return e / (e + S(2));
  }
  // A minimax rational function, with a relative error of 2e-8 before rounding.
  x = at_most(at_least(x, splat(-9)), splat(9));
  const V z = x * x;
  const V p = S(1) + z * (S(0.133839804) + z * (S(0.00349899624) + z * (S(2.06612653e-05) + z * S(1.34198259e-08))));
  const V q = S(1) + z * (S(0.467173019) + z * (S(0.025890207) + z * (S(0.000329103864) + z * S(7.80473096e-07))));
  return x * p / q;
}

// sin(x + quarter·π/2)
FN V turned_sin(V x, int quarter) {
  const V shifted = x * S(0.6366197723675814) + ROUNDER, n = shifted - ROUNDER;
  // π/2 in three parts, whose products with n are exact.
  const V r = x - n * S(DOUBLE ? 1.57079632673412561417 : 1.5703125)
                - n * S(DOUBLE ? 6.07710050630396597660e-11 : 4.837512969970703125e-4)
                - n * S(DOUBLE ? 2.02226624879595063154e-21 : 7.54978995489188216e-8);
  const M turn = bits_as<M>(shifted) + quarter;
  const V z = -r * r;
  const V y = (turn & 1) != 0 ? taylor<0, 2, DOUBLE ? 16 : 10>(z) : r * taylor<1, 2, DOUBLE ? 17 : 9>(z);
  return (turn & 2) != 0 ? -y : y;
}

FN V sin(V x) { return any(abs(x) > 8192) ? (abs(x) > 8192 ? slow_sin(x) : turned_sin(x, 0)) : turned_sin(x, 0); }
FN V cos(V x) { return any(abs(x) > 8192) ? (abs(x) > 8192 ? slow_cos(x) : turned_sin(x, 1)) : turned_sin(x, 1); }

FN V pow(V x, V y) {
  const V usual = exp(y * log(x));
  const M unusual = unless((x > 0) & finite(x) & finite(y));
  return any(unusual) ? (unusual ? slow_pow(x, y) : usual) : usual;
}

// In float32: a minimax rational function, with a relative error of 2e-8 before rounding.
FN V erf(V x) {
  if constexpr (DOUBLE) return slow_erf(x);
  const V z = x * x;
  const V p = S(1.12837915) + z * (S(0.190407053) + z * (S(0.0527488054) + z * (S(0.00376564342) + z * (S(0.000284883546) + z * S(2.05008569e-06)))));
  const V q = S(1) + z * (S(0.502076598) + z * (S(0.114109358) + z * (S(0.0149692694) + z * (S(0.00116254235) + z * S(3.80917416e-05)))));
  return z > S(3.92 * 3.92) ? at_most(at_least(x, splat(-1)), splat(1)) : x * p / q;
}
#endif

FN V sigmoid(V x) { return S(1) / (S(1) + exp(-x)); }

FN V softplus(V x) {
  const V e = exp(-abs(x));
#ifdef __CUDACC__
  return at_least(x, V()) + log1p(e);
#else
  // log(1 + e) = 2 atanh(e / (2 + e)), and e is at most 1.
  const V s = e / (e + S(2));
  return at_least(x, V()) + S(2) * s * odd_series<1, DOUBLE ? 33 : 13>(s * s);
#endif
}

}  // namespace m
