"""LatentODE against closed forms, and each series against itself alone."""

import math
from dataclasses import replace

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from odeflow.nn import LatentODE, SeriesBatch
from odeflow.nn.latent.noise import GAIN, ObservationNoise
from odeflow.problem.errors import InputError

NAN = math.nan


class Decay(torch.nn.Module):
    def forward(self, t, z):
        return -z


def model(**options):
    torch.manual_seed(0)
    return LatentODE(2, 3, 8, encoder_hidden=6, backend="eager", rtol=1e-8, atol=1e-9, **options).double()


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def series():
    """Two series, of three rows and of two, with gaps."""
    values = [[[1.0, NAN], [0.3, 0.2]], [[0.5, -1.0], [NAN, 0.7]], [[NAN, 0.1], [NAN, NAN]]]
    return SeriesBatch(tensor([[0.0, 0.2], [0.3, 0.5], [0.9, 0.5]]), tensor(values))


def start(latent_ode, code):
    return latent_ode.dynamics.start + latent_ode.dynamics.spread * code


def test_the_loss_is_the_negative_elbo():
    net, batch, noise = model(field=Decay()), series(), tensor([[0.3, -1, 0.5], [0, 2, 1]])
    q = net.encode(batch)
    z = start(net, q.loc + q.scale * noise) * torch.exp(-batch.times)[..., None]
    likelihood = Normal(net.decode(z)[0], net.noise.sigma, validate_args=False).log_prob(batch.values)
    expected = kl_divergence(q, Normal(0.0, 1.0)).sum(-1) - likelihood.nansum((0, 2))
    torch.testing.assert_close(net(batch, noise=noise), expected, rtol=1e-6, atol=0)


def test_a_constant_rate_gives_the_poisson_likelihood():
    plain, net, batch, noise = model(), model(poisson=True), series(), torch.zeros(2, 3)
    torch.nn.init.zeros_(net.intensity.linear.weight)
    rates = net.rate(batch, tensor([0.4]))[0]
    expected = batch.times[-1] * rates.sum(-1) - (batch.observed.sum(0) * rates.log()).sum(-1)
    torch.testing.assert_close(net(batch, noise=noise) - plain(batch, noise=noise), expected)


def test_doses_superpose_and_the_path_runs_both_ways():
    net, times = model(field=Decay()), tensor([0.7, -0.5, 0.0, 0.4, -0.1])
    dose_times, doses = tensor([[0.0, 0.1], [0.4, NAN]]), tensor([[2.0, 1.0], [3.0, 0.0]])
    batch = replace(series(), dose_times=dose_times, doses=doses)
    since = times[:, None, None] - dose_times
    left = torch.where(since >= 0, doses * torch.exp(-since), 0).sum(1)
    expected = start(net, net.encode(batch).loc) * torch.exp(-times)[:, None, None]
    torch.testing.assert_close(net.path(batch, times), expected + left[..., None] * net.dynamics.dose)


@pytest.mark.parametrize("encoder", ["rnn", "ode-rnn"])
def test_padding_and_neighbours_do_not_matter(encoder):
    net, batch, times = model(encoder=encoder, correlated=True), series(), tensor([1.0, 0.1])
    alone = SeriesBatch(batch.times[:2, 1:], batch.values[:2, 1:])
    together, single = net.predict(batch, times), net.predict(alone, times)
    torch.testing.assert_close(together.loc[:, 1:], single.loc)
    torch.testing.assert_close(together.scale[:, 1:], single.scale)
    net(batch, batch.times < 0.4).sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in net.encoder.parameters())


@pytest.mark.parametrize("encoder", ["rnn", "ode-rnn"])
def test_hidden_rows_do_not_reach_the_forecast(encoder):
    net, batch = model(encoder=encoder, correlated=True), series()
    context = batch.times < 0.1  # nothing at all of the second series
    changed = replace(batch, values=batch.values + 5 * ~context[..., None])
    hidden = batch.observed & ~context[..., None]
    torch.testing.assert_close(*(net.predict_cells(b, context, hidden) for b in (batch, changed)))


@pytest.mark.parametrize(("rows", "target", "neighbours"), [(6, 2, [0, 1, 3, 4, 5]), (14, 13, range(5, 13))])
def test_conditioning_matches_the_gaussian_formula(rows, target, neighbours):
    torch.manual_seed(0)
    noise, near = ObservationNoise(2).double(), list(neighbours)
    torch.nn.init.normal_(noise.log_shape, std=0.3)
    times = torch.rand(rows, 3, dtype=torch.float64).sort(0).values
    size, residuals = torch.rand(rows, 3, 2, 2).double(), torch.rand(rows, 3, 2).double()
    wanted = torch.zeros(rows, 3, 2, dtype=torch.bool)
    wanted[target, 2, 1] = True
    mean, variance = noise.condition(times, residuals[None], size, ~wanted, wanted)
    short, long, odds, knee = (GAIN * noise.log_shape[1]).exp()
    clock, (a, b) = (times[:, 2] / knee).asinh() / (1 / knee).asinh(), size[:, 2, 1].T
    lag, w = (clock[:, None] - clock).abs(), odds / (1 + odds)
    lasting = w + (1 - w) * (1 + lag / long) * (-lag / long).exp()
    covariance = a[:, None] * a * (-lag / short).exp() + b[:, None] * b * lasting
    covariance = covariance + noise.sigma[1] ** 2 * torch.eye(rows, dtype=torch.float64)
    weights = torch.linalg.solve(covariance[near][:, near], covariance[near, target])
    assert mean.item() == pytest.approx((weights @ residuals[near, 2, 1]).item())
    assert variance.item() == pytest.approx(
        (covariance[target, target] - weights @ covariance[near, target]).item()
    )


def test_sampled_noise_has_the_stated_covariance():
    noise, times = ObservationNoise(1), torch.tensor([[0.0], [0.5]]).expand(2, 20_000)
    drawn = noise.sample(times, torch.full((2, 20_000, 1, 2), 0.7), torch.Generator().manual_seed(0))
    size = torch.full((2,), 0.7)
    expected = noise.drift(
        torch.tensor(0), times[:, :1], size, times[:, 0], size
    ) + noise.sigma**2 * torch.eye(2)
    torch.testing.assert_close(drawn[..., 0].cov(), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: replace(b, times=b.times.flip(0)), "Sort each column"),
        (lambda b: replace(b, values=b.values[:2]), r"\(T, B, V\)"),
        (lambda b: replace(b, doses=torch.ones(1, 2)), "together"),
        (lambda b: model(covariates=1)(b), "covariates=1"),
        (lambda b: model(encoder="lstm"), "'ode-rnn'"),
        (lambda b: model().rate(b, b.times), "poisson=True"),
    ],
)
def test_bad_input_is_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(series())
