"""Fields that jump at a comparison on t or y, or that have a narrow bump in t."""

import math

import pytest
import torch

import odeflow
from tests.support import close, double

exp = torch.exp


def holds(route, field, y0, end, exact, p, tolerance=2e-4):
    """The last state, and its gradient by `p`, are those of the closed form."""
    p = double(p, grad=True)
    found = route(lambda t, y: field(t, y, p), y0(p) if callable(y0) else double(y0), [0, end])[-1].sum()
    close(found, exact(p), tolerance)
    close(*(torch.autograd.grad(value, p)[0] for value in (found, exact(p))), tolerance)


def test_a_heater_that_goes_off_at_a_learned_time(route):
    def field(t, y, p):
        return torch.where(t < p[0], p[1], 0) - y / 2

    def exact(p):
        return math.exp(-1.5) + 2 * p[1] * (exp((p[0] - 3) / 2) - math.exp(-1.5))

    holds(route, field, [1], 3, exact, [1.2, 2])


def test_two_tanks_that_fill_at_the_same_moment(route):
    def field(t, y, p):
        return torch.where(y < 1, p[2:], 0.25)

    holds(route, field, lambda p: p[:2], 2, lambda p: (1.5 - (1 - p[:2]) / p[2:] / 4).sum(), [0.2, 0.2, 2, 2])


def test_pieces_whose_rates_start_equal(route):
    def field(t, y, p):
        return -p[t.long().clamp(max=3)] * y

    holds(route, field, [1], 4, lambda p: exp(-p.sum()), [0.3] * 4)


def test_a_branch_in_python(route):
    def field(t, y, p):
        return -p[1] * y if y[0] > p[0] else -y

    holds(route, field, [2], 2, lambda p: p[0] * exp((2 / p[0]).log() / p[1] - 2), [1, 0.7])


def test_a_staircase_in_the_state(route):
    def field(t, y, p):
        return p / (1 + y.floor())

    holds(route, field, [0], 2, lambda p: 2 + (2 * p[0] - 3) / 3, [2])


def test_a_dose_every_day_of_a_learned_length(route):
    def field(t, y, p):
        return p[0] * t * (t % p[1] < 0.01) + 0 * y

    holds(route, field, [0], 50, lambda p: p[0] * (0.03 * p[1] + 1.5e-4), [3, 24])


def test_a_search_among_learned_times():
    def field(t, y, p):
        return -p[2:][torch.searchsorted(p[:2], t)] * y

    def exact(p):
        return exp(-p[2] * p[0] - p[3] * (p[1] - p[0]) - p[4] * (3 - p[1]))

    holds(lambda *given: odeflow.solve(*given).ys, field, [1], 3, exact, [1.1, 2.2, 0.3, 0.9, 0.1])


def infusion(t):
    return 2000.0 * ((t - 12.005).abs() < 0.005)


def bump(t):
    return 20 * exp(-(((t - 12.005) / 0.01) ** 2)) / (0.01 * math.pi**0.5)


def edges(t):
    return 200 * (torch.sigmoid(400 * (t - 11.955)) - torch.sigmoid(400 * (t - 12.055)))


@pytest.mark.parametrize("pulse", [infusion, bump, edges])
@pytest.mark.parametrize("amount", [0, 1])
def test_a_short_pulse_is_not_stepped_over(backend, pulse, amount):
    def route(*given):
        return odeflow.solve(*given, backend=backend).ys

    holds(
        route,
        lambda t, y, p: p * pulse(t) - y / 10,
        [0],
        24,
        lambda p: 20 * p[0] * math.exp(-1.1995),
        [amount],
    )


def pulses(t, y):
    return ((300 * t).sin() > 0.9) + 0 * y


@pytest.mark.parametrize("end", [20, 30, 43, 250])
def test_more_pulses_than_the_first_scan_can_see(end):
    periods = 2 * math.pi * torch.arange(12_000, dtype=torch.float64)
    phases = math.asin(0.9), math.pi - math.asin(0.9)
    on, off = (((periods + phase) / 300).clamp(max=end) for phase in phases)
    close(odeflow.solve(pulses, double([0]), [0, end]).ys[-1], (off - on).sum(), 1e-3)


def test_more_pulses_than_steps_fail():
    solution = odeflow.solve(pulses, double([0]), [0, 2000], on_failure="status")
    assert solution.status == odeflow.Status.MAX_STEPS


def test_an_infusion_at_another_time_in_each_row(backend):
    starts = double([[3], [11], [19.5]])

    def field(t, y):
        return ((t >= starts) & (t < starts + 0.1)) * 10.0 + 0 * y

    solution = odeflow.solve(field, double([[0]] * 3), [0, 24], per_sample=True, backend=backend)
    close(solution.ys[-1], 1, 1e-12)
    assert solution.stats.rejected.sum() == 0


def test_a_field_that_cannot_be_traced_lands_on_the_way():
    times = []

    def field(t, y):
        times.append(t)
        return 20.0 * ((t >= 12) & (t < 12.5)) + 0 * y

    solution = odeflow.solve(field, double([0]), [0, 24])
    close(solution.ys[-1], 10, 1e-4)
    assert solution.stats.nfe == len(times)


