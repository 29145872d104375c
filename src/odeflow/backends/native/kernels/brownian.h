// Wiener processes as a function of the seed, the row and the time, as in methods/stochastic/brownian.py.
// A kernel's row holds NOISE_ROWS of the noise's, each with room for PITCH processes.
#pragma once
#include "state.h"

// Calls use(i, words, q) for each process i of the row, whose numbers at that node are in place q of those words.
template <class Use> FN void for_draws(const Job& job, const Work& w, Word node, Use use) {
  using namespace threefry;
  constexpr int GROUP = PITCH < WORDS ? PITCH : WORDS, GROUPS = PITCH / GROUP;
  const Word cell = w.attempt.noise.cell, label = w.cells.label, first_row = w.cells.row * unsigned(NOISE_ROWS);
  const Word low = Word() + unsigned(job.seed), high = Word() + unsigned(job.seed >> 32);
  for (unsigned group = 0; group < NOISE_ROWS * GROUPS; group++) {
    Word words[] = {cell, node, Word() + group % GROUPS, label};
    scramble(words, {low, high, first_row + group / GROUPS, Word()});
    UNROLL for (int q = 0; q < GROUP; q++) use(int(group) * GROUP + q, words, q);
  }
}

APART void add_normals(const Job& job, const Work& w, Word node, V height, V* __restrict sums) {
  for_draws(job, w, node, [&](int i, const Word (&words)[4], int q) { sums[i] += height * threefry::normal(words, q); });
}

// The bridge at that fraction of the attempt's cell, which counts as one unit long.
APART void find_bridge(const Job& job, const Work& w, const T& fraction, V* bridge) {
  for (int i = 0; i < DRAWS; i++) bridge[i] = V();
  S height = 1;
  for (int level = 0; level <= brownian::LEVELS; level++, height *= S(0.7071067811865476)) {
    const T scaled = fraction * double(1 << level);
    const Whole part = whole_part(scaled);
    const V within = narrow(scaled - CONVERTED(part, T)), rest = narrow(CONVERTED(part + 1, T) - scaled);
    if (!any(within != 0)) return;  // No finer tent reaches here.
    const V tent = level < brownian::LEVELS ? m::at_most(within, rest) : m::sqrt(within * rest);
    add_normals(job, w, Word(part + (1 << level)), height * tent, bridge);
  }
}

FN T fraction_at(const Job& job, const Work& w, T position) {
  const T along = w.cells.count(job, position) - w.attempt.noise.passed;
  return choose(w.direction < 0, 1 - along, along);
}

FN M is_inside_cell(T fraction) { return (narrow(fraction) > 0) & (narrow(1 - fraction) > 0); }

// Fills in the attempt's `noise`, for a step up to that position.
FN void draw_increment(const Job& job, Work& w, T end) {
  Increment& noise = w.attempt.noise;
  const T before = w.cells.count(job, w.clocks.position);
  noise.passed = CONVERTED(whole_part(before), T);
  noise.cell = w.cells.first + Word(whole_part(widen(w.direction) * noise.passed));
  noise.ends[0] = choose(w.direction < 0, 1 - (before - noise.passed), before - noise.passed);
  noise.ends[1] = choose(w.clocks.running, fraction_at(job, w, end), noise.ends[0]);
  const V unit = m::sqrt(narrow(w.cells.size)), share = narrow(noise.ends[1] - noise.ends[0]);
  const V straight = unit * share, root = HAS_AREAS || HAS_SIGNS ? unit * m::sqrt(m::abs(share)) : V();
  for_draws(job, w, Word(), [&](int i, const Word (&words)[4], int q) {
    noise.change[i] = straight * threefry::normal(words, q);
    if (HAS_SIGNS) noise.other[i] = root * threefry::sign(words[q]);
  });
  if (HAS_AREAS) {
    const Whole part = whole_part(choose(share < 0, noise.ends[1], noise.ends[0]) * double(1 << brownian::LEVELS));
    clear(noise.other);
    add_normals(job, w, Word(part + brownian::AREAS), root * S(0.28867513459481287), noise.other);
  }
  noise.is_cut = any((share != 0) & (is_inside_cell(noise.ends[0]) | is_inside_cell(noise.ends[1])));
  if (!noise.is_cut) return;
  for (int side = 0; side < 2; side++) find_bridge(job, w, noise.ends[side], noise.bridges[side]);
  for (int i = 0; i < DRAWS; i++) noise.change[i] += unit * (noise.bridges[1][i] - noise.bridges[0][i]);
}

// By how much W lies above the attempt's chord, at that fraction of the cell.
FN void find_gap(const Job& job, const Work& w, const T& fraction, V* gap) {
  const Increment& noise = w.attempt.noise;
  find_bridge(job, w, fraction, gap);
  const V unit = m::sqrt(narrow(w.cells.size));
  const V along = narrow(fraction - noise.ends[0]) / narrow(noise.ends[1] - noise.ends[0]);
  for (int i = 0; noise.is_cut && i < DRAWS; i++)
    gap[i] -= noise.bridges[0][i] + along * (noise.bridges[1][i] - noise.bridges[0][i]);
  for (int i = 0; i < DRAWS; i++) gap[i] *= unit;
}

// Gives the diffusion what it is multiplied by at stage s. Its result is then a slope, like the drift's.
FN void mix_noise(Work& w, int s) {
  const Increment& noise = w.attempt.noise;
  const V rate = only(m::abs(w.attempt.h) > m::TINY, S(1) / w.attempt.h);
  const V of_change = S(MIXES[s][0]) * rate, of_other = S(MIXES[s][1] + MIXES[s][2]) * rate;
  for (int i = 0; i < DRAWS; i++)
    w.inputs.noise[i] = HAS_AREAS || HAS_SIGNS ? of_change * noise.change[i] + of_other * noise.other[i] : of_change * noise.change[i];
}

FN bool is_diffusion(int s) { return s < STAGES && MIXES[s][0] != 0; }
