import copy
import math

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal

from odeflow import InputError, SolveError
from odeflow.nn import CNF, MLPField, PlanarField, flow_matching_loss, likelihood_loss, reverse_kl_loss

A = torch.tensor([[0.5, 2.0], [-1.0, -1.5]], dtype=torch.float64)
TIGHT = {"backend": "eager", "rtol": 1e-8, "atol": 1e-8}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Linear(nn.Module):
    def __init__(self, matrix=A):
        super().__init__()
        self.matrix = nn.Parameter(matrix.clone())

    def forward(self, t, z, context=0):
        return z @ self.matrix.T + context


def gaussian(matrix=A):
    root = torch.matrix_exp(matrix)
    return MultivariateNormal(torch.zeros(2, dtype=torch.float64), root @ root.T)


def points(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def stirred(field):
    with torch.no_grad():
        for parameter in field.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return field.double()


def gradients(value, module):
    return torch.cat([g.flatten() for g in torch.autograd.grad(value.sum(), list(module.parameters()))])


@pytest.mark.parametrize("gradient", ["checkpoint", "adjoint", "backprop"])
def test_a_linear_flow_matches_its_gaussian_in_value_and_gradient(gradient):
    flow, x = CNF(Linear(), 2, gradient=gradient, **TIGHT), points(3, 4, 2).requires_grad_()
    found, wanted = flow.log_prob(x), gaussian(flow.field.matrix).log_prob(x)
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-6)
    inputs = [flow.field.matrix, x]
    found, wanted = (torch.autograd.grad(value.sum(), inputs) for value in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)


def test_samples_have_the_gaussians_covariance_and_their_own_log_density():
    flow = CNF(Linear(), 2, **TIGHT)
    x, log_prob = flow.rsample_and_log_prob(5)
    torch.testing.assert_close(log_prob, gaussian().log_prob(x), rtol=1e-6, atol=1e-6)
    assert x.requires_grad and flow.rsample(2).requires_grad
    samples = flow.sample(20_000)
    assert not samples.requires_grad
    torch.testing.assert_close(samples.T.cov(), gaussian().covariance_matrix, rtol=0.05, atol=0.02)


FIELDS = {
    "planar": lambda **options: PlanarField(3, 5, hidden=4, **options),
    "one layer": lambda **options: MLPField(3, (6,), activation="softplus", **options),
    "two layers": lambda **options: MLPField(3, (6, 5), **options),
    "sin and tanh": lambda **options: MLPField(3, (6, 5), activation=("sin", "tanh"), **options),
    "three layers": lambda **options: MLPField(3, (4, 4, 4), **options),
}


@pytest.mark.parametrize("name", FIELDS)
def test_closed_forms_equal_the_jacobians_trace(name):
    field, z, context = stirred(FIELDS[name](context=2)), points(4, 3), points(4, 2)
    for t in (torch.tensor(0.3).double(), torch.rand(4, 1).double()):
        velocity, trace = field.with_trace(t, z, context)
        jacobian = torch.func.jacrev(field, 1)(t, z, context)
        torch.testing.assert_close(velocity, field(t, z, context))
        torch.testing.assert_close(trace, torch.einsum("bibi->b", jacobian))


@pytest.mark.parametrize("name", ["planar", "two layers"])
def test_round_trip_and_exact_traces_agree(name):
    flow, x = CNF(stirred(FIELDS[name]()), 3, **TIGHT), points(5, 3)
    assert (flow.to_noise(x) - x).abs().max() > 0.1
    torch.testing.assert_close(flow.to_data(flow.to_noise(x)), x, rtol=0, atol=1e-6)
    closed, autodiff = (flow.log_prob(x, trace=trace) for trace in ("closed", "autodiff"))
    torch.testing.assert_close(closed, autodiff)
    torch.testing.assert_close(gradients(closed, flow), gradients(autodiff, flow))


@pytest.mark.parametrize("noise", ["rademacher", "gaussian"])
def test_hutchinson_is_right_in_the_mean_and_gives_way_in_evaluation(noise):
    flow = CNF(stirred(FIELDS["planar"]()), 3, "hutchinson", noise=noise, backend="eager")
    x = points(3)
    with torch.no_grad():
        estimates, exact = flow.log_prob(x.expand(4000, 3)), flow.log_prob(x, trace="closed")
        assert estimates.std() > 0.01
        assert abs(estimates.mean() - exact) < 4 * estimates.std() / math.sqrt(4000)
        assert flow.eval().log_prob(x) == exact
        assert flow.log_prob(x, trace="hutchinson") != exact


