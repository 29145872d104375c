"""The kernel's solver: its steps, stops, failures and reverse pass."""

import math
import signal
import threading

import pytest
import torch

import odeflow
from odeflow import Status
from tests.native.compare import agree, randn, results
from tests.support import TIGHT, close, double


def pendulum(t, y, k):
    return torch.stack([y[:, 1], torch.cos(3 * t).reshape(-1) - k[:, 0] * y[:, 0].sin()], 1)


def swinging(rows):
    """y0 and each row's own stiffness, over a range that gives the rows very different steps."""
    return randn(rows, 2), torch.logspace(0, 2, rows, dtype=torch.float64)[:, None].requires_grad_()


def native(*args, **options):
    return odeflow.solve(*args, backend="native", **options)


@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4", "tsit5"])
def test_fixed_steps_match_eager(method):
    (y0, k), t = swinging(11), double([0.1, 0.1, 0.33, 0.4, 1.0, 1.0], grad=True)
    ours, theirs = agree(pendulum, y0, t, [t, k], args=(k,), method=method, step_size=0.1, per_sample=True)
    assert torch.equal(ours.stats.accepted, theirs.stats.accepted)
    assert ours.stats.nfe == theirs.stats.nfe


@pytest.mark.parametrize(
    "controller",
    [
        odeflow.Controller(),
        odeflow.Controller(proportional=0.4, integral=0.3, safety=0.8),
        odeflow.Controller(first_step=1.0, max_step=0.2, min_factor=0.5, max_factor=2),
    ],
)
def test_adaptive_steps_are_eagers(controller):
    (y0, k), t = swinging(11), double([0, 0.7, 2], grad=True)
    options = {"args": (k,), "per_sample": True, "controller": controller}
    ours, theirs = agree(pendulum, y0, t, [t, k], 1e-7, **options)
    assert theirs.stats.rejected.sum() > 0 or controller.proportional
    assert torch.equal(ours.stats.accepted, theirs.stats.accepted)
    assert torch.equal(ours.stats.rejected, theirs.stats.rejected)


@pytest.mark.parametrize("step_size", [None, 0.13])
@pytest.mark.parametrize("columns", [(), (9,)])
def test_stops_and_jumps_in_both_directions(step_size, columns):
    (y0, k), deltas = swinging(9), randn(5, 9, 2)
    t = torch.rand(5, 9, dtype=torch.float64).sort(0).values
    t[-1], t[:, ::2] = t[-2], t[:, ::2].flip(0)
    t[:, 3] = 0.5
    stops, times = torch.rand(2, *columns, dtype=torch.float64), torch.rand(5, *columns, dtype=torch.float64)
    if columns:
        times[0], times[1, :5], times[2, 5:], times[3, 1], stops[0] = (
            t[0],
            t[2, :5],
            t[-1, 5:],
            math.nan,
            times[4],
        )
    wrt = [x.requires_grad_() for x in (t, stops, times, deltas, k)]
    options = {"args": (k,), "stops": stops, "jumps": odeflow.Jumps(times, deltas), "step_size": step_size}
    agree(pendulum, y0, t, wrt, 1e-7, **options)


@pytest.mark.parametrize("t", [[0, 10], [10, 0]])
def test_a_declared_discontinuity(t):
    w = double(1.0, grad=True)

    def pulse(t, y):
        return torch.where((t >= 5) & (t < 5.1), 10 * w, 0).expand_as(y)

    end = native(pulse, double([0.0]), t, stops=[5, 5.1], **TIGHT).ys[-1]
    close(torch.autograd.grad(end, w)[0], math.copysign(1, t[1] - t[0]), 1e-9)


@pytest.mark.parametrize("states", [2, 3, 10])
def test_few_states_give_the_same_gradient_every_time(states):
    (y0, k), t = swinging(11), double([0, 1, 4])
    options = {"args": (k,), "per_sample": True, "stops": [2.5]}
    every, expected = results(pendulum, y0, t, [y0, k], "native", gradient="backprop", **options)
    few, actual = results(pendulum, y0, t, [y0, k], "native", gradient=odeflow.Checkpoint(states), **options)
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))
    assert few.stats.backward_nfe > 1.5 * every.stats.backward_nfe
    loss = native(pendulum, y0, t, gradient=odeflow.Checkpoint(states), **options).ys.sum()
    assert torch.equal(*(torch.autograd.grad(loss, k, retain_graph=True)[0] for _ in range(2)))