def test_a_narrow_band_of_the_state_and_backward_in_time(backend):
    def field(t, y):
        return 0.95 * ((y > 1) & (y < 1.01)) - 1

    close(odeflow.solve(field, double([0]), [4, 0], backend=backend).ys[-1], 3.81, 1e-3)


@pytest.mark.parametrize(("level", "rate"), [(20, 1), (300, 0.1), (1000, 1), (-1e5, 10)])
def test_a_slow_state_in_float32_does_not_freeze_a_rounding_before_a_switch(route, level, rate):
    y0 = torch.tensor([[level - rate / 2, 0], [level - rate / 4, 1]], requires_grad=True)

    def field(t, y):
        return torch.stack([rate * (1.0 + (y[:, 0] > level)), 1 + 0 * y[:, 1]], 1)

    end = route(field, y0, [0, 1])[-1, :, 0]
    close((end.double() - level) / rate, [1, 1.5], 5e-2)
    close(torch.autograd.grad(end.sum(), y0)[0], [[2, 0]] * 2, 1e-4)


@pytest.mark.parametrize("y0", [[[299.95]], [[290], [299.95]]])
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_jump_that_float32_cannot_cross_within_the_tolerance_fails(backend, per_sample, y0):
    def field(t, y):
        return torch.where(y < 300, 0.1, 100.0)

    options = {"backend": backend, "per_sample": per_sample, "rtol": 1e-7, "atol": 1e-9}
    with pytest.raises(odeflow.SolveError, match="use float64"):
        odeflow.solve(field, torch.tensor(y0), [0, 1], **options)
    close(odeflow.solve(field, double([[299.95]]), [0, 1], **options).ys[-1], 350, 1e-4)


def test_a_state_that_comes_to_rest_on_a_switch_beside_a_lively_one(backend):
    def field(t, y):
        return torch.stack([torch.where(y[0] < 1, 1 - y[0], 0), y[2], 5 * (1 - y[1] ** 2) * y[2] - y[1]])

    ys = odeflow.solve(field, torch.tensor([0.999, 2, 0]), [0, 60], rtol=1e-7, backend=backend).ys
    close(ys[-1, 0], 1, 1e-5)


def test_a_switch_that_is_also_a_stop_counts_once(backend):
    off = double(1.2, grad=True)
    for stops in (off[None], [1.2]):
        end = odeflow.solve(
            lambda t, y: 2.0 * (t < off) + 0 * y, double([0]), [0, 3], stops=stops, backend=backend
        )
        close(torch.autograd.grad(end.ys[-1], off)[0], 2)


def test_a_kink_that_is_written_with_where_costs_no_steps(backend):
    torch.manual_seed(0)
    inner, outer, y0 = torch.randn(3, 16), torch.randn(16, 3) / 4, torch.randn(10, 3)

    def steps(activation):
        stats = odeflow.solve(lambda t, y: activation(y @ inner) @ outer, y0, [0, 2], backend=backend).stats
        return stats.accepted + stats.rejected

    written = steps(lambda z: torch.where(z > 0, z, 0.1 * z))
    assert written <= 1.1 * steps(lambda z: torch.nn.functional.leaky_relu(z, 0.1))


def test_an_interpolated_table_needs_no_stops():
    times = torch.linspace(0, 1, 1001, dtype=torch.float64)

    def field(t, y):
        right = torch.searchsorted(times, t).clamp(1, 1000)
        return torch.lerp(times[right - 1], times[right], 1000 * (t - times[right - 1])) - y

    assert odeflow.solve(field, double([1]), [0, 1], backend="eager").stats.accepted < 10


def test_fixed_steps_keep_their_own_gradient(backend):
    off = double(1.2, grad=True)
    ys = odeflow.solve(
        lambda t, y: 1.0 * (t < off) - off * y,
        double([1]),
        [0, 2],
        method="euler",
        step_size=1,
        backend=backend,
    ).ys
    close(torch.autograd.grad(ys[-1], off)[0], 2 * 1.2 - 3)


def test_a_state_that_slides_has_no_gradient(backend):
    level = double(1, grad=True)
    end = odeflow.solve(lambda t, y: 2.0 * (y < level) - y / 2, double([0]), [0, 0.6], backend=backend).ys[-1]
    with pytest.raises(odeflow.GradientError, match="slides along"):
        end.backward()


def test_a_second_derivative_across_a_switch_raises(backend):
    off = double(1.2, grad=True)
    end = odeflow.solve(lambda t, y: 2.0 * (t < off) - y, double([0]), [0, 3], backend=backend).ys[-1]
    (first,) = torch.autograd.grad(end, off, create_graph=True)
    close(first, 2 * math.exp(-1.8), 1e-4)
    with pytest.raises(odeflow.GradientError, match="only first derivatives"):
        first.backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_under_a_transform(transform):
    def end(off):
        return odeflow.solve(lambda t, y: 2.0 * (t < off) - y, double([0]), [0, 3]).ys[-1, 0]

    close(transform(end)(double(1.2)), 2 * math.exp(-1.8), 1e-4)
