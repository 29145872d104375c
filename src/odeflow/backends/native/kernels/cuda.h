// CUDA's entry points, for thread blocks of one warp.

#if WARP_PER_ROW
// A warp takes row after row, and keeps its sums of the weights' gradients throughout.
#define FOR_OWN_ROWS(row) for (Long row = blockIdx.x; row < job.rows; row += gridDim.x)
#else
// Threads past the batch's end take part in the warp's votes and sums, with a clock that never runs.
#define FOR_OWN_ROWS(row) if (const Long row = Long(blockIdx.x) * WARP + threadIdx.x; true)
#endif

// The bytes of a row's tape, which the host cannot know.
extern "C" __global__ void tape_bytes(Long budget, Long* bytes) { *bytes = Tape::bytes(budget); }

#if !ADJOINT
extern "C" __global__ void __launch_bounds__(WARP) forward(const Job job) {
  Work w;
  prepare(w.inputs, job.tensors, job.numbers);
  FOR_OWN_ROWS(row) solve_block(job, w, row, [] { return false; });
}
#endif

#if REVERSIBLE
extern "C" __global__ void __launch_bounds__(WARP) reverse(const Job job, const Pullback back) {
  Work w;
  Adjoints g;
  prepare(w.inputs, job.tensors, job.numbers);
  clear(g.sums);
  FOR_OWN_ROWS(row) reverse_block(job, back, w, g, row, [] { return false; });
  flush(g.sums, back.tensors);
}
#endif
