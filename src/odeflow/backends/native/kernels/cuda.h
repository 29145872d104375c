// CUDA's entry points, for thread blocks of one warp.
#include "passes.h"

#if WARP_PER_ROW
// A warp takes row after row, and keeps its sums of the weights' gradients throughout.
#define FOR_OWN_ROWS(row) for (Long row = blockIdx.x; row < job.rows; row += gridDim.x)
#else
// Threads past the batch's end take part in the warp's votes and sums, with a clock that never runs.
#define FOR_OWN_ROWS(row) \
  for (Long row = Long(blockIdx.x) * WARP + threadIdx.x; row - threadIdx.x < job.rows; row += Long(gridDim.x) * WARP)
#endif

// A thread's working memory comes from the host. On its stack, the driver would reserve as much for every thread
// that the GPU can hold, and keep it.
#if REVERSIBLE
struct ReverseWork {
  Work w;
  Reversal g;
};

struct Pullbacks {
  Pullback of[ADJOINT ? 1 : 2];
};
#else
typedef Work ReverseWork;
#endif

template <class Item> FN Item& own(char* scratch) { return ((Item*)scratch)[Long(blockIdx.x) * WARP + threadIdx.x]; }

// What the host cannot know: the bytes of a row's tape, and of a thread's memory in either pass.
extern "C" __global__ void sizes(Long budget, Long* bytes) {
  bytes[0] = Tape::bytes(budget);
  bytes[1] = sizeof(Work);
  bytes[2] = sizeof(ReverseWork);
}

#if !ADJOINT
extern "C" __global__ void __launch_bounds__(WARP) forward(const Job job, char* scratch) {
  Work& w = own<Work>(scratch);
  prepare(w.inputs, job.tensors, job.numbers);
  FOR_OWN_ROWS(row) solve_block(job, w, row, [] { return false; });
}
#endif

#if REVERSIBLE
extern "C" __global__ void __launch_bounds__(WARP)
    reverse(const Job job, const Pullbacks back, char* scratch) {
  Work& w = own<ReverseWork>(scratch).w;
  Reversal& g = own<ReverseWork>(scratch).g;
  prepare(w.inputs, job.tensors, job.numbers);
  open_sums(back.of, g);
  FOR_OWN_ROWS(row) reverse_block(job, back.of, w, g, row, [] { return false; });
  flush_sums(job, back.of, g);
}
#endif