def test_one_probe_serves_a_whole_solve():
    # εᵀAε is tr A ± (A₁₂ + A₂₁) for signs. Fresh signs at each evaluation would give values in between.
    path = CNF(Linear(), 2, "hutchinson", **TIGHT).transport(points(50, 2), [0, 1])
    assert set(path.log_det[-1].round(decimals=6).tolist()) == {-2.0, 0.0}


def test_regularisers_match_their_integrals_in_both_directions():
    # For z′ = az, ∫‖f‖² dt = a(‖z(1)‖² − ‖z(0)‖²)/2, and ‖J‖² = 2a².
    extra = {"kinetic": 3.0, "jacobian": 5.0, "running_cost": lambda t, z: t.expand(len(z))}
    flow, z = CNF(Linear(0.5 * torch.eye(2).double()), 2, **extra, **TIGHT), points(4, 2)
    x = z * math.exp(0.5)
    wanted = 3 * 0.25 * (x.square() - z.square()).sum(1) + 5 * 0.5 + 0.5
    torch.testing.assert_close(flow.transport(z, [0, 1], regularize=True).cost, wanted, rtol=1e-6, atol=0)
    torch.testing.assert_close(likelihood_loss(flow, x) + flow.log_prob(x), wanted, rtol=1e-6, atol=0)


def test_a_context_shifts_the_density_and_gets_its_gradient():
    flow = CNF(Linear(torch.zeros(2, 2).double()), 2, **TIGHT)
    x, context = points(5, 1, 2), points(3, 2).requires_grad_()
    found = flow.log_prob(x, context)
    torch.testing.assert_close(found, MultivariateNormal(context, torch.eye(2).double()).log_prob(x))
    torch.testing.assert_close(torch.autograd.grad(found.sum(), context)[0], (x - context).sum(0))
    torch.testing.assert_close(flow.sample(4000, context).mean(0), context, rtol=0, atol=0.08)


def test_it_is_a_distribution():
    flow, context = CNF(Linear(), 2, **TIGHT), points(3, 2)
    given = flow.distribution(context)
    assert isinstance(given, torch.distributions.Distribution)
    assert (given.batch_shape, given.event_shape) == ((3,), (2,))
    x = given.rsample((4,))
    assert x.shape == (4, 3, 2) and x.requires_grad
    torch.testing.assert_close(given.log_prob(x), flow.log_prob(x, context))
    assert flow.distribution().expand((5,)).sample().shape == (5, 2)
    shifted = torch.distributions.TransformedDistribution(
        flow.distribution(), torch.distributions.AffineTransform(1.0, 1.0)
    )
    torch.testing.assert_close(shifted.log_prob(x + 1), gaussian().log_prob(x), rtol=1e-5, atol=1e-5)


def test_images():
    convolution, x = nn.Conv2d(2, 2, 3, padding=1, bias=False).double(), points(3, 2, 2, 2)
    matrix = convolution(torch.eye(8).double().reshape(8, 2, 2, 2)).flatten(1).T
    root = torch.matrix_exp(matrix)
    wanted = MultivariateNormal(torch.zeros(8).double(), root @ root.T).log_prob(x.flatten(1))
    flow = CNF(lambda t, z: convolution(z), (2, 2, 2), **TIGHT).double()
    torch.testing.assert_close(flow.log_prob(x), wanted, rtol=1e-6, atol=0)
    assert flow.sample(5).shape == (5, 2, 2, 2)
    assert flow.log_prob(x, trace="hutchinson").shape == flow_matching_loss(flow, x).shape == (3,)


def test_rows_that_share_a_clock_get_what_they_would_alone():
    field, x, context = stirred(FIELDS["planar"](context=2)), points(67, 3), points(67, 2)
    shared, alone = (CNF(field, 3, kinetic=0.1, **TIGHT, **extra) for extra in ({}, {"per_sample": True}))
    found, wanted = likelihood_loss(shared, x, context), likelihood_loss(alone, x, context)
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-6)
    x[41, 0] = math.nan
    with pytest.raises((SolveError, InputError), match="41"):
        shared.log_prob(x, context)


def test_a_subclass_does_not_inherit_a_closed_form_that_no_longer_fits():
    class Doubled(MLPField):
        def forward(self, t, z):
            return 2 * super().forward(t, z)

    flow, x = CNF(stirred(Doubled(2, (4,))), 2, backend="eager"), points(3, 2)
    assert torch.equal(flow.log_prob(x), flow.log_prob(x, trace="autodiff"))


