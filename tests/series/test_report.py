"""The baselines, the weights and widths that held-out forecasts choose, and what the report says of them."""

import numpy as np
import pandas as pd
import pytest

from odeflow.workflows.series import baselines, choosing, fitting
from odeflow.workflows.series.bands import Blend
from odeflow.workflows.series.baselines import Population, mean_curve
from odeflow.workflows.series.holdout import split
from odeflow.workflows.series.mixed.links import MixedLink
from odeflow.workflows.series.mixed.member import MixedMember
from odeflow.workflows.series.pool import Forecasts, Pool
from odeflow.workflows.series.report import describe
from tests.series.simulated import growth, heated
from tests.series.tables import dataset


def frame(rows):
    return pd.DataFrame(rows, columns=["subject", "time", "value"])


def test_the_mean_curve_is_shifted_and_scaled_to_the_last_value():
    assert mean_curve(
        np.array([0, 0, 2, 2.0]), np.array([1, 3, 5, 7.0]), 2, np.array([0, 1, 9])
    ).tolist() == [2, 4, 6]
    population = Population.fit(frame([(0, 0, 1), (0, 2, 5), (1, 0, 3), (1, 2, 7.0)]), np.zeros((4, 0)))
    found = population.forecast(
        frame([(2, 0, 9), (2, 1, 8.0)]), frame([(2, 2, 0), (3, 2, 0)]), np.zeros((4, 0))
    )
    expected = {"last_value": [8, 6], "mean_curve": [6, 6], "shifted_curve": [10, 6], "scaled_curve": [12, 6]}
    assert {name: found[name].tolist() for name in expected} == expected


def test_the_linear_mixed_model_is_the_best_linear_predictor():
    rng = np.random.default_rng(0)
    time = np.arange(5.0)
    spread = np.array([[4, 0.5], [0.5, 0.25]])
    lines = np.c_[np.ones(5), time]
    covariate = rng.normal(size=(1501, 1))
    y = (
        3
        + 2 * time
        + covariate
        + rng.multivariate_normal([0, 0], spread, 1501) @ lines.T
        + rng.normal(size=(1501, 5))
    )
    table = pd.DataFrame(
        {"subject": np.repeat(range(1501), 5), "time": np.tile(time, 1501), "value": y.ravel()}
    )
    found = Population.fit(table[:-5], covariate).forecast(table[-5:-2], table[-2:], covariate)["mixed_model"]
    covariance = lines @ spread @ lines.T + np.eye(5)
    mean = 3 + 2 * time + covariate[-1]
    best = mean[3:] + covariance[3:, :3] @ np.linalg.solve(covariance[:3, :3], (y[-1] - mean)[:3])
    np.testing.assert_allclose(found, best, atol=0.15)


def test_a_single_series_baselines_continue_an_exact_cycle():
    time = np.arange(130.0)
    series = pd.DataFrame({"time": time, "value": 5 + np.sin(time * np.pi / 5)})
    found = baselines.alone(series[:100], series[100:])
    for name in ("seasonal_mean", "autoregression"):
        np.testing.assert_allclose(found[name], series.value[100:], atol=1e-6)


def test_the_mean_is_the_distribution_s_and_not_its_median():
    pool = Pool({"proportional": MixedMember([MixedLink(1e-6, np.log(2e6), top=1e9)], [])}, None)
    one = np.ones((1, 1))
    forecasts = Forecasts(
        one, one / 2, 0 * one, one > 0, np.zeros(1, int), *np.ones((3, 1)), np.zeros(1), one[0] > 0
    )
    found = Blend(np.ones((2, 1, 1)), np.full((2, 1), 1.645)).bands(pool, forecasts)
    np.testing.assert_allclose(found.iloc[0], np.exp([1.125, 1 - 0.8225, 1 + 0.8225, 1]), rtol=1e-6)


def test_a_wider_band_leaves_the_mean_where_it_is():
    table = growth(6)
    model = fitting.fit(table, id="animal", time="age", values="weight", steps=1, progress=False)
    usual = model.forecast(table[:2], at=table[2:8])
    model._blend.widths[:] *= 4
    wide = model.forecast(table[:2], at=table[2:8])
    assert wide["mean"].tolist() == usual["mean"].tolist()
    assert (wide.upper > usual.upper).all()


def test_calibration_finds_each_variable_s_width_and_allows_for_few_subjects():
    variable = np.arange(40_000) % 2
    errors = np.random.default_rng(0).normal(size=len(variable)) * (1 + variable)
    np.testing.assert_allclose(choosing.calibrate(errors, variable, 2, 1000), [1.645, 3.29], rtol=0.02)
    assert choosing.calibrate(errors, variable, 2, 5)[0] > 1.75


def test_stacking_weighs_by_precision_and_drops_what_only_adds_error():
    first, second, more = np.random.default_rng(0).normal(size=(3, 20_000))
    weights = choosing.stacked(np.array([first, 2 * second, 2 * first + more]), np.ones(3, bool), ridge=0)
    np.testing.assert_allclose(weights, [0.8, 0.2, 0], atol=0.02)


@pytest.mark.parametrize(
    "data",
    [dataset(growth(12), "animal", "age", "weight"), dataset(heated(60), (), "t", "temperature")],
    ids=["subjects", "one series"],
)
def test_the_values_that_are_reported_choose_nothing(data, monkeypatch):
    """The judged values change, so their bands may change only if they had a say in them."""
    held = split(data, 0)
    trial = next(trial for trial in reversed(held.trials) if trial.reported)
    assert not held.trains(trial.fold)[trial.targets].any()
    blends = []
    monkeypatch.setattr(fitting, "evaluate", lambda *given: blends.append(given[-1][trial.fold]))
    pools = fitting._pools(data, held, None, None)
    monkeypatch.setattr(fitting, "_pools", lambda *_: pools)
    for _ in range(2):
        fitting._judged(data, held, None, {})
        data.value[trial.targets] += 1
    np.testing.assert_array_equal(blends[0].weights, blends[1].weights)
    np.testing.assert_array_equal(blends[0].widths, blends[1].widths)


def test_the_report_says_when_a_baseline_wins_or_ties():
    names = ["variable", "subjects", "forecasts", "rmse", "last_value", "mixed_model", "coverage"]
    rows = [
        ["x", 40, 99, 2.0, 1.5, 1.0, 0.9],
        ["y", 40, 99, 1.0, 2.0, 3.0, 0.6],
        ["z", 40, 99, 1.0, 1.01, 3.0, 0.9],
    ]
    assert describe(pd.DataFrame(rows, columns=names)).splitlines()[-3:] == [
        "The model loses to a linear mixed model on: x.",
        "The model does no better than the last value on: z.",
        "The bands are too narrow for: y.",
    ]
