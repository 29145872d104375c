"""What a kernel cannot hold: large integers, large fields. And the memory that it asks for."""

import tracemalloc

import pytest
import torch
from torch import nn

import odeflow
from odeflow.backends.native.runtime.kernel import CpuKernel
from tests.native.compare import one_step, randn
from tests.support import close

START = torch.full((4, 1), 1_700_000_030)


def ticks(t, y):
    return (60 * t + 0 * y).long()


TOO_LARGE = {
    "a sum": lambda t, y: ticks(t, y) + 1_700_000_000 >= START,
    "a product": lambda t, y: ticks(t, y) * 1_000_003 % 2,
    "a comparison": lambda t, y: ticks(t, y) * 2**24 == 2**24 + 1,
    "a reduction": lambda t, y: (ticks(t, y) * 100_001).expand(-1, 7).sum(1, keepdim=True) % 2,
    "a byte that wraps": lambda t, y: ticks(t, y).to(torch.uint8) * 5 > 100,
    "a narrowing cast": lambda t, y: (ticks(t, y) * 5).to(torch.int8) > 0,
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_integers_that_a_kernel_cannot_hold(name):
    def solved(backend):
        field = lambda t, y: TOO_LARGE[name](t, y).to(y.dtype)  # noqa: E731
        return odeflow.solve(
            field, torch.zeros(4, 1), [0, 1], method="euler", step_size=1 / 64, backend=backend
        )

    assert torch.equal(solved("auto").ys, solved("eager").ys)
    assert "integer" in solved("auto").backend_reason
    with pytest.raises(odeflow.BackendError, match="integer"):
        solved("native")


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 70_000), (torch.float64, 1_700_000_000)])
def test_integers_that_it_can(dtype, offset):
    def field(t, y):
        n = (40 * y + t).long()
        counts = (y > 0).sum(1, keepdim=True) + (n > 2).cumsum(1)
        return y / 1e4 * ((n + offset) * 3 % 7 + n**2 - n.abs().amax(1, keepdim=True) + counts + n.int() * -2)

    one_step(field, randn(9, 3, dtype=dtype), tolerance=1e-6)


@pytest.mark.parametrize("rows", [1, 5])
def test_running_sums_along_each_dimension(rows):
    def field(t, y):
        return (
            y.cumsum(1) * y.cumsum(-1).sin()
            + y.transpose(0, 1).cumsum(0).transpose(0, 1)
            + y[:, :1].cumsum(1)
        )

    one_step(field, randn(rows, 3, 4))
    with pytest.raises(odeflow.BackendError, match=r"mixes rows \(cumsum\)"):
        odeflow.solve(lambda t, y: y.cumsum(0), torch.ones(4, 3), [0, 1], backend="native", per_sample=True)


def allocated(call):
    """The most bytes that NumPy held at once, and all that PyTorch handed out."""
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def test_a_wide_running_sum_takes_little_memory():
    def solved(width):
        return odeflow.solve(
            lambda t, y: y.cumsum(1) / y.shape[1], torch.ones(4, width), [0, 1], backend="native"
        )

    solved(3)
    assert allocated(lambda: solved(5000)) < 50e6
    close(solved(5000).ys[-1, 0, -1], 2.2796, 1e-3)  # I₀(2), in the limit


@pytest.mark.parametrize("name", ["pairs", "a product of views", "a weight"])
def test_a_field_that_is_too_large_is_refused_for_the_memory_of_one_call(name):
    width = 2100
    layer = nn.Linear(width, width)
    field = {
        "pairs": lambda t, y: (y[:, :, None] - y[:, None]).sin().mean(2),
        "a product of views": lambda t, y: (y[:, :, None].expand(-1, -1, width) @ y[:, :, None])[..., 0],
        "a weight": lambda t, y: layer(y),
    }[name]

    def refused():
        with pytest.raises(odeflow.BackendError, match="too large"):
            odeflow.solve(field, y0, [0, 1], backend="native")

    y0 = torch.ones(4, width)
    assert allocated(refused) < 100e6 + allocated(lambda: field(0, y0))


@pytest.mark.parametrize(
    ("options", "most"), [({"step_size": 0.2}, 8), ({}, 64), ({"step_size": 0.005}, 203)]
)
def test_backprop_makes_room_for_the_steps_it_takes(options, most, monkeypatch):
    budgets, tape_bytes = [], CpuKernel.tape_bytes
    monkeypatch.setattr(
        CpuKernel, "tape_bytes", lambda *given: (budgets.append(given[2]), tape_bytes(*given))[1]
    )
    y0 = randn(4, 2)
    solution = odeflow.solve(lambda t, y: -y, y0, [0, 1], gradient="backprop", backend="native", **options)
    solution.ys[-1].sum().backward()
    assert budgets[-1] <= most
    assert solution.stats.backward_nfe <= solution.stats.nfe  # No step was computed a third time.


def test_auto_builds_no_kernel_that_would_lose(compilations):
    links = torch.rand(1500, 1500) / 1500
    solution = odeflow.solve(lambda t, y: links @ y.tanh(), torch.ones(1500, 16), [0, 1])
    assert solution.backend == "eager" and "too large" in solution.backend_reason and not compilations
