"""Small helpers for the solver's tests."""

from pathlib import Path

import torch

DATA = Path(__file__).parents[2] / "shared" / "data"
TIGHT = {"rtol": 1e-7, "atol": 1e-9}


def double(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def close(actual, expected, tolerance=1e-6):
    """Equal to `tolerance`, relative and absolute; `expected` may broadcast."""
    expected = torch.as_tensor(expected, dtype=actual.dtype).detach().expand_as(actual)
    torch.testing.assert_close(actual.detach(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def decay(t, y, k=1.0):
    return -k * y
