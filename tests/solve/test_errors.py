"""Bad input and failed solves name the cause and the remedy."""

import math
import pickle

import pytest
import torch

import odeflow
from odeflow import Event, Jumps, Status
from tests.support import TIGHT, close, decay, double


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"field": lambda t, y: y[0]}, r"shape \(3,\), but y0 has \(2, 3\)"),
        ({"field": lambda t, y: y * 1j}, "complex, but y0 is real"),
        ({"field": lambda t, y: None}, "NoneType"),
        ({"field": lambda t, y: y[::-1], "y0": (torch.ones(2), torch.ones(3))}, "y0's order"),
        ({"field": lambda t, y: y[0], "y0": (torch.ones(2), torch.ones(3))}, "same structure"),
        ({"field": torch.ones(1)}, "function or module"),
        ({"y0": [1.0, 2.0]}, "torch.as_tensor"),
        ({"t": [0, 2, 1]}, r"turns back at t\[2\]"),
        ({"t": [[0, 0], [1, 1], [2, 0.5]]}, r"turns back at t\[2, 1\]"),
        ({"t": [0, math.nan]}, r"t\[1\] is not finite"),
        ({"t": [0, math.inf]}, "not finite"),
        ({"t": []}, "empty"),
        ({"t": "soon"}, "not an array of numbers"),
        ({"t": torch.zeros(2, 5)}, "5 columns, but y0 has 2 rows"),
        ({"t": torch.zeros(2, 2), "per_sample": False}, "one clock"),
        ({"y0": torch.tensor(1.0), "per_sample": True}, "batch dimension"),
        ({"method": "rk45"}, "Unknown method.*tsit5"),
        ({"method": "rk4"}, "step_size"),
        ({"step_size": -0.1}, "positive"),
        ({"max_steps": 0}, "at least one"),
        ({"rtol": -1e-3}, "not negative"),
        ({"atol": torch.ones(7)}, "broadcasts"),
        ({"gradient": "magic"}, "checkpoint, adjoint, backprop"),
        ({"backend": "tpu"}, "eager, native, graph, auto"),
        ({"on_failure": "ignore"}, "status"),
        ({"args": torch.ones(2)}, "tuple"),
        ({"events": [lambda t, y: y]}, "odeflow.Event"),
        ({"events": [Event(lambda t, y: y[:, 0])]}, "per_sample=True"),
        ({"jumps": Jumps([0.5], torch.ones(2, 2, 3))}, r"Give \(1, 2, 3\)"),
        ({"running_cost": lambda t, y: y.sum(), "per_sample": True}, "row for each"),
        ({"field": lambda t, y: torch.nn.functional.dropout(y)}, "random.*step_size"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(odeflow.InputError, match=message):
        odeflow.solve(**{"field": decay, "y0": torch.ones(2, 3), "t": [0, 1], **changes})


def test_tolerances_out_of_reach_warn_and_stay_cheap():
    with pytest.warns(odeflow.PrecisionWarning, match="float64"):
        solution = odeflow.solve(decay, torch.ones(1), [0, 1], rtol=1e-12, atol=1e-12)
    assert solution.stats.nfe < 100


def robertson(t, y):
    decomposed, joined = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return torch.stack([-decomposed, decomposed - joined, joined])


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize(
    ("field", "y0", "options", "status", "time"),
    [
        (decay, [1, math.nan], {}, Status.BAD_START, 0),
        (lambda t, y: y.log(), [1, -1], {}, Status.NOT_FINITE, 0),
        (lambda t, y: (double([3, 1]) - t).sqrt(), [0, 0], {}, Status.NOT_FINITE, 1),
        (lambda t, y: y**2, [0.1, 1], {}, Status.STEP_UNDERFLOW, 1),
        (
            lambda t, y: (y - 1).sqrt() * -1,
            [9, 1.01],
            {"method": "euler", "step_size": 0.5},
            Status.NOT_FINITE,
            0.5,
        ),
    ],
)
def test_a_failure_names_its_cause_time_and_sample(field, y0, options, status, time, per_sample):
    with pytest.raises(odeflow.SolveError, match="in sample 1") as caught:
        odeflow.solve(field, double(y0), [0, 2], per_sample=per_sample, **options)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.sample) == (status, 1) and error.time == pytest.approx(time, abs=1e-3)


def test_max_steps():
    with pytest.raises(odeflow.SolveError, match="max_steps"):
        odeflow.solve(decay, double([1.0]), [0, 1], step_size=0.1, max_steps=9)
    assert odeflow.solve(decay, double([1.0]), [0, 1], step_size=0.1, max_steps=10).status == 0


@pytest.mark.parametrize("method", ["tsit5", "dopri5", "bosh3", "heun"])
def test_an_explicit_method_notices_stiffness(method):
    solution = odeflow.solve(
        robertson, double([1, 0, 0]), [0, 40], method=method, on_failure="status", **TIGHT
    )
    assert solution.status == Status.STIFF and solution.stats.nfe < 15_000
    with pytest.raises(odeflow.SolveError, match=r"stiff.*rodas5"):
        odeflow.solve(decay, double([1.0]), [0, 1], args=(1e6,), method=method)


def test_many_steps_alone_are_not_stiffness():
    solution = odeflow.solve(
        lambda t, y: y.flip(0) * double([1, -1]),
        double([1, 0]),
        [0, 700],
        rtol=1e-3,
        atol=1e-3,
        max_steps=2000,
    )
    assert solution.stats.accepted > 500


@pytest.mark.parametrize("gradient", ["checkpoint", odeflow.Checkpoint(4, memory=0), "adjoint", "backprop"])
@pytest.mark.parametrize("bad", [1.0, math.nan])
def test_one_failed_sample_leaves_the_others_intact(gradient, bad):
    y0, w = double([0.1, bad], grad=True), double(1.0, grad=True)
    solution = odeflow.solve(
        lambda t, y: w * y**2,
        y0,
        [0, 0.5, 1.5],
        per_sample=True,
        on_failure="status",
        gradient=gradient,
        atol=1e-9,
    )
    assert solution.status[0] == 0 and solution.status[1] != 0
    close(solution.ys[1:], [[0.1 / 0.95, 2 * bad], [0.1 / 0.85, math.nan]], 1e-4)
    solution.ys[-1, 0].backward()
    close(y0.grad, [1 / 0.85**2, 0], 1e-4)
    close(w.grad, 0.015 / 0.85**2, 1e-4)
