"""A solve among the rest of PyTorch, and fields with unusual habits."""

import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import odeflow
from tests.support import TIGHT, close, decay, double

E = math.exp(-1)
EVERY = pytest.mark.parametrize(
    "gradient", ["checkpoint", odeflow.Checkpoint(3, memory=0), "adjoint", "backprop"]
)


def end(k, y0=None, **options):
    y0 = double(1.0) if y0 is None else y0
    return odeflow.solve(lambda t, y: -k * y, y0, [0, 1], **TIGHT, **options).ys[-1]


class Decay(nn.Module):
    def __init__(self, k=1.0):
        super().__init__()
        self.k = nn.Parameter(double(k))

    def forward(self, t, y):
        return -self.k * y


@pytest.mark.parametrize("options", [{}, {"gradient": "backprop"}, {"backend": "auto"}])
def test_torch_func(options):
    def solved(k, y0=None):
        return end(k, y0, **options)

    k, ks = double(1.0), double([0.5, 1, 9])
    close(torch.func.grad(solved)(k), -E)
    close(torch.func.jvp(solved, (k,), (k,))[1], -E)
    close(torch.func.hessian(solved)(k), E)
    close(torch.func.jacrev(solved, 1)(k, double([1, 2])), E * torch.eye(2))
    close(torch.vmap(solved)(ks), torch.exp(-ks))
    close(torch.vmap(torch.func.grad(solved))(ks), -torch.exp(-ks))
    close(
        torch.vmap(torch.vmap(solved, (None, 1)), (0, None))(ks, ks[None])[..., 0],
        torch.exp(-ks)[:, None] * ks,
    )
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(solved(forward_ad.make_dual(k, k))).tangent, -E)


def test_torch_func_reaches_the_times():
    def solved(t):
        return odeflow.solve(decay, double(1.0), t, stops=[0.5], **TIGHT).ys[-1]

    close(torch.func.jacfwd(solved)(double([0, 1])), [E, -E])
    with pytest.raises(odeflow.InputError, match="column per sample"):
        torch.vmap(solved)(double([[0, 1], [0, 2]]))


def test_the_adjoint_names_what_can_run_under_torch_func():
    with pytest.raises(odeflow.GradientError, match="checkpoint"):
        torch.func.grad(lambda k: end(k, gradient="adjoint"))(double(1.0))


@EVERY
def test_a_vectorised_jacobian(gradient):
    jacobian = torch.autograd.functional.jacobian(
        lambda y: end(1, y, gradient=gradient), double([1, 2]), vectorize=True
    )
    close(jacobian, E * torch.eye(2))


@EVERY
@pytest.mark.parametrize("value", [1.0, 2.0])
def test_functional_call_under_ordinary_autograd(gradient, value):
    block, k = (
        odeflow.nn.ODEBlock(Decay(), backend="eager", gradient=gradient, **TIGHT),
        double(value, grad=True),
    )
    torch.func.functional_call(block, {"field.k": k}, double(1.0)).backward()
    close(k.grad, -math.exp(-value))
    assert block.field.k.grad is None


@EVERY
def test_inference_mode(gradient):
    with torch.inference_mode():
        close(end(double(1.0), gradient=gradient), E)


@EVERY
def test_autocast_is_the_same_in_the_backward_pass(gradient):
    torch.manual_seed(0)
    net, y0 = nn.Linear(3, 3), torch.randn(5, 3)
    (plain,) = torch.autograd.grad(odeflow.solve(lambda t, y: net(y), y0, [0, 1]).ys.sum(), net.weight)
    with torch.autocast("cpu", torch.bfloat16):
        ys = odeflow.solve(lambda t, y: net(y), y0, [0, 1], gradient=gradient).ys
    close(torch.autograd.grad(ys.sum(), net.weight)[0], plain, 3e-2)


def test_a_model_inside_torch_compile():
    block = odeflow.nn.ODEBlock(Decay(), backend="eager", **TIGHT)
    torch.compile(lambda x: 3 * block(2 * x).sum(), backend="aot_eager")(double([1.0])).backward()
    close(block.field.k.grad, -6 * E)


@EVERY
def test_a_complex_state_with_real_parameters(gradient):
    w, y0 = double(2.0, grad=True), torch.tensor([1 + 2j], dtype=torch.complex128, requires_grad=True)
    state = (double([1.0]), y0)
    ours = odeflow.solve(lambda t, y: (-y[0], 1j * w * y[1]), state, [0, 1], gradient=gradient, **TIGHT).ys[
        1
    ][-1]
    exact = y0 * torch.exp(1j * w)
    close(ours, exact)
    for mine, true in zip(*(torch.autograd.grad(x.imag.sum(), [w, y0]) for x in (ours, exact)), strict=True):
        close(mine, true)


