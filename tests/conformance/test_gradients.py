"""Gradients against closed forms and finite differences. Few distinct fields, since each is compiled."""

import gc
import math
import warnings
import weakref

import pytest
import torch
from torch import nn

import odeflow
from tests.support import DEVICE, HAS_FLOAT64, WIDEST, close, double

E = math.exp(-1)
TIGHTER = {"rtol": 1e-9, "atol": 1e-11} if HAS_FLOAT64 else {}


def linear(t, y, matrix):
    return y @ matrix


def rows(*values, grad=False):
    return double([list(values)] * 2, grad)


def rate(k):
    """The matrix of y′ = -k·y."""
    return -k * double([[1, 0], [0, 1]])


def drifts(gradient):
    return gradient == "adjoint" or (isinstance(gradient, odeflow.Adjoint) and not gradient.interpolated)


def test_the_worked_example(solve):
    theta, z0 = double(0.5, grad=True), rows(1.0, 1.0, grad=True)
    ((solve(linear, z0, [0, 1], args=(rate(-theta),)).ys[-1, 0, 0] - 2) ** 2 / 2).backward()
    close(torch.stack([theta.grad, z0.grad[0, 0]]), -0.5792, 5e-5)


@pytest.mark.parametrize(
    "t", [[0.2, 0.2, 0.7, 1.5, 1.5], [1, 0.4, -0.5], [[0, 2], [0.3, 1], [1, 1]], [0.5, 0.5]]
)
def test_every_time_gets_its_gradient(solve, t):
    t, y0, k = double(t, grad=True), rows(1.0, 2.0, grad=True), double(0.7, grad=True)
    ours = solve(linear, y0, t, args=(rate(k),), **TIGHTER).ys
    exact = y0 * torch.exp(-k * (t - t[0]).reshape(len(t), -1, 1))
    weights = double(range(ours.numel())).view_as(ours).cos()
    close(ours, exact)
    for mine, true in zip(*(torch.autograd.grad(x, [t, y0, k], weights) for x in (ours, exact)), strict=True):
        close(mine, true)


