"""The kernel's own elementary functions, over their whole range."""

import math

import pytest
import torch
import torch.nn.functional as F

import odeflow

FUNCTIONS = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid, torch.sin, torch.cos]
FUNCTIONS += [torch.erf, F.softplus, lambda x: x**-0.3]


def all_of(x):
    return torch.stack([function(x) for function in FUNCTIONS], -1)


def field(t, y, x):
    values = all_of(x + 0 * t)
    # The state must stay finite, so the other values are told apart by numbers that are never results.
    return torch.where(values.isnan(), -7.0, torch.where(values.isinf(), values.sign() * 7, values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_they_are_right_to_a_few_roundings(dtype):
    limits = torch.finfo(dtype)
    lowest, highest = math.log10(limits.tiny) - 2, math.log10(limits.max) - 0.1
    sizes = torch.logspace(lowest, highest, 4001, dtype=torch.float64)
    special = torch.tensor([0, 1, math.inf, math.nan, 88.7, 709.7], dtype=torch.float64)
    x = torch.cat([sizes, special, torch.linspace(0, 30, 9001), torch.linspace(30, 9000, 3001)]).to(dtype)
    x = torch.cat([x, -x])
    y0 = torch.zeros(len(x), len(FUNCTIONS), dtype=dtype)
    actual = odeflow.solve(field, y0, [0, 1], args=(x,), method="euler", step_size=1, backend="native").ys[-1]
    exact = all_of(x.double()).to(dtype)
    expected = exact.nan_to_num(-7, 7, -7)
    allowed = 6 * limits.eps * expected.abs() + 4 * limits.tiny
    allowed[:, 6:8] += limits.eps  # The zeros of sin and cos have no relative accuracy.
    allowed[:, -1] *= 1 + x.abs().log().abs().nan_to_num(0, 0, 0) / 6  # A power is exp(y log x).
    wrong = ~((actual - expected).abs() <= allowed)
    assert not [(column, x[row].item()) for row, column in wrong.nonzero().tolist()][:10]