@EVERY
@pytest.mark.parametrize("style", ["counts on its caller", "turns autograd on", "torch.func"])
def test_a_field_that_differentiates_inside(gradient, style):
    k, y0 = double(1.0, grad=True), double([1.0], grad=True)

    def energy(y):
        return (k * y**2 / 2).sum()

    def field(t, y):
        if style == "torch.func":
            return -torch.func.grad(energy)(y)
        if style == "counts on its caller":
            return -torch.autograd.grad(energy(y), y, create_graph=True)[0]
        with torch.enable_grad():
            return -torch.autograd.grad(energy(y.requires_grad_()), y, create_graph=True)[0]

    odeflow.solve(field, y0, [0, 1], gradient=gradient, **TIGHT).ys[-1].backward()
    close(torch.cat([k.grad[None], y0.grad]), [-E, E])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            close(odeflow.solve(field, y0, [0, 1], gradient=gradient, **TIGHT).ys[-1], E)


@EVERY
def test_a_tensor_that_only_a_later_branch_reads(gradient):
    early, late = Decay(), Decay(3.0)
    field = lambda t, y: (early if t < 0.5 else late)(t, y)  # noqa: E731
    odeflow.solve(field, double(1.0), [0, 1], stops=[0.5], gradient=gradient, **TIGHT).ys[-1].backward()
    close(torch.stack([early.k.grad, late.k.grad]), -(E**2) / 2)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, k, y):
        ctx.save_for_backward(k, y)
        return k * y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]


@EVERY
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["custom function", "TorchScript", "cached", "returned"])
def test_tensors_reached_in_roundabout_ways(gradient, kind):
    module, cache = Decay(), {}
    derived = module.k * 1
    field = {
        "custom function": lambda t, y: -Scale.apply(derived, y),
        "TorchScript": torch.jit.script(module) if kind == "TorchScript" else None,
        "cached": lambda t, y: cache["rate"] * y if cache else cache.setdefault("rate", -module.k) * y,
        "returned": lambda t, y: module.k,
    }[kind]
    odeflow.solve(field, double(1.0), [0, 1], gradient=gradient, **TIGHT).ys[-1].backward()
    close(module.k.grad, 1 if kind == "returned" else -E)


@EVERY
def test_a_hook_fires_once(gradient):
    k = double(1.0, grad=True)
    k.register_hook(lambda g: 2 * g)
    end(k, gradient=gradient).backward()
    close(k.grad, -2 * E)


@EVERY
@pytest.mark.parametrize("create_graph", [False, True])
def test_dropout_keeps_its_masks(gradient, create_graph):
    y0 = torch.ones(16, dtype=torch.float64, requires_grad=True)
    ys = odeflow.solve(
        lambda t, y: -nn.functional.dropout(y), y0, [0, 1], step_size=0.1, gradient=gradient
    ).ys
    generator = torch.get_rng_state()
    close(
        torch.autograd.grad(ys[-1].sum(), y0, create_graph=create_graph)[0], ys[-1], 1e-12
    )  # y(1) is linear in y0
    assert ys[-1].std() > 0.01 and torch.equal(generator, torch.get_rng_state())


def test_noise_drawn_once_is_no_random_field():
    noise = []

    def field(t, y):
        noise[:] = noise or [torch.rand(()).double()]
        return -noise[0] * y

    close(odeflow.solve(field, double(1.0), [0, 1], **TIGHT).ys[-1], torch.exp(-noise[0]))


@EVERY
def test_backward_leaves_batch_norm_alone(gradient):
    torch.manual_seed(0)
    norm, y0 = nn.BatchNorm1d(2).double(), torch.randn(6, 2).double()

    def loss(gradient):
        return (
            odeflow.solve(lambda t, y: norm(y).tanh(), y0, [0, 1], gradient=gradient, **TIGHT)
            .ys.square()
            .sum()
        )

    (expected,), value = torch.autograd.grad(loss("backprop"), norm.weight), loss(gradient)
    before = [buffer.clone() for buffer in norm.buffers()]
    close(torch.autograd.grad(value, norm.weight)[0], expected, 1e-5)
    assert all(torch.equal(*pair) for pair in zip(before, norm.buffers(), strict=True))


@pytest.mark.parametrize("gradient", ["checkpoint", odeflow.Checkpoint(3, memory=0), "adjoint"])
@pytest.mark.parametrize("since", [-1, 0.5])
def test_a_changed_python_value_is_loud(gradient, since):
    gain, y0 = [1.0], double(1.0, grad=True)
    field = lambda t, y: -(gain[0] if t > since else 1) * y  # noqa: E731
    ys = odeflow.solve(field, y0, [0, 1], stops=[0.5], gradient=gradient).ys
    gain[0] = 1.1
    with pytest.raises((odeflow.GradientError, odeflow.DriftWarning)):
        ys[-1].backward()


def test_import_loads_nothing_heavy():
    heavy = "{'pandas', 'matplotlib', 'duckdb', 'scipy', 'sympy', 'torch._dynamo'}"
    code = "import sys, torch, odeflow; odeflow.solve(lambda t, y: -y, torch.ones(1), [0, 1]); "
    code += f"print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
