// A solve without a tape, in which a lane takes up a new row as soon as it has finished one. Rows are started
// a block at a time, in `waiting`, so that their first evaluations fill the vectors too.

FN void hand_over(const Job& job, const Work& waiting, int from, Work& w, int l) {
  const Clocks& source = waiting.clocks;
  Clocks& c = w.clocks;
  c.position[l] = source.position[from];
  c.stop[l] = source.stop[from];
  c.due[l] = source.due[from];
  // From `y` to `dormant`, every member has lanes of one size.
  const int vectors = c.dormant - (M*)c.y;
  for (int i = 0; i < vectors; i++) ((M*)c.y)[i][l] = ((const M*)source.y)[i][from];
  w.direction[l] = waiting.direction[from];
  w.span[l] = waiting.span[from];
  w.end[l] = waiting.end[from];
  w.rows[l] = waiting.rows[from];
  load_row(w.inputs, job.tensors, l, w.rows[l], job.rows);
}

// Returns how many rows it started.
FN int start_block(const Job& job, Work& w, Long first_row) {
  if (first_row >= job.rows) return 0;
  load_block(job, w, first_row);
  start_clocks(job, w, first_row);
  if (job.step_size == 0 && job.first_step == 0) {
    restart(w);
    choose_first_step(job, w);
    w.clocks.fresh = M();
  }
  w.clocks.attempts = 1;
  return job.rows - first_row < L ? job.rows - first_row : L;
}

// `next()` gives the first row of another block, or one past the batch's end.
template <class Next, class Interrupted>
FN void solve_stream(const Job& job, Work& w, Work& waiting, Next next, Interrupted interrupted) {
  M occupied = M();
  for (int l = start_block(job, w, next()); l--;) occupied[l] = YES;
  for (int ready = 0; any(occupied) && !interrupted();) {
    if (any(w.clocks.running)) advance(job, w, true, false);
    FOR_LANES(l, occupied & unless(w.clocks.running)) {
      finish_row(job, w, l);
      if (ready || (ready = start_block(job, waiting, next()))) hand_over(job, waiting, --ready, w, l);
      else occupied[l] = 0;
    }
  }
}
