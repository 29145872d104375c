"""The latent SDE, against the Gaussian process that a linear one is."""

import math

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

import odeflow
from odeflow.nn import LatentSDE, SeriesBatch
from tests.support import close

NAN = math.nan


def linear(sigma=0.5, **options):
    """The prior dz = -z dt + √2 dW from z(0) ~ N(0, 1), which is stationary; and x = z + noise."""
    model = LatentSDE(1, 1, drift=lambda t, z: -z, diffusion=lambda t, z: math.sqrt(2), **options)
    model.decoder.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    model.log_sigma.data *= math.log(sigma) / model.sigma.log().item()
    for tensor in [*model.decoder.parameters(), model.log_sigma, model.prior_start]:
        tensor.requires_grad_(False)
    return model


def law(times, sigma=0.5):
    lags = (times.T[:, None] - times.T[:, :, None]).abs()
    return MultivariateNormal(torch.zeros(len(times)), (-lags).exp() + sigma**2 * torch.eye(len(times)))


def drawn(size):
    times = torch.rand(4, size).sort(0).values
    return SeriesBatch(times, law(times).sample().T[..., None])


def test_samples_of_the_prior_have_its_covariance_and_repeat():
    times = torch.tensor([0, 0.013, 0.4, 1])[:, None].expand(4, 10_000)
    model, series = linear(), SeriesBatch(times, torch.zeros(4, 10_000, 1))
    first, second = (model.sample(series, torch.Generator().manual_seed(0)) for _ in range(2))
    assert first.equal(second)
    close(first[..., 0].cov(), law(times[:, :1]).covariance_matrix[0], 0.04)


def test_the_path_kl_is_the_integral_of_the_push_up_to_the_last_observation():
    """With a network that gives 1, the push is 1 / (0.1 + the time to the next observation)."""
    model = linear(step_size=0.01).double()
    for layer, bias in [(model.push[2], 1.0), (model.posterior_start, 0.0)]:
        layer.weight.data.zero_()
        layer.bias.data.fill_(bias)
    times = torch.tensor([[0.2, 0, 0.1], [0.2, 0.3, 0.2], [0.5, 0.6, 0.3]]).double()
    series = SeriesBatch(times, torch.tensor([[1, 1, NAN], [1, 1, NAN], [1, NAN, NAN]]).double()[..., None])
    losses = []
    for weight in (1, 0):
        torch.manual_seed(0)
        losses.append(model(series, weight))

    def until(steps):
        return (0.01 / 2 / (0.1 + 0.01 * torch.arange(1, steps + 1)) ** 2).sum()

    close(losses[0] - losses[1], [until(20) + until(30), until(30), 0], 1e-5)


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = linear(backend="native")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(250):
        optimizer.zero_grad()
        model(drawn(64)).mean().backward()
        optimizer.step()
    return model


def test_the_bound_comes_close_to_the_likelihood_and_does_not_pass_it(trained):
    series = drawn(8000)
    gap = trained(series) + law(series.times).log_prob(series.values[..., 0].T)
    assert -3 * gap.std() / math.sqrt(8000) < gap.mean() < 0.3


def test_forecasts_and_interpolations_are_the_gaussian_process_s(trained):
    series, times = drawn(50), torch.tensor([1.5, 0.5, 4.0])
    joint = law(torch.cat([series.times, times[:, None].expand(3, 50)])).covariance_matrix
    weights = joint[:, 4:, :4] @ joint[:, :4, :4].inverse()
    mean = (weights @ series.values.transpose(0, 1))[..., 0].T
    variance = (joint[:, 4:, 4:] - weights @ joint[:, :4, 4:]).diagonal(0, 1, 2).T
    forecast = trained.predict(series, times, 256)
    assert forecast.loc.equal(trained.predict(series, times, 256).loc)
    exact = Normal(mean[..., None], variance[..., None].sqrt())
    assert torch.distributions.kl_divergence(exact, forecast).mean((1, 2)).max() < 0.03


def test_every_weight_gets_a_finite_gradient_from_ragged_series():
    times = torch.tensor([[0, 0.1, 0.0], [0.3, 0.1, 0.0], [0.3, 0.45, 0.0]])
    values = torch.randn(3, 3, 2)
    values[2, 0] = values[0, 1, 0] = values[:, 2] = NAN
    model = LatentSDE(2)
    model(SeriesBatch(times, values)).sum().backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in model.parameters())


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (SeriesBatch(torch.zeros(1, 2), torch.ones(1, 2, 3)), "features=1"),
        (SeriesBatch(-torch.ones(1, 2), torch.ones(1, 2, 1)), "negative"),
        (SeriesBatch(torch.ones(1, 2), torch.ones(1, 2, 1), torch.ones(2, 1)), "Use LatentODE"),
    ],
)
def test_what_it_cannot_use_is_an_error(series, message):
    with pytest.raises(odeflow.InputError, match=message):
        LatentSDE(1)(series)
