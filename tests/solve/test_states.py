"""The forms that states, times and fields take."""

import collections
import math

import pytest
import torch

import odeflow
from tests.support import TIGHT, close, decay, double

E = math.exp(-1)


def test_nested_states_keep_their_structure():
    Pair = collections.namedtuple("Pair", "a b")
    y0 = {"x": Pair(double([[1, 2]]), double(3.0)), "v": [torch.ones(3)]}
    ys = odeflow.solve(
        lambda t, y: {"v": [-2 * y["v"][0]], "x": (-y["x"].a, -y["x"].b)}, y0, [0, 1], **TIGHT
    ).ys
    assert isinstance(ys["x"], Pair) and isinstance(ys["v"], list) and ys["v"][0].dtype == torch.float32
    close(ys["x"].a, [[[1, 2]], [[E, 2 * E]]])
    close(ys["x"].b, [3, 3 * E])
    close(ys["v"][0][-1], E**2)


def test_a_tolerance_per_leaf():
    def nfe(tolerance):
        y0 = (double([1.0]), double([1.0]))
        return odeflow.solve(
            lambda t, y: (-y[0], -9 * y[1]), y0, [0, 1], rtol=tolerance, atol=tolerance
        ).stats.nfe

    assert nfe((1e-9, 1e-2)) < nfe((1e-2, 1e-9)) == nfe(1e-9)


@pytest.mark.parametrize("t", [[0, 0, 0.5, 0.5, 1, 1], [2.0], [1, 1], [1, 0.5, 0.5, -1]])
def test_repeated_single_and_falling_times(t):
    close(odeflow.solve(decay, double(1.0), t, **TIGHT).ys, torch.exp(t[0] - double(t)))


@pytest.mark.parametrize("per_sample", [None, True])
def test_an_empty_batch(per_sample):
    solution = odeflow.solve(decay, torch.ones(0, 3), [0, 1], per_sample=per_sample)
    assert solution.ys.shape == (2, 0, 3) and not solution.status.any()


def test_integers_are_made_floating():
    ys = odeflow.solve(
        decay, torch.tensor(1), torch.tensor([0, 1]), args=(0.5,), method="rk4", step_size=0.1
    ).ys
    close(ys[-1], 0.606531)


def test_a_clock_per_sample_is_each_sample_alone():
    k, t = double([[1], [20], [3]]), double([[0, 1, 2], [0.5, 1.2, 1], [1, 1.2, 0]])
    together = odeflow.solve(lambda t, y: -k * y * t, torch.ones(3, 2).double(), t)
    for row in range(3):
        alone = odeflow.solve(
            lambda t, y, k: -k * y * t, torch.ones(1, 2).double(), t[:, row], args=(k[row],)
        )
        close(together.ys[:, row], alone.ys[:, 0], 1e-12)
        assert together.stats.accepted[row] == alone.stats.accepted


@pytest.mark.parametrize("tuple_state", [False, True])
def test_a_hard_row_does_not_hide_among_easy_ones(tuple_state):
    def error(frequencies):
        def field(t, y):
            x, v = y[:2] if tuple_state else y.split(1, 1)
            rates = (frequencies * v, -frequencies * x)
            return (*rates, -y[2]) if tuple_state else torch.cat(rates, 1)

        x, v = torch.ones_like(frequencies), torch.zeros_like(frequencies)
        y0 = (x, v, double(1.0)) if tuple_state else torch.cat([x, v], 1)
        ys = odeflow.solve(field, y0, [0, 1], rtol=1e-3, atol=1e-3).ys
        return abs((ys[0] if tuple_state else ys)[-1, 0, 0].item() - math.cos(30))

    assert error(double([[30]] + [[0.1]] * 999)) == pytest.approx(error(double([[30]])), rel=0.1)


def test_large_time_offsets():
    t = double([1.7e9, 1.7e9 + 10])
    ys = odeflow.solve(lambda s, y: torch.cos(s - t[0]).expand_as(y), torch.zeros(1), t).ys
    assert ys.dtype == torch.float32
    close(ys[-1], math.sin(10), 1e-4)
    with pytest.warns(odeflow.PrecisionWarning, match="float64"):
        odeflow.solve(decay, torch.ones(1), torch.tensor([1e6, 1e6 + 1]))


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.001}])
def test_half_precision_states_are_summed_in_float32(options):
    ys = odeflow.solve(decay, torch.ones(1, dtype=torch.bfloat16), [0, 1], **options).ys
    assert ys.dtype == torch.bfloat16
    close(ys[-1].float(), E, 4e-3)


def test_autocast_costs_no_more_steps():
    torch.manual_seed(0)
    net, y0 = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(64, 4)
    plain = odeflow.solve(lambda t, y: net(y), y0, [0, 0.4, 1])
    with torch.autocast("cpu", torch.bfloat16):
        lowered = odeflow.solve(lambda t, y: net(y), y0, [0, 0.4, 1])
    assert lowered.ys.dtype == torch.float32 and lowered.stats.nfe <= 1.5 * plain.stats.nfe
    close(lowered.ys, plain.ys, 2e-2)


@pytest.mark.parametrize("gradient", ["checkpoint", "adjoint", "backprop"])
@pytest.mark.parametrize("kind", ["writes into y", "reuses its output"])
def test_aliasing(kind, gradient):
    y0, k, buffer = double([1.0], grad=True), double(1.0, grad=True), double([0.0])
    field = (lambda t, y: y.neg_() * k) if kind == "writes into y" else (lambda t, y: buffer.copy_(-k * y))
    end = odeflow.solve(field, y0, [0, 1], gradient=gradient, **TIGHT).ys[-1]
    close(torch.cat([y0, end]), [1, E])
    close(torch.stack([x.sum() for x in torch.autograd.grad(end, [y0, k])]), [E, -E])


@pytest.mark.parametrize("t", [[0, 1], [1, 0]])
def test_the_field_is_called_only_inside_the_interval(t):
    seen = []

    def field(t, y):
        seen.append(t.item())
        return (1 - t).sqrt()

    close(odeflow.solve(field, double(0.0), t, **TIGHT).ys[-1].abs(), 2 / 3, 1e-5)
    assert min(seen) == 0 and max(seen) == 1


def test_a_trial_that_leaves_the_domain_is_only_rejected():
    controller = odeflow.Controller(first_step=1.9)
    solution = odeflow.solve(
        lambda t, y: -(y.sqrt() ** 3) * 8, double([1.0]), [0, 2], controller=controller, **TIGHT
    )
    close(solution.ys[-1], 1 / 81)
    assert solution.stats.rejected > 0


def test_zero_atol_with_entries_at_zero():
    ys = odeflow.solve(
        lambda t, y: torch.stack([-y[0], y[0], 0 * y[2]]), double([1, 0, 0]), [0, 1], atol=0
    ).ys
    close(ys[-1], [E, 1 - E, 0], 1e-5)


def test_float32_times_cost_no_extra_fixed_step():
    solution = odeflow.solve(decay, torch.ones(1), torch.tensor([0, 0.3]), method="euler", step_size=0.1)
    assert solution.stats.accepted == 3


def test_a_block_augments_and_reports():
    block = odeflow.nn.ODEBlock(lambda t, y, k: 1 - k * y, augment=2, backend="eager", **TIGHT)
    out = block(torch.ones(3, 1, 2, 2).double(), 1.0)
    close(out[:, :1], 1)
    close(out[:, 1:], 1 - E)
    assert out.shape == (3, 3, 2, 2) and block.stats.nfe > 0 and block.backend == "eager"