def test_unusual_fields():
    def downhill(t, z):
        return torch.autograd.grad(-0.25 * z.square().sum(), z, create_graph=True)[0]

    x = points(3, 2)
    wanted = gaussian(-0.5 * torch.eye(2).double()).log_prob(x)
    for field in (downhill, lambda t, z: z.mul_(-0.5)):
        torch.testing.assert_close(CNF(field, 2, **TIGHT).log_prob(x), wanted, rtol=1e-6, atol=0)
    constant = CNF(lambda t, z: torch.ones_like(z), 2, **TIGHT)
    torch.testing.assert_close(constant.log_prob(x), constant.noise_log_prob(x - 1))


def test_gradient_modes_empty_batches_and_copies():
    flow, x = CNF(Linear(), 2, **TIGHT), points(3, 2)
    with torch.inference_mode():
        torch.testing.assert_close(flow.log_prob(x.clone()), gaussian().log_prob(x), rtol=1e-6, atol=0)
    score = torch.func.grad(lambda x: flow.log_prob(x).sum())(x)
    torch.testing.assert_close(score, -x @ gaussian().precision_matrix, rtol=1e-5, atol=1e-6)
    assert torch.equal(copy.deepcopy(flow)(x), flow(x))
    assert flow.log_prob(x[:0]).shape == (0,) and flow.sample(0).shape == (0, 2)


def test_reverse_kl_is_minus_log_z_at_the_target():
    loss = reverse_kl_loss(CNF(Linear(), 2, **TIGHT), lambda x: gaussian().log_prob(x) + 3, 5)
    torch.testing.assert_close(loss, torch.full((5,), -3.0).double(), rtol=1e-6, atol=0)


def test_flow_matching_is_zero_on_the_straight_path():
    flow, z = CNF(lambda t, z: z / (1 + t), 2), points(6, 2)
    assert flow_matching_loss(flow, 2 * z, noise=z).max() < 1e-25
    assert flow_matching_loss(flow, 3 * z, noise=z).min() > 1e-4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CNF(Linear(), 2, "cheap"), "Choose one of exact"),
        (lambda: CNF(Linear(), 2, "closed"), "with_trace"),
        (lambda: CNF(Linear(), 0), "features"),
        (lambda: CNF(Linear(), 2, args=(1,)), "context"),
        (lambda: CNF(Linear(), 2).log_prob(points(4, 3)), r"ends in \(2,\)"),
        (lambda: CNF(Linear(), 2).log_prob(points(4, 2), points(3, 2)), "broadcasts"),
        (lambda: CNF(lambda t, z: z[:, :1], 2, **TIGHT).log_prob(points(4, 2)), r"gave \(4, 1\)"),
        (lambda: CNF(MLPField(2, context=3), 2, backend="eager").sample(1), "context=3"),
        (lambda: reverse_kl_loss(CNF(Linear(), 2, **TIGHT), lambda x: x[:, :1], 3), "one value a point"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, t, z):
        return self.net(z) * t


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (FIELDS["planar"], {}),
        (Perceptron, {}),
        (FIELDS["two layers"], {"trace": "hutchinson", "kinetic": 0.1, "jacobian": 0.1}),
    ],
    ids=["closed", "autodiff", "hutchinson"],
)
def test_each_trace_runs_in_the_native_kernel(make, options):
    field, x, results = stirred(make()), points(70, 3), []
    for backend in ("native", "eager"):
        torch.manual_seed(1)
        loss = likelihood_loss(CNF(field, 3, backend=backend, step_size=0.25, **options), x)
        results.append((loss, gradients(loss, field)))
    torch.testing.assert_close(*results)


def test_a_trained_density_integrates_to_one():
    flow = CNF(MLPField(2, (32, 32)), 2, backend="eager")
    optimizer = torch.optim.Adam(flow.parameters(), 2e-2)

    def banana(n):
        z = torch.randn(n, 2)
        return torch.stack([z[:, 0], 0.4 * z[:, 1] + z[:, 0].abs() - 1], 1)

    for _ in range(300):
        optimizer.zero_grad()
        flow_matching_loss(flow, banana(256)).mean().backward()
        optimizer.step()
    axis = torch.linspace(-7, 7, 101)
    with torch.no_grad():
        assert flow.log_prob(torch.cartesian_prod(axis, axis)).exp().sum() * 0.14**2 == pytest.approx(
            1, abs=1e-3
        )
        entropy = math.log(2 * math.pi * math.e * 0.4)  # The nearest Gaussian is 0.59 above it.
        assert -flow.log_prob(banana(2000)).mean() < entropy + 0.2
