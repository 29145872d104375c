"""A state that slides along a discontinuity is named at once, and nothing else is taken for one."""

import math

import pytest
import torch

import odeflow
import odeflow.torchdiffeq as dropin
from odeflow import Status
from tests.support import close, double


def friction(t, y, push=0.0):
    return torch.stack([y[..., 1], push - y[..., 1].sign()], -1)


SLIDING = {
    "dry friction": (friction, [0.0, 1]),
    "a push that friction barely holds": (lambda t, y: friction(t, y, 0.95), [0, 0.1]),
    "a thermostat": (lambda t, y: torch.where(y < 20, 5.0, 0.0) - 0.1 * y, [15.0, 18]),
    "a moving surface": (lambda t, y: -2 * (y - t.sin()).sign(), [1.0, 2]),
}


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(SLIDING, [torch.float32, torch.float64] * 2, strict=True))
)
def test_chatter_is_named_within_a_few_checks(name, dtype, backend):
    field, y0 = SLIDING[name]
    solution = odeflow.solve(
        field, torch.tensor([y0, y0], dtype=dtype), [0, 20], backend=backend, on_failure="status"
    )
    assert (solution.status == Status.CHATTER).all()
    assert (solution.stats.accepted + solution.stats.rejected <= 1500).all()


@pytest.mark.parametrize("options", [{"method": "rodas5"}, {"method": "adams"}, {"backend": "graph"}])
def test_no_method_is_advised_or_spared(options, monkeypatch):
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "aot_eager")
    with pytest.raises(odeflow.SolveError, match="chatters") as caught:
        odeflow.solve(friction, double([0, 1]), [0, 5], **options)
    assert caught.value.time == pytest.approx(1, abs=0.01) and "rodas5" not in str(caught.value)


def test_chatter_in_a_batch_on_one_clock():
    torch.manual_seed(0)
    with pytest.raises(odeflow.SolveError, match="chatters"):
        odeflow.solve(lambda t, y: torch.where(y < 1, 3.0, -2.0), torch.rand(200, 3), [0, 20], max_steps=2000)


def test_chatter_backward_in_time():
    with pytest.raises(odeflow.SolveError, match="chatters"):
        odeflow.solve(lambda t, y: y.sign(), double([1.0]), [0, -5])


@pytest.mark.parametrize("name", ["dry friction", "a thermostat"])
def test_the_drop_in_names_chatter(name):
    field, y0 = SLIDING[name]
    with pytest.raises(AssertionError, match=r"^underflow in dt.*chatters"):
        dropin.odeint(field, torch.tensor(y0), torch.tensor([0.0, 20]))


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_the_rows_that_do_not_stick_go_on(backend):
    options = {"per_sample": True, "on_failure": "status", "backend": backend}
    solution = odeflow.solve(friction, double([[0, 1], [0, 9]]), [0, 5], **options)
    assert solution.status.tolist() == [Status.CHATTER, Status.SUCCESS]
    close(solution.ys[-1, 1], [32.5, 4])


def test_chatter_that_the_tolerance_can_afford_gives_the_right_path():
    close(odeflow.solve(friction, double([0, 1]), [0, 2], rtol=1e-4, atol=1e-4).ys[-1], [0.5, 0], 2e-2)


@pytest.mark.parametrize(
    ("field", "end"),
    [
        (lambda t, y: (300 * t + 0 * y).sin().sign() - y, 20),  # Of t alone, it would be found ahead.
        (lambda t, y: torch.stack([y[:, 1], -y[:, 0].sign()], 1), 5000),
        (lambda t, y: torch.where((y / math.pi).sin() > 0, 1.0, 30.0) + 0 * y, 4000),
    ],
    ids=["a square wave", "an oscillator that crosses", "a state that slows down"],
)
def test_a_field_that_only_switches_often_is_no_chatter(field, end):
    options = {"backend": "native", "rtol": 1e-7, "max_steps": 200_000, "per_sample": True}
    solution = odeflow.solve(field, double([[1, 0.5], [2, 0.3]]), [0, end], **options)
    assert (solution.stats.accepted + solution.stats.rejected > 20_000).all()
