// Wiener processes as a function of the seed, the row and the time, as in methods/wiener/brownian.py.
// A kernel's row holds NOISE_ROWS of the noise's, each with room for PITCH processes.
#pragma once
#include "state.h"

#if NOISE
// Calls use(i, normal, sign) with the numbers of each process i of the row, at that node of the attempt's cell.
template <class Use> FN void for_draws(const Job& job, const Work& w, Word node, Use use) {
  using namespace threefry;
  constexpr int GROUP = PITCH < WORDS ? PITCH : WORDS, GROUPS = PITCH / GROUP;
  const Word cell = w.attempt.cut.cell, label = w.cells.label, first_row = w.cells.row * unsigned(NOISE_ROWS);
  const Word low = Word() + unsigned(job.seed), high = Word() + unsigned(job.seed >> 32);
  // In loops of their own, the long chains of latencies overlap.
  constexpr int ALL = NOISE_ROWS * GROUPS, MOST = L > 1 ? 4 : 32, AT_ONCE = ALL < MOST ? ALL : MOST;
  for (int first = 0; first < ALL; first += AT_ONCE) {
    Word drawn[WORDS][AT_ONCE];
    for (unsigned k = 0; k < AT_ONCE; k++) {
      Word words[] = {cell, node, Word() + (first + k) % GROUPS, label};
      scramble(words, {low, high, first_row + (first + k) / GROUPS, Word()});
      UNROLL for (int q = 0; q < WORDS; q++) drawn[q][k] = words[q];
    }
    V squares[WORDS / 2][AT_ONCE];
    for (int k = 0; k < AT_ONCE; k++)
      UNROLL for (int q = 0; q < GROUP; q += 2) squares[q / 2][k] = squared_radius(drawn[q][k]);
    for (int k = 0; k < (ALL - first < AT_ONCE ? ALL - first : AT_ONCE); k++)
      UNROLL for (int q = 0; q < GROUP; q++)
        use((first + k) * GROUP + q, m::sqrt(squares[q / 2][k]) * on_circle(drawn[q | 1][k], q % 2), sign(drawn[q][k]));
  }
}

APART void add_normals(const Job& job, const Work& w, Word node, V height, V* __restrict sums) {
  for_draws(job, w, node, [&](int i, V normal, V) { sums[i] += height * normal; });
}

// The bridge at that fraction of the attempt's cell, which counts as one unit long.
SHARED_ON_CPU void find_bridge(const Job& job, const Work& w, const T& fraction, V* bridge) {
  for (int i = 0; i < DRAWS; i++) bridge[i] = V();
  S height = 1;
  for (int level = 0; level <= brownian::LEVELS; level++, height *= S(0.7071067811865476)) {
    const T scaled = fraction * double(1 << level);
    const Whole part = narrow<Whole>(scaled);
    const V within = narrow(scaled - widen(part)), rest = narrow(widen(part + 1) - scaled);
    if (!any(within != 0)) return;  // No finer tent reaches here.
    const V tent = level < brownian::LEVELS ? m::at_most(within, rest) : m::sqrt(within * rest);
    add_normals(job, w, Word(part + (1 << level)), height * tent, bridge);
  }
}

// Where lane l's position is in the cell that those clocks are in.
FN double fraction_at(const Job& job, const Work& w, const Clocks& c, int l, double position) {
  const double along = w.cells.before(job, l, position) - double(LANE(c.passed, l));
  return LANE(w.direction, l) < 0 ? 1 - along : along;
}

// Notes the ends of a step that may begin or end inside its cell. Returns its share of that, signed as time is.
SHARED_ON_CPU V cut_cell(const Job& job, Work& w, const T& end) {
  Cut& cut = w.attempt.cut;
  const Clocks& c = w.clocks;
  M is_inside = M();
  cut.ends[0] = cut.ends[1] = T();
  FOR_LANES(l, c.running)
    for (int side = 0; side < 2; side++) {
      const double fraction = fraction_at(job, w, c, l, side ? LANE(end, l) : LANE(c.position, l));
      LANE(cut.ends[side], l) = fraction;
      if (fraction > 0 && fraction < 1) LANE(is_inside, l) = YES;
    }
  const V share = narrow(cut.ends[1] - cut.ends[0]);
  cut.has_bridges = any(is_inside & (share != 0));
  for (int side = 0; cut.has_bridges && side < 2; side++) find_bridge(job, w, cut.ends[side], cut.bridges[side]);
  return share;
}

