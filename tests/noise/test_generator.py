"""The random numbers: published words, moments, and independence along every index."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from odeflow.methods.wiener.threefry import normals, signs, threefry
from tests.noise.support import wiener
from tests.support import close

ONES = [0xFFFFFFFF] * 4
KNOWN_ANSWERS = [  # Those of Random123 for threefry4x32_20: the counter, the key and the result.
    ([0] * 4, [0] * 4, [0x9C6CA96A, 0xE17EAE66, 0xFC10ECD4, 0x5256A7D8]),
    (ONES, ONES, [0x2A881696, 0x57012287, 0xF6C7446E, 0xA16A6732]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0, 0x082EFA98, 0xEC4E6C89],
        [0x59CD1DBB, 0xB8879579, 0x86B5D00C, 0xAC8B6D84],
    ),
]


def words(values):
    return list(torch.from_numpy(np.array(values, np.uint32).view(np.int32))[:, None])


@pytest.mark.parametrize(("counter", "key", "result"), KNOWN_ANSWERS)
def test_the_published_words(counter, key, result):
    assert threefry(words(counter), words(key)) == words(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_extreme_words_give_finite_numbers(dtype):
    largest = math.sqrt(64 * math.log(2))
    close(normals(words([0, 0, 0xFFFFFFFF, 0]), dtype), [[largest, 0, 0, 0]], 1e-4)
    assert signs(words([0, 1, 2, 0xFFFFFFFF]), dtype).tolist() == [[-1, 1, -1, 1]]


@pytest.fixture(scope="module", params=["eager", "native"])
def draws(request):
    """`[steps, rows, entries]`, a million of them."""
    t = torch.arange(129.0)
    return wiener((1024, 8), t, 1.0, dtype=torch.float32, backend=request.param).double().diff(dim=0)


def within_chance(sample, mean, deviation):
    return abs(sample.mean() - mean) < 4 * deviation / math.sqrt(sample.numel())


def test_the_moments_are_a_normal_s(draws):
    moments = [1, 0, 1, 0, 3, 0, 15, 0, 105, 0, 945, 0, 10395]
    for power in range(1, 7):
        assert within_chance(
            draws**power, moments[power], math.sqrt(moments[2 * power] - moments[power] ** 2)
        )


def test_the_distribution_is_a_normal_s_into_its_tails(draws):
    assert stats.kstest(draws.flatten().numpy(), "norm").pvalue > 1e-3
    for bound in (3, 4):
        share = 2 * stats.norm.sf(bound)
        assert within_chance((draws.abs() > bound).double(), share, math.sqrt(share))


@pytest.mark.parametrize("axis", range(3), ids=["steps", "rows", "entries"])
def test_neighbours_are_independent(draws, axis):
    """Box and Muller's pairs share a radius, so the squares are looked at too, and the pairs' whole law."""
    for lag in (1, 2, 3, 4, 7):
        a, b = (
            draws.narrow(axis, 0, draws.shape[axis] - lag),
            draws.narrow(axis, lag, draws.shape[axis] - lag),
        )
        assert within_chance(a * b, 0, 1)
        assert within_chance((a**2 - 1) * (b**2 - 1), 0, 2)
    a, b = (draws.index_select(axis, torch.arange(first, draws.shape[axis], 2)) for first in (0, 1))
    cells = (torch.special.ndtr(a) * 16).long() * 16 + (torch.special.ndtr(b) * 16).long()
    assert stats.chisquare(cells.flatten().bincount()).pvalue > 1e-3


@pytest.mark.parametrize("axis", range(3), ids=["steps", "rows", "entries"])
def test_no_two_along_an_index_are_alike(draws, axis):
    lines = draws.movedim(axis, 0).flatten(1)
    scores = (torch.corrcoef(lines) - torch.eye(len(lines))) * math.sqrt(lines.shape[1])
    assert scores.abs().max() < stats.norm.isf(1e-3 / len(lines) ** 2)


@pytest.mark.parametrize("other", [1, -1, 2**32, 2**63])
def test_seeds_give_unrelated_paths(other):
    a, b = (wiener((2048, 8), [0, 1], 1.0, seed)[-1] for seed in (0, other))
    assert within_chance(a * b, 0, 1)
    assert within_chance(a[1:] * b[:-1], 0, 1)
