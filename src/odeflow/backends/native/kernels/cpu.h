// The CPU's entry points. Blocks are shared out over PyTorch's own OpenMP threads, and Ctrl-C is heard.
#include "passes.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

// Functions of the running process, so that the kernel links to nothing; build.py finds them.
struct Host {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);  // GOMP_parallel, or null
  void* (*release_interpreter)();
  void (*acquire_interpreter)(void*);
  int (*check_signals)();
};

static Host host;

// Runs `task(part, interrupted)` once for each part. If a signal handler raises, the exception is left set.
template <class Task> struct Team {
  Task task;
  const int parts;
  int started = 0, finished = 0, stopped = 0;
  const pthread_t caller = pthread_self();
  void* interpreter = nullptr;
  double checked = 0;

  void check_signals() {
    timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    const double now = clock.tv_sec + 1e-9 * clock.tv_nsec;
    if (checked == 0) checked = now;
    if (now < checked + 0.05 || stopped) return;
    checked = now;
    host.acquire_interpreter(interpreter);
    if (host.check_signals()) __atomic_store_n(&stopped, 1, __ATOMIC_RELAXED);
    interpreter = host.release_interpreter();
  }

  static void member(void* argument) {
    Team& team = *(Team*)argument;
    const bool is_caller = pthread_equal(pthread_self(), team.caller);
    unsigned calls = 0;
    const auto interrupted = [&] {
      if (is_caller && ++calls % (CELLS > 1000 ? 1 : 64) == 0) team.check_signals();
      return __atomic_load_n(&team.stopped, __ATOMIC_RELAXED);
    };
    for (int part; (part = __atomic_fetch_add(&team.started, 1, __ATOMIC_RELAXED)) < team.parts;) {
      team.task(part, interrupted);
      __atomic_fetch_add(&team.finished, 1, __ATOMIC_RELEASE);
    }
    // Only the caller's thread can hear a signal, so it listens until the others are done.
    while (is_caller && __atomic_load_n(&team.finished, __ATOMIC_ACQUIRE) < team.parts) {
      team.check_signals();
      sched_yield();
    }
  }

  void run(int threads) {
    interpreter = host.release_interpreter();
    // The team is as large as PyTorch's, even for fewer parts: another size would rebuild its pool.
    if (parts > 1 && host.parallel) host.parallel(member, this, threads, 0);
    else member(this);
    host.acquire_interpreter(interpreter);
  }
};
template <class Task> Team(Task, int) -> Team<Task>;

template <class Item> struct Array {
  Item* items;
  explicit Array(int size) : items((Item*)aligned_alloc(alignof(Item), size * sizeof(Item))) {}
  ~Array() { free(items); }
};

static Long blocks_of(const Job& job) { return (job.rows + L - 1) / L; }

static Long largest(const Long* counts, Long size) {
  Long most = 0;
  for (Long i = 0; i < size; i++) most = counts[i] > most ? counts[i] : most;
  return most;
}

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void connect_host(const Host* functions) { host = *functions; }

EXPORT Long tape_bytes(Long rows, Long budget) { return (rows + L - 1) / L * Tape::bytes(budget) + Tape::ALIGNMENT; }

#if !ADJOINT
// Returns the evaluations of the busiest row, or -1 if memory ran out.
EXPORT Long forward(const Job* job, int threads) {
  const Long blocks = blocks_of(*job), chunk = 1 + blocks / (64 * threads);
  const int parts = blocks < threads ? blocks : threads;
  const Array<Work> work(2 * parts);
  if (!work.items) return -1;
  // Rows do not affect each other, so whichever thread is free takes the next ones.
  Long taken = 0;
  const auto task = [&](int part, auto interrupted) {
    Work& w = work.items[part];
    prepare(w.inputs, job->tensors, job->numbers);
    Long block = 0;
    const auto next = [&] {
      if (block % chunk == 0) block = __atomic_fetch_add(&taken, chunk, __ATOMIC_RELAXED);
      return block++ * L;
    };
#if REGROUPS && !REVERSIBLE
    // A thread that took its second block early could leave another with none.
    if (blocks >= 4 * parts) {
      prepare(work.items[parts + part].inputs, job->tensors, job->numbers);
      return solve_stream(*job, w, work.items[parts + part], next, interrupted);
    }
#endif
    for (Long row; (row = next()) < job->rows && !interrupted();) solve_block(*job, w, row, interrupted);
  };
  Team{task, parts}.run(threads);
  return largest(job->report + 3 * job->rows, job->rows);
}
#endif

#if REVERSIBLE
EXPORT Long reverse(const Job* job, const Pullback* back, int threads) {
  const Long blocks = blocks_of(*job);
  const int parts = blocks < threads ? blocks : threads;
  const Array<Work> work(parts);
  const Array<Adjoints> adjoints(parts);
  if (!work.items || !adjoints.items) return -1;
  // Each part has its fixed blocks, and the parts are added in order, so the sums always round alike.
  const auto task = [&](int part, auto interrupted) {
    prepare(work.items[part].inputs, job->tensors, job->numbers);
    clear(adjoints.items[part].sums);
    for (Long block = part; block < blocks && !interrupted(); block += parts) {
#if REGROUPS
      reverse_regrouped(*job, *back, work.items[part], adjoints.items[part], block * L, interrupted);
#else
      reverse_block(*job, *back, work.items[part], adjoints.items[part], block * L, interrupted);
#endif
    }
  };
  Team{task, parts}.run(threads);
  for (int part = 0; part < parts; part++) flush(adjoints.items[part].sums, back->tensors);
  return largest(back->evaluations, job->rows);
}
#endif