def test_rows_regrouped_for_the_reverse_pass_keep_their_gradients():
    net = torch.nn.Sequential(torch.nn.Linear(2, 40), torch.nn.Tanh(), torch.nn.Linear(40, 2)).double()
    y0, k = swinging(300)
    y0.data[3], y0.data[5] = math.nan, 0
    t, deltas = (2 * torch.rand(3, 300).double()).sort(0).values.requires_grad_(), randn(1, 300, 2)
    t.data[-1, -1] = 20  # Too many steps for the tape, so the last rows are not regrouped.
    options = {"args": (k,), "jumps": odeflow.Jumps([1.0], deltas), "on_failure": "status"}
    options["controller"] = odeflow.Controller(first_step=0.5)

    def field(t, y, k):
        return pendulum(t, y, k) + 0.1 * net(y)

    wrt = [y0, t, k, deltas, *net.parameters()]
    (regrouped, actual), (_, expected) = (
        results(field, y0, t, wrt, "native", gradient=odeflow.Checkpoint(states), **options)
        for states in (200, 2)
    )
    attempts = regrouped.stats.accepted + regrouped.stats.rejected
    assert attempts[:256].max() < 200 < attempts[-1]
    assert regrouped.stats.rejected[:256].sum() > 100
    for ours, theirs in zip(actual, expected, strict=True):
        close(ours, theirs, 1e-10)


def test_recomputation_is_binomial():
    y0, k = swinging(3)
    solution = native(pendulum, y0, [0, 2], args=(k,), per_sample=True, step_size=1e-4)
    solution.ys.sum().backward()
    # 20,000 steps are fewer than C(64 + 3, 3), so none is repeated more than three times.
    assert solution.stats.accepted.tolist() == [20_000] * 3
    assert solution.stats.backward_nfe < 4 * solution.stats.nfe


@pytest.mark.parametrize("step_size", [None, 0.1])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(step_size):
    y0, k = swinging(403)
    y0.data[7] = math.nan
    t, jumps = (
        torch.rand(4, 403).double().sort(0).values,
        odeflow.Jumps(torch.rand(2, 403), double([[1.0]] * 2)),
    )
    options = {"on_failure": "status", "step_size": step_size}
    weights = randn(2, 50)

    def field(t, y, k):  # Large enough for lanes to take up new rows as they finish.
        return pendulum(t, y, k) + 0.01 * (y @ weights).tanh() @ weights.T

    before = torch.get_num_threads()
    try:
        with torch.no_grad():
            solutions = []
            for threads in (1, 3):
                torch.set_num_threads(threads)
                solutions.append(native(field, y0, t, args=(k,), jumps=jumps, **options))
            few = odeflow.Jumps(jumps.times[:, -5:], jumps.deltas)
            alone = native(field, y0[-5:], t[:, -5:], args=(k[-5:],), jumps=few, **options)
    finally:
        torch.set_num_threads(before)
    for solution in solutions:
        assert solution.status.nonzero().tolist() == [[7]]
        close(solution.ys, solutions[0].ys, 0)
        close(solution.ys[:, -5:], alone.ys, 0)


def test_gradients_on_several_threads_repeat_exactly():
    layer, y0 = torch.nn.Linear(6, 6), torch.randn(200, 6)

    def gradient(threads):
        torch.set_num_threads(threads)
        return results(lambda t, y: layer(y).tanh(), y0, [0, 2], [layer.weight], "native")[1][-1]

    before = torch.get_num_threads()
    try:
        one, three, again = gradient(1), gradient(3), gradient(3)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(three, again)
    close(three, one, 1e-4)


def test_failed_rows_leave_the_others_alone():
    layer = torch.nn.Linear(5, 5).double()
    y0 = double([0.1, 1, math.nan, 0.2, -1])[:, None].repeat(1, 5).requires_grad_()

    def field(t, y):
        return y * y + 0.01 * layer((y + 0.5).sqrt()).tanh()

    solution = native(field, y0, [0, 0.5, 1.5], on_failure="status", per_sample=True, **TIGHT)
    assert solution.status.tolist() == [0, Status.STEP_UNDERFLOW, Status.BAD_START, 0, Status.NOT_FINITE]
    assert solution.ys[:, 1, 0].isnan().tolist() == [False, False, True]
    healthy = native(field, y0[[0, 3]], [0, 0.5, 1.5], per_sample=True, **TIGHT)
    wrt = [y0, *layer.parameters()]
    pairs = zip(
        *(torch.autograd.grad(ys.sum(), wrt) for ys in (solution.ys[:, [0, 3]], healthy.ys)), strict=True
    )
    for actual, expected in pairs:
        close(actual, expected, 1e-12)
    with pytest.raises(odeflow.SolveError, match=r"t = (0\.99|1\.0)\d* in sample 1"):
        native(field, y0[:2], [0, 1.5])
    with pytest.raises(odeflow.SolveError, match="max_steps"):
        native(field, y0[:2], [0, 0.9], max_steps=3)


