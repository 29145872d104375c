// CUDA's entry points: a thread per row, in thread blocks of one warp. Threads past the batch's end take part
// in the warp's votes and sums, with a clock that never runs.

FN Long own_row() { return Long(blockIdx.x) * WARP + threadIdx.x; }

// The bytes of a row's tape, which the host cannot know.
extern "C" __global__ void tape_bytes(Long budget, Long* bytes) { *bytes = Tape::bytes(budget); }

#if !ADJOINT
extern "C" __global__ void __launch_bounds__(WARP) forward(const Job job) {
  Work w;
  prepare(w.inputs, job.tensors, job.numbers);
  solve_block(job, w, own_row(), [] { return false; });
}
#endif

#if REVERSIBLE
extern "C" __global__ void __launch_bounds__(WARP) reverse(const Job job, const Pullback back) {
  Work w;
  Adjoints g;
  prepare(w.inputs, job.tensors, job.numbers);
  clear(g.sums);
  reverse_block(job, back, w, g, own_row(), [] { return false; });
  flush(g.sums, back.tensors);
}
#endif
