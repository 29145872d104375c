// Just enough of CUDA to run a kernel on the CPU: a warp is 32 coroutines that take turns at every barrier.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __CUDACC__
#define __device__
#define __global__ __attribute__((visibility("default")))
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, threads[32];
static long barriers[32];
static double mailboxes[2][32];

static void __syncwarp() {
  barriers[threadIdx.x]++;
  swapcontext(&threads[threadIdx.x], &scheduler);
}

// Two boxes in turn, so that no thread overwrites what another has yet to read.
static const double* exchange(double value) {
  double* box = mailboxes[barriers[threadIdx.x] % 2];
  box[threadIdx.x] = value;
  __syncwarp();
  return box;
}

static double __shfl_sync(unsigned, double value, int from) { return exchange(value)[from]; }

static bool __any_sync(unsigned, bool vote) {
  const double* votes = exchange(vote);
  for (int i = 0; i < 32; i++) vote |= votes[i] != 0;
  return vote;
}

template <class Real> void atomicAdd(Real* sum, Real x) { *sum += x; }

static double __longlong_as_double(long long bits) {
  double x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// Returns false if the threads of a warp did not all reach the same barriers.
static bool launch(int warps, void (*kernel)()) {
  static char stacks[32][1 << 18];
  gridDim.x = warps;
  for (blockIdx.x = 0; blockIdx.x < warps; blockIdx.x++) {
    for (int i = 0; i < 32; i++) {
      getcontext(&threads[i]);
      threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
      threads[i].uc_link = &scheduler;
      makecontext(&threads[i], kernel, 0);
      barriers[i] = 0;
    }
    for (long round = 0; barriers[0] == round; round++) {
      for (threadIdx.x = 0; threadIdx.x < 32; threadIdx.x++) swapcontext(&scheduler, &threads[threadIdx.x]);
      for (long count : barriers)
        if (count != barriers[0]) return false;
    }
  }
  return true;
}

#include "cuda.h"

static const char** given;

extern "C" __global__ void connect_host(void*) {}

extern "C" __global__ bool run(const char* name, int warps, const char** arguments) {
  given = arguments;
  if (!strcmp(name, "sizes")) return launch(warps, [] { sizes(*(Long*)given[0], *(Long**)given[1]); });
#if !ADJOINT
  if (!strcmp(name, "forward")) return launch(warps, [] { forward(*(Job*)given[0], *(char**)given[1]); });
#endif
  return launch(warps, [] { reverse(*(Job*)given[0], *(Pullbacks*)given[1], *(char**)given[2]); });
}