def test_a_trial_outside_the_domain_is_rejected_and_spoils_no_gradient():
    k, y0 = double(1.0, grad=True), double([[1.0], [0.9]])
    controller = odeflow.Controller(first_step=1.8)
    solution = native(lambda t, y: -k * y.sqrt(), y0, [0, 1.8], controller=controller, **TIGHT)
    assert (solution.stats.rejected > 0).all()
    close(solution.ys[-1], (y0.sqrt() - 0.9) ** 2)
    close(torch.autograd.grad(solution.ys[-1].sum(), k)[0], (-1.8 * (y0.sqrt() - 0.9)).sum(), 1e-5)


def test_the_field_is_not_called_outside_the_interval():
    close(
        native(lambda t, y: (1 - t).sqrt().expand_as(y), double([0.0]), [0, 1], **TIGHT).ys[-1], 2 / 3, 1e-5
    )


def test_a_stiff_problem_is_named():
    def robertson(t, y):
        slow, fast = 1e4 * y[1] * y[2] - 0.04 * y[0], 3e7 * y[1] ** 2
        return torch.stack([slow, -slow - fast, fast])

    with pytest.raises(odeflow.SolveError, match="stiff") as caught:
        native(robertson, double([1, 0, 0]), [0, 40])
    assert caught.value.status == Status.STIFF


def test_steps_suit_the_sensitivity_of_a_state_at_rest():
    y0 = double([[0.0, 0.0], [0.0, 1.0]], grad=True)
    ours, theirs = agree(
        lambda t, y: y * double([-1, -0.01]), y0, [0, 10], tolerance=1e-7, per_sample=True, **TIGHT
    )
    assert torch.equal(ours.stats.accepted, theirs.stats.accepted)
    end = native(lambda t, y: y * double([-1, -0.01]), y0, [0, 10], **TIGHT).ys[-1]
    close(torch.autograd.grad(end.sum(), y0)[0][:, 0] / math.exp(-10), 1, 1e-3)


def test_a_float32_state_keeps_time_far_from_zero():
    solution = native(
        lambda t, y: torch.ones_like(y), torch.zeros(2, 1), [1.7e9, 1.7e9 + 10], step_size=0.125
    )
    assert solution.stats.accepted.tolist() == [80]
    close(solution.ys[-1], 10)


def test_states_of_every_shape():
    def lorenz(t, y):
        return torch.stack([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])

    def spring(t, state):
        return {"v": -state["x"][0], "x": [state["v"]]}

    assert agree(lorenz, randn(3), [0, 0.5], tolerance=1e-7)[0].status.shape == (1,)
    assert agree(spring, {"x": [randn(4)], "v": randn(4)}, [0, 1], step_size=0.2)[0].status.shape == (1,)
    agree(lambda t, y: -y * t, double(2.0, grad=True), [0.5], step_size=0.2)
    y0 = randn(2, 3, 4).detach().transpose(0, 2).requires_grad_()
    agree(
        lambda t, y: y.flip(1) * y0,
        y0,
        [0, 1],
        step_size=0.2,
        running_cost=lambda t, y: y.square().sum((1, 2)),
    )


def test_the_reverse_pass_uses_the_values_of_the_forward_pass():
    (y0, k), t, deltas = swinging(4), double([0, 1]), randn(1, 4, 2).detach()
    k = k.detach()
    ends = [
        native(pendulum, y0, t, args=(k,), jumps=odeflow.Jumps([0.5], deltas), per_sample=True).ys
        for _ in "ab"
    ]
    (expected,) = torch.autograd.grad(ends[0].sum(), y0)
    for tensor in (k, deltas):
        tensor.data.mul_(2)
    t.data.mul_(2)
    assert torch.equal(torch.autograd.grad(ends[1].sum(), y0)[0], expected)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_long_solve(threads):
    (y0, k), before = swinging(64), torch.get_num_threads()
    options = {"args": (k.detach(),), "per_sample": True, "step_size": 1e-3, "max_steps": 2 * 10**9}
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    try:
        torch.set_num_threads(threads)
        expected = native(pendulum, y0.detach(), [0, 1], **options).ys
        timer.start()
        with pytest.raises(KeyboardInterrupt) as caught:
            native(pendulum, y0.detach(), [0, 1e6], **options)
    finally:
        timer.cancel()
        torch.set_num_threads(before)
    assert caught.traceback[-1].name == "forward"
    assert torch.equal(native(pendulum, y0.detach(), [0, 1], **options).ys, expected)
