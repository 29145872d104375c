// Shares work out over PyTorch's own OpenMP threads, without the interpreter's lock, and hears Ctrl-C.
#pragma once
#include "host.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>

// If a signal handler raises, the team is `stopped`, and the exception is left set.
struct Team {
  const int threads, parts;
  const pthread_t caller = pthread_self();
  void* interpreter = host.release_interpreter();
  double checked = 0;
  int started = 0, finished = 0, stopped = 0;
  void (*call)(const void*, int) = nullptr;
  const void* task = nullptr;
  alignas(128) unsigned calls = 0;  // written at every attempt, so kept off the lines that other threads read

  Team(int threads, Long most) : threads(threads), parts(most < threads ? int(most) : threads) {}
  ~Team() { host.acquire_interpreter(interpreter); }

  SELDOM void check_signals() {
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

  // Any thread may ask, but only the caller's can hear a signal.
  FN bool interrupted() {
    if (pthread_equal(pthread_self(), caller) && ++calls % (VALUES > 1000 ? 1 : 64) == 0) check_signals();
    return __atomic_load_n(&stopped, __ATOMIC_RELAXED);
  }

  static void member(void* argument) {
    Team& team = *(Team*)argument;
    // The first part is always the caller's, so that its blocks stay in one core's cache.
    const bool is_caller = pthread_equal(pthread_self(), team.caller);
    const auto next = [&] { return __atomic_add_fetch(&team.started, 1, __ATOMIC_RELAXED); };
    for (int part = is_caller ? 0 : next(); part < team.parts; part = next()) {
      team.call(team.task, part);
      __atomic_fetch_add(&team.finished, 1, __ATOMIC_RELEASE);
    }
    // The caller listens until the others are done.
    if (!is_caller) return;
    for (int spins = 1; __atomic_load_n(&team.finished, __ATOMIC_ACQUIRE) < team.parts; spins++)
      if (spins % 4096 == 0) team.check_signals(), sched_yield();
  }

  // Runs `given(part)` once for each part.
  template <class Task> FN void run(const Task& given) {
    task = &given;
    call = [](const void* task, int part) { (*(const Task*)task)(part); };
    started = finished = 0;
    // The team is as large as PyTorch's, even for fewer parts: another size would rebuild its pool.
    if (parts > 1 && host.parallel) host.parallel(member, this, threads, 0);
    else member(this);
  }
};
