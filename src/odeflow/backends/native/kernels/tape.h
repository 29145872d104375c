// A block's checkpoints: at most `budget` of them, however many attempts the solve makes. The schedule is
// that of integrate/tape.py (Wang, Moin and Iaccarino 2009).
#pragma once
#include "job.h"
#include "state.h"

struct Tape {
  struct Entry {
    Long attempt;
    int level, slot;
  };
  struct Header {
    Long length;
    int held, slots;  // entries in use, and entries that have been given a slot
  };
  Header* header;
  Entry* entries;
  Clocks* slots;
  int budget;

  static constexpr Long ALIGNMENT = alignof(Clocks);
  FN static Long index_bytes(Long budget) { return (16 * (budget + 1) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
  FN static Long bytes(Long budget) { return index_bytes(budget) + budget * sizeof(Clocks); }

  FN Tape(const Job& job, Long block) : budget(int(job.budget)) {
    char* memory = (char*)((Long(job.tape) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT) + block * bytes(budget);
    header = (Header*)memory;
    entries = (Entry*)memory + 1;
    slots = (Clocks*)(memory + index_bytes(budget));
  }

  FN const Clocks& top() const { return slots[entries[header->held - 1].slot]; }

  // A checkpoint is dispensable once a later one has a higher level. The first is never given up.
  FN int dispensable() const {
    for (int position = header->held - 1, highest = 0; position > 0; highest = entries[position--].level)
      if (entries[position].level < highest) return position;
    return 0;
  }

  APART void offer(const Clocks& clocks) {
    int level = 0;
    if (header->held == budget) {
      const int found = dispensable(), dropped = found ? found : budget - 1;
      const Entry freed = entries[dropped];
      for (int position = dropped; position < budget - 1; position++) entries[position] = entries[position + 1];
      entries[--header->held] = freed;
      level = found ? 0 : freed.level + 1;
    }
    Entry& entry = entries[header->held++];
    if (header->held > header->slots) entry.slot = header->slots++;
    entry.attempt = clocks.attempts;
    entry.level = level;
    slots[entry.slot] = clocks;
  }
};
