"""Solves of a few fixed steps, which "auto" takes without a kernel and without the stepping loop."""

import pytest
import torch
from torch import nn

import odeflow
import odeflow.torchdiffeq as dropin
from tests.support import close, double


class Field(nn.Module):
    """It counts its calls, and writes into its input."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3).double()
        self.nfe = 0

    def forward(self, t, y):
        self.nfe += 1
        return self.layer(y.mul_(2)).tanh() * t


def solved(times, **arguments):
    torch.manual_seed(0)
    field = Field()
    y0 = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    solution = odeflow.solve(field, y0, double(times), **arguments)
    calls = field.nfe
    assert solution.stats.backward_nfe is None
    return solution, calls, torch.autograd.grad(solution.ys.square().sum(), [y0, field.layer.weight])


@pytest.mark.parametrize(
    ("method", "times", "step_size"),
    [
        ("euler", [0.5, 0.7], 1.0),
        ("euler", [0.0, 0.1, 0.2, 0.3], 0.1),
        ("euler", [1.0, 0.25], 0.2),
        ("midpoint", [0.3, 0.6], 0.2),
        ("rk4", [0.7, 0.3], 0.4),
        ("bosh3", [0.3, 0.7], 0.4),
    ],
)
def test_the_same_as_the_stepping_loop(method, times, step_size, compilations):
    ours, calls, gradients = solved(times, method=method, step_size=step_size)
    eager, _, expected = solved(times, method=method, step_size=step_size, backend="eager")
    assert "too few evaluations" in ours.backend_reason and not compilations
    assert calls == ours.stats.nfe == eager.stats.nfe
    for name in ("accepted", "rejected", "backward_accepted", "backward_rejected"):
        assert torch.equal(ours.stats[name], eager.stats[name])
    for value, truth in zip([ours.ys, *gradients], [eager.ys, *expected], strict=True):
        close(value, truth, 1e-13)


@pytest.mark.parametrize(
    "arguments",
    [
        {"times": [0.0, 0.15, 0.2]},
        {"times": [0.0, 0.2, 0.2]},
        {"times": [0.0, 0.5]},
        {"times": [0.0, 0.2], "stops": [0.05]},
        {"times": [0.0, 0.2], "gradient": "adjoint"},
        {"times": [0.0, 0.2], "per_sample": True},
    ],
)
@pytest.mark.filterwarnings("ignore::odeflow.DriftWarning")
def test_all_else_is_left_to_the_backends(arguments):
    solution, *_ = solved(**arguments, method="euler", step_size=0.1)
    assert "too few evaluations" not in solution.backend_reason


def test_failures_are_reported():
    arguments = {"method": "euler", "step_size": 0.5}
    with pytest.raises(odeflow.SolveError, match="NaN or infinity"):
        odeflow.solve(lambda t, y: y / 0, torch.ones(2), [0, 1], **arguments)
    with pytest.raises(odeflow.SolveError, match="max_steps"):
        odeflow.solve(lambda t, y: -y, torch.ones(2), [0, 1], max_steps=1, **arguments)


def test_the_dropin_warns_of_a_step_that_is_too_long():
    with pytest.warns(UserWarning, match="too long"):
        dropin.odeint(lambda t, y: -50 * y, torch.ones(2), torch.tensor([0.0, 1.0]), method="rk4")
