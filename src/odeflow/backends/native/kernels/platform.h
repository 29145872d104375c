// What C++ compilers and CUDA spell differently.
#pragma once

typedef long long Long;

#ifdef __CUDACC__
#define FN __device__ __forceinline__
#define APART __device__ __noinline__
#define SELDOM APART
#define SHARED_ON_CPU FN
#define TABLE __device__ constexpr
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define PREFETCH(address) void()
#define INF __longlong_as_double(0x7ff0000000000000)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000)
#else
#define FN inline __attribute__((always_inline))
// One copy of the machine code, so that a repeated step rounds as the first one did.
#ifdef __clang__
#define APART __attribute__((noinline))
#else
#define APART __attribute__((noipa))
#endif
// For what takes little of a solve's time, and so should take little of the compiler's.
#define SELDOM __attribute__((noinline, cold))
// For what would take too much of a CUDA thread's stack as a call.
#define SHARED_ON_CPU APART
#define TABLE constexpr
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#define PREFETCH(address) __builtin_prefetch(address)
#define INF __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")
#endif
