"""Each operation that the compiler takes. Many share a field, as members of its state, to save compiling."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import odeflow
from tests.native.compare import one_step, randn


def side_by_side(functions, y, wrt=(), **options):
    """Integrates each function of y in a member of its own, so that none hides behind another."""
    t = torch.zeros((), dtype=y.dtype)
    totals = [torch.zeros_like(function(t, y)).requires_grad_() for function in functions]

    def field(t, state):
        return [torch.zeros_like(state[0]), *(function(t, state[0]) for function in functions)]

    one_step(field, [y, *totals], wrt, **options)


ELEMENTARY = [
    *(torch.tanh, torch.sigmoid, torch.exp, torch.expm1, torch.exp2, torch.sin, torch.cos, torch.tan),
    *(torch.sinh, torch.cosh, torch.atan, torch.asinh, torch.erf, torch.abs, torch.sign, torch.neg),
    *(torch.floor, torch.ceil, torch.round, torch.trunc, torch.square, torch.reciprocal),
    *(F.relu, F.leaky_relu, F.elu, F.selu, F.celu, F.softplus, F.silu, F.gelu, F.mish, F.hardtanh),
    *(F.softsign, F.logsigmoid, F.relu6, F.hardswish, F.tanhshrink),
]
POSITIVE = [torch.log, torch.log1p, torch.log2, torch.log10, torch.sqrt, torch.rsqrt]
BOUNDED = [torch.asin, torch.acos, torch.atanh]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
def test_elementary_functions(dtype, tolerance):
    functions = [lambda t, y, f=f: f(y) for f in ELEMENTARY]
    functions += [lambda t, y, f=f: f(y * y + 0.01) for f in POSITIVE]
    functions += [lambda t, y, f=f: f(y / 8) for f in BOUNDED]
    side_by_side(functions, (1.5 * randn(21, 3, dtype=dtype)).detach().requires_grad_(), tolerance=tolerance)


def test_arithmetic_and_comparisons():
    k, mask = randn(3), torch.tensor([True, False, True])
    functions = [
        lambda t, y: torch.add(y, k, alpha=3) - torch.sub(t, y, alpha=0.3) + (2 - y) / (k * k + 1),
        lambda t, y: y**3 + (y * y + 1) ** -2 + (y * y + 1) ** 0.5 + (y * y + 1) ** 1.7 + y**0,
        lambda t, y: (y * y + 0.5) ** k + 2.0**y + torch.atan2(y, k),
        lambda t, y: torch.where((y > 0) & ~(y >= k) | (t < 0.3), y * k, -t),
        lambda t, y: (y > 0.1) * y + (y != k).double() + y.masked_fill(mask, 4.0),
        lambda t, y: torch.maximum(y, k) * torch.minimum(y, t) + y.clamp(-0.3, 0.6) + y.clamp(min=k),
        lambda t, y: y % 0.7 + torch.fmod(y, k) + torch.lerp(y, k, 0.3) + torch.addcmul(y, y, k, value=2),
        lambda t, y: F.softplus(40 * y, beta=2) + F.elu(900 * y, alpha=0.3) + F.gelu(y, approximate="tanh"),
    ]
    side_by_side(functions, randn(5, 3), [k])


def test_views_and_copies():
    k = randn(2)
    functions = [
        lambda t, y: torch.cat([y[:, 4:], t.expand(len(y), 1), y[:, :3:2], k.expand(len(y), 2)], 1).sin(),
        lambda t, y: torch.stack([y[..., 1] * y[..., 0], torch.ones_like(y[:, 0]) * t], -1),
        lambda t, y: y.view(-1, 2, 3).transpose(1, 2).reshape(-1, 6) * y.flip(1) + y.roll(2, 1),
        lambda t, y: y.chunk(3, 1)[1] * y.split([4, 2], 1)[1] * y.unbind(1)[0][:, None],
        lambda t, y: y[:, [5, 0, 0, 3, 1]].exp() + y.T[1:].T + torch.diff(y),
        lambda t, y: F.pad(y, (1, 2), value=0.3).tanh() * y[:, :3].repeat(1, 3),
        lambda t, y: (
            (y[:, :, None] * y[:, None]).tril().diagonal(-1, 1, 2) + y.reshape(-1).sin().view(-1, 6)[:, 1:]
        ),
    ]
    side_by_side(functions, randn(6, 6), [k])


def test_reductions_and_normalisation():
    norm, batch_norm = nn.LayerNorm(6).double(), nn.BatchNorm1d(6).double()
    batch_norm(3 * randn(9, 6) + 1)
    batch_norm.eval()
    functions = [
        lambda t, y: y.sum(1) * y.mean(-1) + y.view(-1, 2, 3).sum((1, 2)) + y.prod(1),
        lambda t, y: y.amax(1) + y.amin(1) * y.max(1).values + y.min(1).values + y.logsumexp(1),
        lambda t, y: y.norm(dim=1) + y.norm(p=1, dim=1) + y.var(1) + y.std(1) + (0 * y).norm(dim=1),
        lambda t, y: y.softmax(1) + y.view(-1, 3, 2).log_softmax(1).flatten(1) + y.cumsum(1),
        lambda t, y: norm(y) + batch_norm(y) + F.normalize(y) + F.rms_norm(y, [6]),
        lambda t, y: F.group_norm(y.view(-1, 2, 3), 2).flatten(1) + F.prelu(y, norm.weight),
        lambda t, y: F.glu(y) + torch.linalg.cross(y[:, :3], y[:, 3:]),
    ]
    side_by_side(functions, randn(5, 6), [*norm.parameters(), *batch_norm.parameters()])


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
def test_matrix_products(rows, dtype, tolerance):
    wide, narrow, tiny = randn(6, 37, dtype=dtype), randn(37, 5, dtype=dtype), randn(3, 2, dtype=dtype)
    own, vector = randn(rows, 6, 4, dtype=dtype), randn(6, dtype=dtype)
    functions = [
        lambda t, y: (y @ wide).tanh() @ narrow,
        lambda t, y: (narrow.T @ (wide.T @ y.T).sin()).T,
        lambda t, y: y.view(-1, 2, 3) @ tiny,
        lambda t, y: torch.stack([y, y * t], 1) @ wide[:, 1:20:2],
        lambda t, y: (y[:, None] @ own)[:, 0] + torch.einsum("bi,bij->bj", y * y, own),
        lambda t, y: y @ (wide[:, :4] * t.cos()) + (y @ vector)[:, None],
    ]
    side_by_side(
        functions, randn(rows, 6, dtype=dtype), [wide, narrow, tiny, own, vector], tolerance=tolerance
    )


def test_writes_into_the_fields_own_tensors():
    k = randn(3)

    def field(t, y):
        rates = torch.zeros_like(y)
        view = rates[:, 1:]
        rates[:, 0] = y[:, 1] * t
        rates[:, 1:] += F.silu(y[:, :2] * k[:2], inplace=True).relu_()
        rates[:, [2, 1]] = rates[:, [1, 0]] * y[:, 1:]
        matrix = torch.zeros(3, 3, dtype=y.dtype)
        matrix[0, 1], matrix[2] = k[0], k.exp()
        return rates.mul_(2) + view.sum(1, keepdim=True) + y @ matrix

    one_step(field, randn(4, 3), [k])


def test_gradients_stop_where_autograd_stops_them():
    layer = nn.Linear(5, 5).double()

    def field(t, y):
        with torch.no_grad():
            gate = layer(y).sigmoid()
        frozen = F.linear(y, layer.weight.detach(), layer.bias.exp().detach())
        frozen = frozen + F.linear(y.detach(), layer.weight.detach(), layer.bias)
        return gate * layer(y).tanh() + y * y.detach() + frozen + torch.cat([y[:, :2].detach(), y[:, 2:]], 1)

    one_step(field, randn(4, 5), list(layer.parameters()))


def test_a_tensor_derived_from_another_counts_once():
    k = randn(2)
    c = 2 * k
    for field in (lambda t, y: -k * y * c, lambda t, y: -k.exp() * y * c):
        y0, backends = torch.ones(3, 2).double(), ("eager", "native")
        ends = [odeflow.solve(field, y0, [0, 1], step_size=0.25, backend=name).ys[-1] for name in backends]
        expected, actual = (torch.autograd.grad(end.sum(), k, retain_graph=True)[0] for end in ends)
        torch.testing.assert_close(actual, expected)


def by_vjp(function, z):
    value, pull = torch.func.vjp(function, z)
    picks = torch.eye(z.shape[1], dtype=z.dtype)
    return value, sum(pull(pick.expand_as(z))[0][:, i] for i, pick in enumerate(picks))


def by_jvp(function, z):
    noise = torch.ones_like(z)
    value, tangent = torch.func.jvp(function, (z,), (noise,))
    return value, (tangent * noise).sum(1)


def by_vmap(function, z):
    return function(z), torch.func.vmap(torch.func.jacrev(function))(z).diagonal(dim1=1, dim2=2).sum(1)


@pytest.mark.parametrize("trace", [by_vjp, by_jvp, by_vmap])
def test_a_flow_with_its_trace_by_autodiff(trace):
    layers = [nn.Linear(2, 12), nn.Softplus(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12), nn.SiLU()]
    net = nn.Sequential(*layers, nn.Linear(12, 2), nn.ELU()).double()

    def field(t, state):
        value, divergence = trace(lambda z: net(z) * t, state[0])
        return value, -divergence

    one_step(field, (randn(12, 2), randn(12)), list(net.parameters()))


@pytest.mark.parametrize("per_sample", [None, True])
def test_a_planar_flow_whose_weights_depend_on_time(per_sample):
    hyper = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 8 * 5)).double()

    def field(t, state):
        w, u, b = hyper(t.reshape(-1, 1)).view(-1, 8, 5).split([2, 2, 1], -1)
        h = ((state[0][:, None] * w).sum(-1, keepdim=True) + b).tanh()
        return (h * u).mean(1), -((1 - h * h) * u * w).sum(-1).mean(1)

    one_step(field, (randn(8, 2), randn(8)), list(hyper.parameters()), per_sample=per_sample)
