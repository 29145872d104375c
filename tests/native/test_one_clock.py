"""Rows that take the same steps, as the eager backend's do by default."""

import math

import pytest
import torch
from torch import nn

import odeflow
from odeflow import Status
from odeflow.backends.native import run
from tests.native.compare import agree, randn, results
from tests.support import close, double

LAYERS = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 3)).double()


def field(t, y):
    return LAYERS(y) * t.cos() + y * y / 100


@pytest.mark.parametrize("gradient", ["checkpoint", odeflow.Checkpoint(2), "adjoint"])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_steps_are_eagers(gradient, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        options = {"gradient": gradient, "jumps": odeflow.Jumps([0.4], randn(1, 203, 3))}
        solutions = agree(field, randn(203, 3), [0, 3], list(LAYERS.parameters()), 1e-8, **options)
    finally:
        torch.set_num_threads(before)
    ours, theirs = (
        [x.stats.nfe, *x.stats.accepted, *x.stats.rejected, *x.stats.backward_accepted] for x in solutions
    )
    assert ours == theirs


def test_rows_at_rest_shorten_the_steps_as_on_eager():
    native, eager = agree(
        lambda t, y: -y, torch.zeros(9, 2).double().requires_grad_(), [0, 5], tolerance=1e-7
    )
    assert native.stats.nfe == eager.stats.nfe


@pytest.mark.parametrize(("start", "status"), [(200, Status.STEP_UNDERFLOW), (math.nan, Status.BAD_START)])
def test_one_row_ends_the_solve_and_is_named(start, status):
    y0 = randn(203, 3).detach()
    y0[101] = start
    native, eager = agree(field, y0.requires_grad_(), [0, 0.1, 3], tolerance=1e-6, on_failure="status")
    assert native.status.tolist() == eager.status.tolist() == [status]
    with pytest.raises(odeflow.SolveError, match="in sample 101"):
        odeflow.solve(field, y0, [0, 3], backend="native")


def test_more_steps_than_there_was_room_for(monkeypatch):
    y0 = randn(203, 3)
    _, expected = results(field, y0, [0, 3], [y0], "native")
    monkeypatch.setattr(run, "_USUAL_STEPS", 1)
    for ours, theirs in zip(results(field, y0, [0, 3], [y0], "native")[1], expected, strict=True):
        assert torch.equal(ours, theirs)


def test_a_tolerance_for_each_member():
    def both(t, y):
        return [-y[0], 20 * t.mul(20).cos() + 0 * y[1]]

    native, eager = agree(both, [randn(5), randn(5)], [0, 1], rtol=[1e-6, 1.0], atol=[double(1e-8), 1.0])
    assert native.stats.nfe == eager.stats.nfe < 50
    close(native.ys[0][-1] / native.ys[0][0], math.exp(-1))
