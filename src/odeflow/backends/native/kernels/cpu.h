// The CPU's entry points. Each pass returns the evaluations of its busiest row, or -1 if memory ran out.
#include "passes.h"
#include "team.h"

static Long blocks_of(const Job& job) { return (job.rows + L - 1) / L; }

static Long largest(const Long* counts, Long size) {
  Long most = 0;
  for (Long i = 0; i < size; i++) most = counts[i] > most ? counts[i] : most;
  return most;
}

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void connect_host(const Host* functions) { host = *functions; }

EXPORT Long tape_bytes(Long rows, Long budget) { return (rows + L - 1) / L * Tape::bytes(budget) + Tape::ALIGNMENT; }

// For so many attempts; zero if the kernel repeats them all.
EXPORT Long activation_bytes(Long rows, Long attempts) { return KEEPS * ((rows + L - 1) / L * attempts * sizeof(Activations) + 64); }

#if ONE_CLOCK && !ADJOINT
EXPORT Long forward(const Job* job, int threads) { return solve_batch(*job, threads) ? job->report[3] : -1; }
#elif !ADJOINT
EXPORT Long forward(const Job* job, int threads) {
  const Long blocks = blocks_of(*job), chunk = 1 + blocks / (64 * threads);
  Team team(threads, blocks);
  const Array<Work> work(2 * team.parts);
  if (!work.items) return -1;
  const auto interrupted = [&] { return team.interrupted(); };
  // Rows do not affect each other, so whichever thread is free takes the next ones.
  Long taken = 0;
  team.run([&](int part) {
    Work& w = work.items[part];
    prepare(w.inputs, job->tensors, job->numbers);
    Long block = 0;
    const auto next = [&] {
      if (block % chunk == 0) block = __atomic_fetch_add(&taken, chunk, __ATOMIC_RELAXED);
      return block++ * L;
    };
#if REGROUPS && !REVERSIBLE
    // A thread that took its second block early could leave another with none.
    if (blocks >= 4 * team.parts) {
      prepare(work.items[team.parts + part].inputs, job->tensors, job->numbers);
      return solve_stream(*job, w, work.items[team.parts + part], next, interrupted);
    }
#endif
    for (Long row; (row = next()) < job->rows && !interrupted();) solve_block(*job, w, row, interrupted);
  });
  return largest(job->report + 3 * job->rows, job->rows);
}
#endif

#if ONE_CLOCK && ADJOINT
EXPORT Long reverse(const Job* job, const Pullback* back, int threads) {
  return solve_adjoint(*job, *back, threads) ? job->report[3] : -1;
}
#elif REVERSIBLE
EXPORT Long reverse(const Job* job, const Pullback* back, int threads) {
  const Long blocks = blocks_of(*job);
  Team team(threads, blocks);
  const Array<Work> work(team.parts);
  const Array<Reversal> adjoints(team.parts);
  if (!work.items || !adjoints.items) return -1;
#if ONE_CLOCK
  const Array<Room> rooms(team.parts);
  if (!rooms.items) return -1;
  for (int part = 0; part < team.parts; part++) enter_room(work.items[part], rooms.items + part);
#endif
  const auto interrupted = [&] { return team.interrupted(); };
  // Each part has its fixed blocks, and the parts are added in order, so the sums always round alike.
  team.run([&](int part) {
    prepare(work.items[part].inputs, job->tensors, job->numbers);
    open_sums(back, adjoints.items[part]);
    for (Long block = part; block < blocks && !interrupted(); block += team.parts) {
#if REGROUPS
      reverse_regrouped(*job, back, work.items[part], adjoints.items[part], block * L, interrupted);
#else
      reverse_block(*job, back, work.items[part], adjoints.items[part], block * L, interrupted);
#endif
    }
  });
  for (int part = 0; part < team.parts; part++) flush_sums(*job, back, adjoints.items[part]);
  return largest(back->evaluations, job->rows);
}
#endif