class Random(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.inner, self.outer = nn.Linear(3, 5).double(), nn.Linear(5, 2).double()

    def forward(self, t, y, gain):
        return gain * self.outer(
            torch.tanh(self.inner(torch.cat([y, t * torch.ones_like(y[:, :1])], 1)) + 0.2)
        )


@pytest.mark.skipif(not HAS_FLOAT64, reason="finite differences need float64")
@pytest.mark.parametrize("seed", range(2))
def test_random_fields_against_finite_differences(solve, backend, seed):
    field = Random(seed).to(DEVICE)
    t = double([[0, 1, 0.1], [0.4, 0.7, 0.5], [1, 0, 0.6]] if seed else [0, 0.4, 1], grad=True)
    y0, gain = (torch.randn(3, width, dtype=WIDEST).to(DEVICE).requires_grad_() for width in (2, 1))

    def solved(y0, t, gain, *parameters):
        return solve(field, y0, t, args=(gain,), rtol=1e-10, atol=1e-10).ys

    # CUDA's kernels sum in no fixed order, so two backward passes differ by roundings.
    repeat = 1e-13 if (backend, DEVICE) == ("native", "cuda") else 0.0
    assert torch.autograd.gradcheck(
        solved, (y0, t, gain, *field.parameters()), fast_mode=True, atol=1e-6, rtol=1e-5, nondet_tol=repeat
    )


def test_a_running_cost_with_parameters_everywhere(solve):
    theta = double(0.8, grad=True)

    def cost(t, y, matrix):
        return theta * (y**2).sum(1)

    ours = solve(linear, theta * rows(1.0, 0.0), [0, 1], args=(rate(theta),), running_cost=cost).cost
    exact = theta**2 * (1 - torch.exp(-2 * theta)) / 2
    close(ours, exact)
    close(torch.autograd.grad(ours[0], theta)[0], torch.autograd.grad(exact, theta)[0])


class Decay(nn.Module):
    def forward(self, t, y):
        return -(self.k + self.c) * y


def test_a_tensor_derived_from_another_is_counted_once(solve):
    field, source = Decay(), double(1 / 3, grad=True)
    field.k = 2 * source
    field.c = 2 * field.k
    solve(field, rows(1.0, 1.0), [0, 1]).ys[-1, 0, 0].backward()
    close(source.grad, -6 * E**2)


def test_a_field_reassigned_before_backward(solve):
    field, rates, total = Decay(), [double(1.0, grad=True), double(2.0, grad=True)], 0
    for k in rates:
        field.k, field.c = k, 0 * k
        total = total + solve(field, rows(1.0, 1.0), [0, 1]).ys[-1, 0, 0]
    total.backward()
    close(torch.stack([k.grad for k in rates]), [-E, -(E**2)])


def test_a_tensor_changed_in_place_before_backward_is_loud(solve):
    matrix = rate(1.0).requires_grad_()
    ys = solve(linear, rows(1.0, 1.0, grad=True), [0, 1], args=(matrix,)).ys
    with torch.no_grad():
        matrix *= 2
    with pytest.raises(RuntimeError, match=r"in.?place"):
        ys.sum().backward()


def test_second_derivatives(solve):
    y0, k = rows(1.0, 1.0, grad=True), double(1.0, grad=True)
    loss = solve(linear, y0, [0, 1], args=(rate(k),)).ys[-1, 0, 0] ** 2
    (first,) = torch.autograd.grad(loss, y0, create_graph=True)
    of_y0, of_k = torch.autograd.grad(first[0, 0], [y0, k])
    close(torch.stack([of_y0[0, 0], of_k]), [0.270671, -4 * E**2])


@pytest.mark.parametrize("size", [1e-14, 1, 1e10])
def test_the_gradient_is_linear_in_the_loss(solve, size):
    k = double(1.0, grad=True)
    loss = solve(linear, rows(1.0, 1.0), [0, 5], args=(rate(k),)).ys[-1, 0, 0]
    for _ in range(2):
        (size * loss).backward(retain_graph=True)
    close(k.grad / size / (-10 * E**5), 1, 1e-5)


@pytest.mark.parametrize(("other", "end"), [(0.0, 10), (0.0, 3), (1.0, 10)])
def test_the_sensitivity_of_an_entry_at_rest(solve, other, end):
    y0 = rows(0.0, other, grad=True)
    solve(linear, y0, [0, end], args=(double([[-1, 0], [0, -1e-3]]),)).ys[-1, 0, 0].backward()
    close(y0.grad[0, 0] / math.exp(-end), 1, 1e-4)


@pytest.mark.parametrize(("k", "end"), [(100, 1), (1.5, 48)])
def test_drift_is_noticed_and_repaired(solve, gradient, k, end):
    w = double(1.0, grad=True)
    matrix = double([[-k, 0], [0, 0]]) + w * double([[0, 1], [0, 0]])
    ys = solve(linear, rows(1.0, 0.0), [0, end], args=(matrix,)).ys
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", odeflow.DriftWarning)
        ys[-1, 0, 1].backward()
    close(w.grad, 1 / k)
    assert sum(warning.category is odeflow.DriftWarning for warning in caught) == drifts(gradient)


def cubic(t, y, k):
    return -k * (y**3 + y - 2)


@pytest.mark.xfail(not HAS_FLOAT64, reason="a state that has settled to the last bit hides its sensitivity")
@pytest.mark.filterwarnings("ignore::odeflow.DriftWarning")
def test_a_state_that_blows_up_backward(solve):
    k = double(20.0, grad=True)
    solve(cubic, rows(2.0), [0, 1], args=(k,)).ys[-1, 0, 0].backward()
    close(k.grad, 0, 1e-7)


def pulse(t, y, w):
    return torch.where((t >= 5) & (t < 5.1), 10 * w, 0) * torch.ones_like(y)


@pytest.mark.parametrize(("t", "sign"), [([0, 10], 1), ([10, 0], -1)])
def test_declared_discontinuities(solve, t, sign):
    w = double(1.0, grad=True)
    end = solve(pulse, rows(0.0), t, args=(w,), stops=[5.1, 5, 77]).ys[-1, 0, 0]
    end.backward()
    close(torch.stack([end, w.grad]), sign, 1e-12)


def test_a_dosing_schedule_per_subject(solve):
    times = double([[0, 0.7], [1, 0.7], [2, math.nan]], grad=True)
    sizes, k = (
        double([[[1, 0], [2, 0]], [[3, 0], [4, 1]], [[5, 0], [6, 0]]], grad=True),
        double(0.5, grad=True),
    )
    t = double([0, 0.5, 1, 2])
    ours = solve(linear, rows(1.0, 1.0), t, args=(rate(k),), jumps=odeflow.Jumps(times, sizes), rtol=1e-9).ys
    since = (t[:, None, None] - times.nan_to_num(9))[..., None]
    exact = torch.exp(-k * t)[:, None, None] + (sizes * (since >= 0) * torch.exp(-k * since)).sum(1)
    close(ours, exact)
    # An output at a jump's own time is not differentiable in that time, so the loss skips those.
    weights = double([[0, 0], [1, 1], [0, 1], [0, 1]])[..., None].expand_as(ours)
    for mine, true in zip(
        *(torch.autograd.grad(x, [times, sizes, k], weights) for x in (ours, exact)), strict=True
    ):
        close(mine, true)


def test_jumps_are_undone_going_backward(solve):
    t, size = double([0, 0.5, 1, 2]), double([1, 2, 3], grad=True)
    options = {"args": (rate(0.5),), "jumps": odeflow.Jumps([2, 1, 0.2], size)}
    there = solve(linear, rows(1.0, 1.0), t, **options).ys.detach()
    back = solve(linear, there[-1], t.flip(0), **options).ys
    close(back.flip(0), there)
    close(torch.autograd.grad(back[-1, 0, 0], size)[0], -torch.exp(0.5 * double([2, 1, 0.2])))


def test_a_backward_solve_that_ends_on_a_jump(solve):
    """The last output still includes the jump, so it moves with its own time and not with the jump's."""
    t, time = double([1, 0.25], grad=True), double([0.25], grad=True)
    end = solve(linear, rows(1.0, 1.0), t, args=(rate(1.0),), jumps=odeflow.Jumps(time, [3.0])).ys[-1, 0, 0]
    close(torch.cat(torch.autograd.grad(end, [t, time])), [math.exp(0.75), -math.exp(0.75), 0], 1e-5)


def test_an_event_threshold(solve, backend):
    if backend == "native":
        pytest.skip("it has no events; the next test takes the same derivative on it")
    level = double(0.5, grad=True)
    event = odeflow.Event(lambda t, y, matrix: y[0, 0] - level)
    solution = solve(linear, rows(1.0, 1.0), [0, 5], args=(rate(1.0),), events=[event])
    solution.event_t.backward()
    assert solution.backend == backend
    close(torch.stack([solution.event_t[0], level.grad]), [math.log(2), -2], 1e-5)


def test_a_threshold_s_time_by_the_implicit_function_theorem(solve, backend):
    """y = exp(-k·t) is ½ at t = log 2 / k. The time moves with k by -(∂y/∂k) / (∂y/∂t)."""
    k, t = double(1.0, grad=True), double([0, math.log(2)], grad=True)
    solution = solve(linear, rows(1.0, 1.0), t, args=(rate(k),))
    by_k, by_t = torch.autograd.grad(solution.ys[-1, 0, 0], [k, t])
    assert solution.backend == backend
    close(torch.stack([solution.ys[-1, 0, 0], 1 / by_t[1], -by_k / by_t[1]]), [0.5, -2, -math.log(2)], 1e-5)


def test_a_backward_pass_lets_go_of_the_solve(solve):
    y0 = rows(1.0, 1.0, grad=True)
    start = y0 * 1
    loss, reference = solve(linear, start, [0, 1], args=(rate(1.0),)).ys.sum(), weakref.ref(start)
    del start
    loss.backward()
    gc.collect()
    assert reference() is None


def test_float32(solve):
    k = torch.tensor(1.0, device=DEVICE, requires_grad=True)
    t, y0 = torch.linspace(0, 1, 11), torch.ones(2, 2, device=DEVICE)
    jumps = odeflow.Jumps([0.7], [1.0])  # float32's 0.7 is smaller than float64's
    ys = solve(linear, y0, t, args=(-k * y0.triu().tril(),), jumps=jumps, rtol=1e-5, atol=1e-7).ys
    close(ys[7], math.exp(-0.7) + 1, 1e-5)
    close(torch.autograd.grad(ys[-1, 0, 0], k)[0], -E - 0.3 * math.exp(-0.3), 1e-5)


def test_a_long_solve_in_few_states_is_exact(backend):
    k, steps = double(1.0, grad=True), 300
    options = {"step_size": 1 / steps, "gradient": odeflow.Checkpoint(states=8, memory=0), "backend": backend}
    solution = odeflow.solve(linear, rows(1.0, 1.0), [0, 1], args=(rate(k),), method="euler", **options)
    solution.ys[-1, 0, 0].backward()
    close(k.grad, -((1 - 1 / steps) ** (steps - 1)), 1e-12)
    assert (solution.stats.backward_accepted == steps).all() and solution.stats.backward_nfe < 10 * steps


def test_more_outputs_cost_no_more_evaluations(backend):
    def evaluations(outputs):
        t, y0 = torch.linspace(0, 1, outputs).double(), rows(1.0, 1.0, grad=True)
        solution = odeflow.solve(linear, y0, t, args=(rate(1.0),), backend=backend)
        solution.ys.sum().backward()
        return solution.stats.nfe, solution.stats.backward_nfe

    assert evaluations(101) == evaluations(2)


def test_the_adjoint_tries_the_first_step_that_it_is_given(backend):
    def backward_steps(first_step):
        k = double(1.0, grad=True)
        options = {"rtol": 1e-2, "atol": 1e-2, "controller": odeflow.Controller(first_step=first_step)}
        options |= {"args": (rate(k),), "gradient": "adjoint", "backend": backend}
        solution = odeflow.solve(linear, rows(1.0, 1.0), [0, 1], **options)
        solution.ys[-1, 0, 0].backward()
        close(k.grad, -E, 1e-2)
        return solution.stats.backward_accepted.max()

    if backend == "native" and DEVICE == "cuda":  # Rows on their own clocks land on each check for drift.
        assert backward_steps(1.0) < backward_steps(1e-6)
    else:
        assert backward_steps(1.0) == 1 < backward_steps(None)


@pytest.fixture
def own_reverse(backend, gradient):
    if (backend, gradient) == ("eager", "backprop"):
        pytest.skip("plain autograd has PyTorch's own rules for tensors that change")


def fused_adam(tensor):
    if DEVICE == "simulated":
        pytest.skip("it has no fused optimizer")
    tensor.grad = torch.ones_like(tensor)
    torch.optim.Adam([tensor], lr=1e-3, fused=True).step()


@pytest.mark.parametrize(
    "change", [fused_adam, lambda x: x.data.mul_(2), lambda x: setattr(x, "data", x.data.flip(0))]
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_change_that_autograd_does_not_count(solve, backend, gradient, change, create_graph, own_reverse):
    # At rest, the path itself shows nothing of the change.
    matrix, y0 = nn.Parameter(rate(1.0)), rows(0.0, 0.0, grad=True)
    loss = solve(linear, y0, [0, 1], args=(matrix,)).ys[-1].sum()
    change(matrix)
    if backend == "native" and not create_graph and not getattr(gradient, "interpolated", False):
        close(torch.autograd.grad(loss, y0)[0], E, 1e-5)
    else:
        with pytest.raises(odeflow.GradientError, match="changed in place"):
            torch.autograd.grad(loss, y0, create_graph=create_graph)


def test_a_constant_that_is_overwritten_before_backward_counts_as_it_was(solve, own_reverse):
    matrix, y0 = rate(1.0), rows(0.0, 0.0, grad=True)
    ys = solve(linear, y0, [0, 1], args=(matrix,)).ys
    matrix.mul_(3)
    ys[-1].sum().backward()
    close(y0.grad, E, 1e-5)
