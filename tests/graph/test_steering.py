"""The controller that runs on the device, here made to run on the CPU."""

import pytest
import torch

import odeflow
from odeflow.backends import steering
from tests.support import close, double


@pytest.fixture
def uploads(monkeypatch):
    """Turns steering on, and lists the attempts that the host had to plan itself."""
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "aot_eager")
    monkeypatch.setattr(steering, "is_asynchronous", lambda device: True)
    launch, steered, planned = steering.SteeredStepper._launch, [], []

    def noted(self, course, start):
        if not any(course is own for own in steered):
            planned.append(course)
        result = launch(self, course, start)
        steered.append(result.course)
        return result

    monkeypatch.setattr(steering.SteeredStepper, "_launch", noted)
    return planned


def forced(t, y, gain):
    return gain * (3 * t).cos() * y.flip(1) - y**3


def both(y0, t, field=forced, **options):
    """The graph backend's solution, after checking it against the eager one's."""
    solutions, results = [], []
    for backend in ("graph", "eager"):
        gain = double(2.0, grad=True)
        solution = odeflow.solve(field, y0, t, args=(gain,), method="bosh3", backend=backend, **options)
        stats, loss = solution.stats, solution.ys.nan_to_num().sum()
        results.append([solution.ys, *torch.autograd.grad(loss, gain), stats.accepted, stats.rejected])
        solutions.append(solution)
    for ours, reference in zip(*results, strict=True):
        close(ours, reference, 1e-9)
    return solutions


@pytest.mark.parametrize(
    ("t", "options"),
    [
        ([0, 1, 4], {}),
        ([1, 0.95, 0.9], {"controller": odeflow.Controller(first_step=0.1)}),
        ([0, 4], {"per_sample": True, "gradient": odeflow.Checkpoint(3)}),
        (
            [0, 4],
            {"controller": odeflow.Controller(proportional=0.4, integral=0.3, first_step=1, max_step=0.5)},
        ),
    ],
)
def test_the_device_takes_eager_s_steps_by_itself(uploads, t, options):
    ours, eager = both(double([[1.0, 2.0], [0.3, -0.8]]), t, rtol=1e-4, atol=1e-4, **options)
    assert ours.stats.rejected.any() and ours.stats.nfe == eager.stats.nfe
    assert 1 <= len(uploads) <= 2 < ours.stats.accepted.max()  # The first, and the retry of a last step.


def test_a_guard_overrules_the_device(uploads):
    ours, eager = both(double([[0.0, 0.0], [0.0, 0.0]]), [0, 1], rtol=1e-4, atol=1e-4)
    assert len(uploads) > 2 and ours.stats.nfe <= eager.stats.nfe + 6


def test_a_failed_clock_leaves_the_others_right(uploads):
    y0, options = (
        double([[0.1, 0.1], [1.0, 1.0]]),
        {"per_sample": True, "on_failure": "status", "max_steps": 15},
    )
    ours, _ = both(y0, [0, 1], lambda t, y, gain: gain * y**2, rtol=1e-3, **options)
    assert ours.status.tolist() == [0, odeflow.Status.MAX_STEPS]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_takes_eager_s_steps():
    both(double([[1.0, 2.0], [0.3, -0.8]]).cuda(), [0, 1, 4], rtol=1e-4, atol=1e-4)
