// The types that the solver is written in. S is the state's scalar. V holds an S for each of L rows, and M an
// integer or a truth value for each. On the CPU they are SIMD vectors; for a single system, and in a CUDA thread,
// L is 1 and they are plain numbers.
#pragma once
#include "config.h"

template <int BYTES> struct Integer { typedef int Type; };
template <> struct Integer<8> { typedef Long Type; };
typedef Integer<sizeof(S)>::Type I;
constexpr bool DOUBLE = sizeof(S) == 8;

#ifndef __CUDACC__
#if defined(__AVX512DQ__)
constexpr int VECTOR_BYTES = 64, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, REGISTERS = 32;
#else
constexpr int VECTOR_BYTES = 16, REGISTERS = 16;
#endif
constexpr int PACK = VECTOR_BYTES / sizeof(S);
typedef S Pack __attribute__((vector_size(VECTOR_BYTES)));
#endif

#if ROWS_IN_LANES
constexpr int L = PACK;
typedef Pack V;
typedef decltype(V() < V()) M;
#define LANE(vector, l) (vector)[l]

FN V real(M x) { return __builtin_convertvector(x, V); }

// Bit l is set where lane l is true.
FN unsigned lanes_of(M mask) {
  typedef int Ints __attribute__((vector_size(VECTOR_BYTES), unused));
  typedef Long Longs __attribute__((vector_size(VECTOR_BYTES), unused));
  typedef float Floats __attribute__((vector_size(VECTOR_BYTES), unused));
  typedef double Doubles __attribute__((vector_size(VECTOR_BYTES), unused));
#if defined(__AVX512DQ__)
  return DOUBLE ? __builtin_ia32_cvtq2mask512((Longs)mask) : __builtin_ia32_cvtd2mask512((Ints)mask);
#elif defined(__AVX2__)
  return DOUBLE ? __builtin_ia32_movmskpd256((Doubles)mask) : __builtin_ia32_movmskps256((Floats)mask);
#elif defined(__SSE2__)
  return DOUBLE ? __builtin_ia32_movmskpd((Doubles)mask) : __builtin_ia32_movmskps((Floats)mask);
#else
  unsigned bits = 0;
  UNROLL for (int l = 0; l < L; l++) bits |= unsigned(mask[l]) & 1u << l;
  return bits;
#endif
}

#define FOR_LANES(l, mask) \
  for (unsigned left = lanes_of(mask), l; left && (l = __builtin_ctz(left), true); left &= left - 1)
constexpr I YES = -1;

#else
constexpr int L = 1;
typedef S V;
typedef I M;
#define LANE(scalar, l) (scalar)
#define FOR_LANES(l, mask) for (int l = 0, is_on = (mask) != 0; is_on; is_on = 0)
constexpr I YES = 1;

FN V real(M x) { return V(x); }
FN unsigned lanes_of(M mask) { return mask != 0; }
#endif

// The rows of a block branch together: the lanes of a vector, or the threads of a warp.
#ifdef __CUDACC__
#define any(...) bool(__any_sync(~0u, (__VA_ARGS__) != 0))  // For a bool, a function would lose to CUDA's own.
#else
FN bool any(M mask) { return lanes_of(mask); }
#endif

FN V splat(S x) { return x - V(); }
FN V only(M mask, V x) { return mask ? x : V(); }
FN V pick(M mask, V a, V b) { return mask ? a : b; }
FN V truth(M mask) { return only(mask, splat(1)); }
FN M count(M mask) { return mask & 1; }
FN M unless(M mask) { return mask ^ YES; }

FN S total(V x) {
  S sum = 0;
  for (int l = 0; l < L; l++) sum += LANE(x, l);
  return sum;
}

template <class To, class From> FN To bits_as(From from) {
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

template <class Item> FN void clear(Item& item) {
#ifdef __CUDACC__
  memset(&item, 0, sizeof item);
#else
  __builtin_memset(&item, 0, sizeof item);
#endif
}

// Adds to a gradient that all rows share. The CPU's threads take turns; CUDA's do not.
FN void deposit(S* gradient, S x) {
#ifdef __CUDACC__
  atomicAdd(gradient, x);
#else
  *gradient += x;
#endif
}

// A change to a row's own memory. Where a whole warp holds the row, one of its threads makes it.
#if WARP_PER_ROW
#define ONCE(...) do { __syncwarp(); if (threadIdx.x == 0) { __VA_ARGS__; } __syncwarp(); } while (false)
#else
#define ONCE(...) __VA_ARGS__
#endif

// Fixed weights that look random, between -1 and 1.
FN S scrambled(unsigned i) { return S(short((i + 1) * (i + 7) * 2654435761u >> 16)) / 32768; }

template <int N, int STRIDE> FN V mix(const V* x) {
  V sum = V();
  UNROLL for (int i = 0; i < N; i++) sum += scrambled(N + i) * x[i * STRIDE];
  return sum;
}

// Where entry i of a row lies in a tensor whose rows are STRIDE apart.
template <int STRIDE> FN Long place(int i, Long row, Long rows) {
  return (i / STRIDE * rows + row) * STRIDE + i % STRIDE;
}
