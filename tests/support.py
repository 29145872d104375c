"""Small helpers for the solver's tests."""

import importlib
import os
from pathlib import Path

import torch

from odeflow.problem.devices import widest_float

DATA = Path(__file__).parents[2] / "shared" / "data"

DEVICE = os.environ.get("ODEFLOW_TEST_DEVICE", "cpu")
"""Where tests/conformance and tests/device/cases.py run: "cuda", "mps" or "simulated"."""

if DEVICE == "simulated":
    importlib.import_module("tests.device.simulated")

WIDEST = widest_float(torch.device(DEVICE))
HAS_FLOAT64 = WIDEST == torch.float64  # noqa: SIM300
TIGHT = {"rtol": 1e-7, "atol": 1e-9} if HAS_FLOAT64 else {"rtol": 1e-6, "atol": 1e-8}


def double(values, grad=False):
    """A tensor on the test device, in float64 if it has that."""
    return torch.tensor(values, dtype=WIDEST, device=DEVICE, requires_grad=grad)


def close(actual, expected, tolerance=1e-6):
    """Equal to `tolerance`, relative and absolute, or to what float32 allows; `expected` may broadcast."""
    actual, tolerance = actual.detach().cpu(), tolerance if HAS_FLOAT64 else max(tolerance, 2e-4)
    expected = expected.cpu() if isinstance(expected, torch.Tensor) else expected
    expected = torch.as_tensor(expected, dtype=actual.dtype).detach().expand_as(actual)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def decay(t, y, k=1.0):
    return -k * y
