// What a kernel takes from the process that has loaded it: some functions, and working memory.
#pragma once
#include "config.h"

#include <stdlib.h>

// It comes before the memory that it describes.
struct alignas(128) Allocation {
  Long bytes;
};

// So that the kernel links to nothing; build.py finds them.
struct Host {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);  // GOMP_parallel, or null
  void* (*release_interpreter)();
  void (*acquire_interpreter)(void*);
  int (*check_signals)();
  Allocation** spares;  // one for each power of two, or null; all kernels share them
};

static Host host;

// The first write to a fresh page takes longer than a small solve spends on it, so large arrays are used again.
constexpr int SMALLEST_SPARE = 17, LARGEST_SPARE = 26;

template <class Item> struct Array {
  Allocation* allocation = nullptr;
  Item* items;

  explicit Array(Long size) {
    const Long bytes = (size * sizeof(Item) + 255) / 128 * 128;
    if (Allocation** spare = spare_for(bytes)) allocation = __atomic_exchange_n(spare, nullptr, __ATOMIC_ACQ_REL);
    if (!allocation || allocation->bytes < bytes) {
      free(allocation);
      if ((allocation = (Allocation*)aligned_alloc(128, bytes))) allocation->bytes = bytes;
    }
    items = allocation ? (Item*)(allocation + 1) : nullptr;
  }

  ~Array() {
    Allocation** spare = allocation ? spare_for(allocation->bytes) : nullptr;
    free(spare ? __atomic_exchange_n(spare, allocation, __ATOMIC_ACQ_REL) : allocation);
  }

  static Allocation** spare_for(Long bytes) {
    const int power = 63 - __builtin_clzll(bytes);
    return power < SMALLEST_SPARE || power > LARGEST_SPARE ? nullptr : host.spares + power;
  }
};
