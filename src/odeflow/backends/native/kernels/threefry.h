// Random numbers as a function of a key and a counter, as in methods/wiener/threefry.py.
#pragma once
#include "elementary.h"

// A 32-bit word for each lane, and the same as a signed number.
#if ROWS_IN_LANES
typedef unsigned Word __attribute__((vector_size(4 * L)));
typedef int Whole __attribute__((vector_size(4 * L)));
#define CONVERTED(x, Type) __builtin_convertvector(x, Type)
#else
typedef unsigned Word;
typedef int Whole;
#define CONVERTED(x, Type) Type(x)
#endif

#if NOISE
namespace threefry {

constexpr S TURN = S(6.283185307179586);

FN void scramble(Word (&words)[WORDS], const Word (&key)[WORDS]) {
  const Word keys[] = {key[0], key[1], key[2], key[3], key[0] ^ key[1] ^ key[2] ^ key[3] ^ unsigned(PARITY)};
  UNROLL for (int place = 0; place < WORDS; place++) words[place] += keys[place];
  UNROLL for (int turn = 0; turn < ROUNDS; turn++) {
    UNROLL for (int pair = 0; pair < 2; pair++) {
      const int own = 2 * pair, partner = (turn + pair) % 2 ? 3 : 1, bits = ROTATIONS[turn % 8][pair];
      words[own] += words[partner];
      words[partner] = (words[partner] << bits | words[partner] >> (32 - bits)) ^ words[own];
    }
    if (turn % 4 < 3) continue;
    const unsigned injection = turn / 4 + 1;
    UNROLL for (int place = 0; place < WORDS; place++) words[place] += keys[(injection + place) % 5];
    words[3] += injection;
  }
}

FN V uniform(Word word) { return (CONVERTED(Whole(word >> 1), V) + S(0.5)) * S(1. / 2147483648.); }

// Box and Muller's transform, in parts. No function's argument here needs its usual checks.
#ifdef __CUDACC__
FN V squared_radius(Word word) { return S(-2) * m::log(uniform(word)); }
FN V on_circle(Word word, bool is_sine) { return is_sine ? m::sin(uniform(word) * TURN) : m::cos(uniform(word) * TURN); }
#else
FN V squared_radius(Word word) { return S(-2) * m::log_series<DOUBLE ? 21 : 9>(uniform(word)); }
FN V on_circle(Word word, bool is_sine) { return m::turned_sin(uniform(word) * TURN, !is_sine); }
#endif

FN V sign(Word word) { return CONVERTED(Whole(word & 1u), V) * S(2) - S(1); }

}  // namespace threefry
#endif
