"""Values below a limit: their likelihood, what they say of the next value, and what a fit makes of them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from odeflow.nn import LatentODE, SeriesBatch
from odeflow.nn.latent.censoring import log_cdf, stand_ins
from odeflow.problem.errors import InputError
from odeflow.workflows.series import fit
from odeflow.workflows.training.loop import seeded


@pytest.mark.parametrize("tails", [None, 2.5, 8.0, 30.0])
def test_the_distribution_function_and_its_gradient_are_scipy_s(tails):
    x = torch.tensor([-30, -4, -0.3, 0, 0.3, 4], dtype=torch.float64, requires_grad=True)
    law, at = stats.t(tails) if tails else stats.norm(), x.detach().numpy()
    value = log_cdf(x, tails)
    np.testing.assert_allclose(value.detach(), law.logcdf(at), rtol=1e-7)
    slope = np.exp(law.logpdf(at) - law.logcdf(at))
    np.testing.assert_allclose(torch.autograd.grad(value.sum(), x)[0], slope, rtol=1e-6)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_stand_in_gives_the_truncated_normal_s_moments(side):
    limit = 1 + side * torch.tensor([[-3.0, 0, 2, 10]], dtype=torch.float64)
    measured, noise = stand_ins(torch.ones_like(limit), torch.full((4,), 4.0), limit, torch.full((4,), side))
    gain = 4 / (4 + noise)
    edge = (limit[0].numpy() - 1) / 2
    exact = stats.truncnorm(*((-np.inf, edge) if side < 0 else (edge, np.inf)), loc=1, scale=2)
    np.testing.assert_allclose(1 + gain * (measured[0] - 1), exact.mean(), rtol=1e-6)
    np.testing.assert_allclose(4 * (1 - gain), exact.var(), rtol=1e-6)


def layer_and_series(last, side):
    with seeded(0):
        layer = LatentODE(1, correlated=True, tails=8.0, backend="eager")
    values = torch.tensor([0.3, last])[:, None, None]
    return layer, SeriesBatch(
        torch.tensor([[0.1], [0.5]]), values, censored=torch.tensor([0, side])[:, None, None]
    )


def test_the_chances_of_below_and_above_one_limit_add_up_to_one():
    def loss(last, side):
        layer, series = layer_and_series(last, side)
        return layer(series, torch.tensor([[True], [False]]), torch.zeros(1, 8))

    chances = [(loss(torch.nan, 0) - loss(0.4, side)).exp().item() for side in (-1, 1)]
    assert min(chances) > 0.01
    assert sum(chances) == pytest.approx(1, abs=1e-5)


def test_a_limit_moves_the_forecast_only_if_it_is_news():
    def forecast(last, side):
        layer, series = layer_and_series(last, side)
        return layer.predict(series, torch.tensor([0.51])).mean.item()

    assert forecast(50.0, -1) == pytest.approx(forecast(torch.nan, 0), abs=1e-4)
    assert forecast(-2.0, -1) < forecast(torch.nan, 0) - 1 < forecast(2.0, 1) - 2


def test_a_misshapen_mask_is_refused():
    with pytest.raises(InputError, match="censored must hold"):
        replace(layer_and_series(0.0, 0)[1], censored=torch.zeros(2, 1))


def decay(subjects, seed):
    rng = np.random.default_rng(seed)
    time = np.array([1, 2, 4, 8, 12, 16, 24])
    start, rate = (size * np.exp(0.25 * rng.normal(size=(subjects, 1))) for size in (10, 0.2))
    conc = start * np.exp(-rate * time + 0.1 * rng.normal(size=(subjects, len(time))))
    return pd.DataFrame(
        {"id": np.repeat(range(subjects), len(time)), "time": np.tile(time, subjects), "conc": conc.ravel()}
    )


def test_a_fit_follows_the_curve_below_the_limit():
    table, new = decay(30, 0), decay(100, 1)
    table["conc"] = table.conc.astype(object).mask(table.conc < 1, "<1")
    model = fit(table, id="id", time="time", values="conc", steps=20, progress=False)
    later = new[new.time >= 16]
    forecast = model.forecast(new[new.time <= 4], at=later)
    # Dropping such values, or putting the limit in their place, leaves the forecast near 1.
    assert abs(forecast["mean"].mean() - later.conc.mean()) < 0.2 < 1 - later.conc.mean() - 0.4
    assert 0.85 < model.report.coverage.item() <= 1
