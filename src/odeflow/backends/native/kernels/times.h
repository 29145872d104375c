// T holds a float64 time for each lane.
#pragma once
#include "lanes.h"

#if ROWS_IN_LANES
// Beside float32, it spans two registers. As one vector, GCC would move it through memory in narrower pieces than
// it then loads, which stalls every step.
struct T {
  static constexpr int EACH = VECTOR_BYTES / sizeof(double), PARTS = L / EACH;
  template <class Entry> struct Of { typedef Entry Part __attribute__((vector_size(EACH * sizeof(Entry)))); };
  Of<double>::Part parts[PARTS];

  T() = default;
  FN T(double x) { UNROLL for (int p = 0; p < PARTS; p++) parts[p] = x - Of<double>::Part(); }
  FN double& operator[](int l) { return ((double*)parts)[l]; }
  FN double operator[](int l) const { return ((const double*)parts)[l]; }
};

// Returns the T whose part p is that.
#define BY_PARTS(...)                                                       \
  T result;                                                                 \
  UNROLL for (int p = 0; p < T::PARTS; p++) result.parts[p] = __VA_ARGS__; \
  return result

FN T operator+(T a, T b) { BY_PARTS(a.parts[p] + b.parts[p]); }
FN T operator-(T a, T b) { BY_PARTS(a.parts[p] - b.parts[p]); }
FN T operator*(T a, T b) { BY_PARTS(a.parts[p] * b.parts[p]); }
FN T later_of(T a, T b) { BY_PARTS(a.parts[p] < b.parts[p] ? b.parts[p] : a.parts[p]); }
FN T earlier_of(T a, T b) { BY_PARTS(a.parts[p] < b.parts[p] ? a.parts[p] : b.parts[p]); }

// The lanes of x that go with part p of a time, each as an `Entry`.
template <class Entry, class Lanes> FN auto part_of(Lanes x, int p) {
  typename T::Of<decltype(+x[0])>::Part some;
  __builtin_memcpy(&some, (const char*)&x + p * sizeof some, sizeof some);
  return __builtin_convertvector(some, typename T::Of<Entry>::Part);
}

FN T choose(M mask, T a, T b) { BY_PARTS(part_of<Long>(mask, p) < 0 ? a.parts[p] : b.parts[p]); }
template <class Lanes> FN T widen(Lanes x) { BY_PARTS(part_of<double>(x, p)); }

template <class Lanes = V, int... LANES> FN Lanes narrow(T x) {
  if constexpr (sizeof...(LANES) < L) {
    return narrow<Lanes, LANES..., sizeof...(LANES)>(x);
  } else {
    typedef typename T::Of<decltype(+Lanes()[0])>::Part Part;
    Part parts[T::PARTS];
    UNROLL for (int p = 0; p < T::PARTS; p++) parts[p] = __builtin_convertvector(x.parts[p], Part);
    return Lanes{parts[LANES / T::EACH][LANES % T::EACH]...};
  }
}

#else
typedef double T;

FN T later_of(T a, T b) { return a < b ? b : a; }
FN T earlier_of(T a, T b) { return a < b ? a : b; }
FN T choose(M mask, T a, T b) { return mask ? a : b; }
template <class Lanes> FN T widen(Lanes x) { return T(x); }
template <class Lanes = V> FN Lanes narrow(T x) { return Lanes(x); }
#endif
