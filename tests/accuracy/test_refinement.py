"""Steps that suit the state, but not its sensitivity."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import odeflow
import odeflow.torchdiffeq as dropin
from tests.support import close, double

BY_AMPLITUDE = math.exp(-1.05) / (2 * math.pi)
BY_START = (math.cos(3) + math.cos(3 * 101**0.5)) / 2


def seasonal(a):
    return lambda t, y: (-0.2 + a * torch.cos(2 * math.pi * t)) * y


def season_end(a, **options):
    return odeflow.solve(seasonal(a), double([1]), [0, 5.25], **options).ys[-1, 0]


def oscillators(t, y, spring=50):
    x, v = y.chunk(2, -1)
    return torch.cat([v, -x - spring * (x - x.flip(-1))], -1)


def by(output, tensor):
    return torch.autograd.grad(output, tensor)[0]


def test_a_weight_that_starts_at_zero(route):
    a = double(0, grad=True)
    close(by(route(seasonal(a), double([1]), [0, 5.25])[-1, 0], a), BY_AMPLITUDE, 1e-4)


def test_a_backward_pass_on_another_thread_as_on_a_gpu():
    a = source = double(0, grad=True)
    for _ in range(2000):  # Each thread numbers its own autograd nodes, and this one gets far ahead.
        a = source * 1
    end = season_end(a, gradient="backprop", backend="eager")
    with ThreadPoolExecutor(1) as pool:
        close(pool.submit(by, end, source).result(), BY_AMPLITUDE, 1e-4)


def test_two_oscillators_that_start_alike(route):
    y0 = double([1, 1, 0, 0], grad=True)
    close(by(route(oscillators, y0, [0, 3])[-1, 0], y0)[0], BY_START, 1e-3)


@pytest.mark.parametrize("gradient", ["checkpoint", "backprop"])
def test_on_the_graph_backend(gradient):
    a = double(0, grad=True)
    close(by(season_end(a, backend="graph", gradient=gradient), a), BY_AMPLITUDE, 1e-4)


@pytest.mark.parametrize("method", ["bosh3", "dopri8", "adams", "rodas5", "kvaerno5"])
def test_every_method_has_an_estimate(method):
    a = double(0, grad=True)
    close(by(season_end(a, method=method, backend="eager"), a), BY_AMPLITUDE, 2e-4)


def test_a_tighter_tolerance_gives_a_closer_gradient():
    a = double(0, grad=True)
    close(by(season_end(a, rtol=1e-10), a), BY_AMPLITUDE, 1e-8)


def test_the_stats_say_what_was_done(backend):
    def stats(amplitude, **options):
        a = double(amplitude, grad=True)
        solution = odeflow.solve(seasonal(a), double([1]), [0, 5.25], backend=backend, **options)
        assert solution.stats.gradient is solution.stats.refined is None
        solution.ys[-1].sum().backward()
        return solution.stats

    refined = stats(0)
    assert refined.gradient == "checkpoint" and refined.refined > 0
    assert refined.backward_accepted == refined.accepted + refined.refined
    assert stats(0, step_size=1.0).refined == 0
    assert stats(0, controller=odeflow.Controller(max_step=0.05)).refined == 0
    assert stats(0, gradient="adjoint").gradient == "adjoint"
    assert stats(0, gradient="backprop").gradient == "backprop"


@pytest.mark.parametrize(
    "options",
    [{"method": "rodas5"}, {"events": odeflow.Event(lambda t, y: y[0] - 9)}],
    ids=["stiff", "event"],
)
def test_where_the_adjoint_uses_checkpoints(options):
    a = double(0, grad=True)
    solution = odeflow.solve(seasonal(a), double([1]), [0, 5.25], gradient="adjoint", **options)
    close(by(solution.ys[-1, 0], a), BY_AMPLITUDE, 1e-4)
    assert solution.stats.gradient == "checkpoint" and solution.stats.refined > 0


def test_beside_a_clock_that_has_failed(backend):
    a = double(0, grad=True)
    options = {"gradient": "adjoint", "per_sample": True, "on_failure": "status", "backend": backend}
    ys = odeflow.solve(seasonal(a), double([[1], [math.nan]]), [0, 5.25], **options).ys
    close(by(ys[-1, 0, 0], a), BY_AMPLITUDE, 1e-4)


def test_the_time_of_an_event():
    """y = t + a·sin(20t)/20 reaches 2 at a time that moves by -sin(40)/20."""
    a = double(0, grad=True)
    event = odeflow.Event(lambda t, y: y[0] - 2)
    solution = odeflow.solve(lambda t, y: 1 + a * (20 * t).cos() + 0 * y, double([0]), [0, 9], events=event)
    close(by(solution.event_t[0], a), -math.sin(40) / 20, 1e-4)


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "eager"}, {"gradient": "backprop"}])
def test_one_row_of_a_batch_that_is_only_sampled(options):
    springs = double([[0.1]] * 300)
    springs[205] = 50
    y0 = double([[1, 1, 0, 0]] * 300, grad=True)
    ys = odeflow.solve(oscillators, y0, [0, 3], args=(springs,), **{"backend": "eager"} | options).ys
    close(by(ys[-1, :, 0].sum(), y0)[205, 0], BY_START, 1e-3)


def test_an_ordinary_network_is_not_refined(backend):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
    y0 = torch.randn(300, 4, requires_grad=True)
    solution = odeflow.solve(lambda t, y: net(y), y0, torch.linspace(0, 8, 30), backend=backend)
    solution.ys.square().mean().backward()
    assert solution.stats.refined == 0


def test_a_gradient_that_is_zero_is_not_chased(backend):
    """Whatever the rate, the total stays one."""
    k = torch.tensor(0.7, requires_grad=True)
    solution = odeflow.solve(
        lambda t, y: k * (y.flip(0) - y), torch.tensor([1.0, 0]), [0, 5], backend=backend
    )
    close(by(solution.ys.sum(), k), 0, 1e-5)
    assert solution.stats.refined == 0


def test_a_sensitivity_that_cannot_be_followed_raises():
    a = double(0, grad=True)
    end = odeflow.solve(lambda t, y: a * (1e6 * t).cos() - y, double([1]), [0, 1]).ys[-1, 0]
    with pytest.raises(odeflow.GradientError, match="sensitivity changes much faster"):
        end.backward()


def test_the_check_can_be_left_out():
    a = double(0, grad=True)
    unchecked = by(season_end(a, controller=odeflow.Controller(check_gradient=False)), a)
    ys = dropin.odeint(
        seasonal(a), double([1]), double([0, 5.25]), rtol=1e-5, options={"check_gradient": False}
    )
    assert min(abs(unchecked - BY_AMPLITUDE), abs(by(ys[-1, 0], a) - BY_AMPLITUDE)) > 1e-3


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: torch.func.jacfwd(f)(x),
        lambda f, x: torch.vmap(torch.func.grad(f))(x.expand(2))[1],
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        dual,
    ],
    ids=["grad", "jacfwd", "vmap", "batched", "forward mode"],
)
def test_other_ways_to_differentiate(derivative):
    close(derivative(season_end, double(0)), BY_AMPLITUDE, 1e-4)


def test_a_second_derivative():
    a = double(0, grad=True)
    (first,) = torch.autograd.grad(season_end(a), a, create_graph=True)
    close(torch.stack([first, by(first, a)]), [BY_AMPLITUDE, BY_AMPLITUDE / (2 * math.pi)], 1e-4)


def test_a_dense_solution():
    a = double(0, grad=True)
    close(by(odeflow.solve(seasonal(a), double([1]), [0, 6], dense=True)(5.25)[0], a), BY_AMPLITUDE, 1e-4)


def test_a_chain_of_recorded_solves_counts_each_path_once():
    """The second starts from the first, and both read k: directly, and through a tensor made from it."""
    k = double(0.5, grad=True)
    twice = 2 * k
    y = double([1]) * k
    for _ in range(2):
        y = odeflow.solve(lambda t, y: -(k + twice) * y, y, [0, 1], backend="eager", gradient="backprop").ys[
            -1
        ]
    close(torch.stack(torch.autograd.grad(y[0], [k, twice])), [-2 * math.exp(-3), -math.exp(-3)], 1e-5)


def test_chaos_that_the_refinement_uncovers_raises():
    def lorenz(t, y):
        return torch.stack([10 * (y[1] - y[0]), y[0] * (r - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])

    r = double(28, grad=True)
    end = odeflow.solve(lorenz, double([1, 1, 1]), [0, 40]).ys[-1, 0]
    with pytest.raises(odeflow.GradientError, match="another path"):
        end.backward()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_field_that_checkpoints_its_own_layers(is_reentrant):
    k = nn.Parameter(double(1.0))

    def field(t, y):
        return checkpoint(lambda y: -k * y, y, use_reentrant=is_reentrant)

    dropin.odeint(field, double([1], grad=True), double([0, 1]), options={"backend": "eager"})[-1].backward()
    close(k.grad, -math.exp(-1))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(
    ("field_of", "exact"),
    [
        (seasonal, BY_AMPLITUDE),
        (lambda a: lambda t, y: -(1 + a) * y.sqrt() / 10, -0.525 * (1 - 0.2625)),
        (lambda a: lambda t, y: t % (4 + a) + 0 * y, 2.75),
    ],
    ids=["a weight of zero", "a root", "a switch"],
)
def test_a_checkpoint_in_the_field_leaves_its_gradient_right(is_reentrant, field_of, exact):
    def field(t, y):
        return checkpoint(field_of(a), t, y, use_reentrant=is_reentrant)

    a = double(0, grad=True)
    odeflow.solve(field, double([1]), [0, 5.25], backend="eager", gradient="backprop").ys[-1].backward()
    close(a.grad, exact, 1e-4)


def test_a_reentrant_checkpoint_of_another_library_raises():
    class CheckpointFunction(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: -y)
        backward = staticmethod(lambda ctx, cotangent: -cotangent)

    def end(**options):
        ys = dropin.odeint(lambda t, y: CheckpointFunction.apply(y), y0, double([0, 1]), options=options)
        return ys[-1]

    y0 = double([1], grad=True)
    with pytest.raises(odeflow.GradientError, match="check_gradient"):
        end().backward()
    close(by(end(check_gradient=False), y0), math.exp(-1))


def by_start(spring, derivative=torch.func.grad):
    def end(y0):
        return odeflow.solve(oscillators, y0, [0, 3], args=(spring,)).ys[-1, 0]

    return derivative(end)(double([1, 1, 0, 0]))[0]


def exact_by_start(springs):
    return (math.cos(3) + (3 * (1 + 2 * springs).sqrt()).cos()) / 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("derivative", [torch.func.grad, torch.func.jacfwd])
def test_every_member_of_a_vmap_gets_the_steps_that_it_needs(derivative):
    springs = double([[0.1, 0.2, 0.1], [0.3, 50, 8]])
    found = torch.vmap(torch.vmap(lambda spring: by_start(spring, derivative)), 1, 1)(springs)
    close(found, exact_by_start(springs), 1e-3)


@pytest.mark.parametrize("counts", [False, True])
def test_a_vmap_that_plain_autograd_differentiates(counts):
    """torch.func.vjp refuses a field that writes into a tensor of its own."""

    def field(t, y, spring):
        if counts:
            calls.add_(1)
        return oscillators(t, y, spring)

    calls = torch.zeros(())
    springs = double([0.1, 50, 0.2])
    y0 = double([[1, 1, 0, 0]] * 3, grad=True)
    ends = torch.vmap(lambda y, k: odeflow.solve(field, y, [0, 3], args=(k,)).ys[-1, 0])(y0, springs)
    close(by(ends.sum(), y0)[:, 0], exact_by_start(springs), 1e-3)
