"""The checkpoint schedule, on plain objects."""

import collections
import math
import weakref

import pytest

from odeflow.integrate.tape import Tape


class Item:
    def __init__(self, index, alive):
        self.index = index
        alive.add(self)


@pytest.mark.parametrize(("budget", "length"), [(2, 1), (2, 30), (3, 3), (4, 100), (8, 1000), (64, 10_000)])
def test_it_reverses_within_its_budget_with_binomially_few_repeats(budget, length):
    tape, alive, repeats, peak = Tape(budget), weakref.WeakSet(), collections.Counter([0]), 0

    def successor(item):
        nonlocal peak
        peak = max(peak, len(alive))
        repeats[item.index] += 1
        return Item(item.index + 1, alive)

    for index in range(length):
        tape.append(Item(index, alive))
    assert [item.index for item in tape.backward(successor)] == list(reversed(range(length)))
    assert peak <= budget + 1
    optimal = next(r for r in range(1, length + 1) if math.comb(budget - 1 + r, r) >= length)
    assert max(repeats.values()) <= optimal
    assert [item.index for item in tape.backward(successor)] == list(reversed(range(length)))