// Fills in the attempt's `cut` and `noise`. Only the first and the last step of a segment are not whole cells.
FN void draw_increment(const Job& job, Work& w, const T& end, M lands) {
  const Clocks& c = w.clocks;
  Increment& noise = w.attempt.noise;
  Cut& cut = w.attempt.cut;
  cut.cell = w.cells.first + Word(CONVERTED(w.direction < 0 ? -c.passed : c.passed, Whole));
  cut.has_bridges = false;
  w.attempt.is_whole = !any(c.running & (c.fresh | lands));
  const V share = w.attempt.is_whole ? only(c.running, w.direction) : cut_cell(job, w, end);
  const V straight = w.cells.unit * share, root = HAS_AREAS || HAS_SIGNS ? w.cells.unit * m::sqrt(m::abs(share)) : V();
  for_draws(job, w, Word(), [&](int i, V normal, V sign) {
    noise.change[i] = straight * normal;
    if (HAS_SIGNS) noise.other[i] = root * sign;
  });
  if (HAS_AREAS) {
    const T first = w.attempt.is_whole ? T() : choose(share < 0, cut.ends[1], cut.ends[0]);
    const Whole node = narrow<Whole>(first * double(1 << brownian::LEVELS)) + brownian::AREAS;
    clear(noise.other);
    add_normals(job, w, Word(node), root * S(0.28867513459481287), noise.other);
  }
  for (int i = 0; cut.has_bridges && i < DRAWS; i++) noise.change[i] += w.cells.unit * (cut.bridges[1][i] - cut.bridges[0][i]);
}

// By how much W lies above the chord of the attempt from `before`, at the positions of the `wanted` lanes.
// Returns those that are not at one of its ends, and leaves `gap` alone if there are none.
SHARED_ON_CPU M find_gap(const Job& job, const Work& w, const Clocks& before, const T& position, M wanted, V* gap) {
  const Cut& cut = w.attempt.cut;
  const bool is_whole = w.attempt.is_whole;
  M inside = M();
  T fraction = T();
  double own;
  FOR_LANES(l, wanted) {
    const bool is_like_last = l > 0 && job.time_columns == 1 && job.stop_columns == 1 && LANE(wanted, l - 1);
    own = is_like_last ? own : fraction_at(job, w, before, l, LANE(position, l));
    if (own == (is_whole ? 0 : LANE(cut.ends[0], l)) || own == (is_whole ? 1 : LANE(cut.ends[1], l))) continue;
    LANE(inside, l) = YES;
    LANE(fraction, l) = own;
  }
  if (!any(inside)) return inside;
  find_bridge(job, w, fraction, gap);
  if (cut.has_bridges) {
    const V along = narrow(fraction - cut.ends[0]) / narrow(cut.ends[1] - cut.ends[0]);
    for (int i = 0; i < DRAWS; i++) gap[i] -= cut.bridges[0][i] + along * (cut.bridges[1][i] - cut.bridges[0][i]);
  }
  for (int i = 0; i < DRAWS; i++) gap[i] = only(inside, w.cells.unit * gap[i]);
  return inside;
}

FN bool is_diffusion(int s) { return s < STAGES && MIXES[s][0] != 0; }

// Gives the diffusion what it is multiplied by at stage s. Its result is then a slope, like the drift's.
FN void mix_noise(Work& w, int s) {
  const Increment& noise = w.attempt.noise;
  const V rate = only(m::abs(w.attempt.h) > m::TINY, S(1) / w.attempt.h);
  const V of_change = S(MIXES[s][0]) * rate, of_other = S(MIXES[s][1] + MIXES[s][2]) * rate;
  for (int i = 0; i < DRAWS; i++)
    w.inputs.noise[i] = of_change * noise.change[i] + (HAS_AREAS || HAS_SIGNS ? of_other * noise.other[i] : -V());
}
#endif
