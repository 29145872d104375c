"""Fitted models: do they forecast new subjects, and do they keep their word about tables and bands?"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from odeflow.problem.errors import InputError, OdeflowWarning, TableError
from odeflow.workflows.series import Forecaster, fit
from tests.series.simulated import growth

GROWTH = {"id": "animal", "time": "age", "values": "weight", "covariates": "group", "progress": False}
STORED = Path(__file__).parent / "stored"
NEW = growth(100, seed=1)
HISTORY, FUTURE = NEW[NEW.age < 10], NEW[NEW.age >= 10]


@pytest.fixture(scope="module")
def model():
    return fit(growth(30), **GROWTH, steps=40)


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2))


def scored(model, history, future):
    forecast = model.forecast(history, at=future)
    return future.merge(forecast, left_on=["animal", "age"], right_on=["id", "time"], validate="m:1")


def test_it_forecasts_new_subjects_with_honest_bands(model):
    result = scored(model, HISTORY, FUTURE)
    best_curve = np.polynomial.Polynomial.fit(FUTURE.age, FUTURE.weight, 3)(FUTURE.age)
    assert len(result) == len(FUTURE)
    assert rmse(result["mean"], result.weight) < 0.4 * rmse(best_curve, FUTURE.weight)
    assert 0.82 < result.weight.between(result.lower, result.upper).mean() < 0.97
    assert (model.report.rmse < model.report[["last_value", "mean_curve"]].min(axis=1)).all()


@pytest.mark.parametrize("hidden", [NEW.age < 7, NEW.age.between(7, 13)], ids=["backward", "between"])
def test_it_also_looks_back_and_interpolates(model, hidden):
    result = scored(model, NEW[~hidden], NEW[hidden])
    assert rmse(np.log(result["mean"]), np.log(result.weight)) < 0.13  # subjects differ by 0.29


def test_a_forecast_depends_on_no_other_subject_or_query(model):
    together = model.forecast(HISTORY, at=FUTURE[::-1])
    alone = model.forecast(HISTORY[HISTORY.animal == "099"], at=FUTURE[-1:])
    pd.testing.assert_frame_equal(together[:1], alone, rtol=2e-3)


def test_a_subject_with_no_measurement_gets_the_wide_forecast_of_its_group(model):
    # The training animals, as they vary less than the population does, which no model of them can know.
    herd = growth(30)
    result = scored(model, herd.drop_duplicates("animal").assign(weight=None), herd)
    assert 0.85 < result.weight.between(result.lower, result.upper).mean() < 0.95
    history = pd.DataFrame({"animal": ["a", "b"], "age": 0, "weight": None, "group": ["control", "fed"]})
    control, fed = model.forecast(history, at=history.assign(age=18)).itertuples()
    assert control.mean < fed.mean


def test_until_runs_from_the_last_observation_or_back_from_the_first(model):
    history = HISTORY[HISTORY.animal == "000"]
    np.testing.assert_allclose(
        model.forecast(history, until=20).time, np.linspace(history.age.max(), 20, 51)[1:]
    )
    earlier = model.forecast(history, until=-1)
    assert earlier.time.min() == -1
    assert (
        (earlier.lower > 0) & (earlier.lower <= earlier["mean"]) & (earlier["mean"] <= earlier.upper)
    ).all()


def test_samples_look_like_the_data(model):
    drawn = model.sample(400, [17.0], like=NEW)
    real = NEW.weight[NEW.age.between(15, 19)]
    assert drawn.value.mean() == pytest.approx(real.mean(), rel=0.12)
    assert drawn.value.std() == pytest.approx(real.std(), rel=0.4)
    pd.testing.assert_frame_equal(model.sample(3, seed=5), model.sample(3, seed=5))


def test_a_saved_model_forecasts_the_same(model, tmp_path):
    model.save(tmp_path / "m")
    loaded = Forecaster.load(tmp_path / "m")
    pd.testing.assert_frame_equal(
        *(m.forecast(HISTORY[:8], until=20) for m in (model, loaded)), check_exact=True
    )
    assert str(loaded) == str(model)
    assert (tmp_path / "m/forecasts.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("folder", "tables"),
    [
        ("format-1", ""),
        ("format-1-dated", "dated-"),
        ("format-2", "nonmem-"),
        ("format-3", "infused-"),
        ("format-3-driven", "driven-"),
    ],
)
def test_a_stored_model_still_gives_its_forecast(folder, tables, monkeypatch):
    monkeypatch.setenv("ODEFLOW_COMPILE", "0")  # a few steps do not repay a kernel for each
    history, expected = STORED / f"{tables}history.csv", STORED / f"{tables}forecast.csv"
    forecast = Forecaster.load(STORED / folder).forecast(history, at=history)
    expected = pd.read_csv(expected, dtype={"id": str}, parse_dates=["time"] if "dated" in folder else None)
    pd.testing.assert_frame_equal(forecast, expected, rtol=5e-3, check_dtype=False)


def test_a_stored_latent_ode_takes_an_infusion_and_refuses_a_steady_state(monkeypatch):
    monkeypatch.setenv("ODEFLOW_COMPILE", "0")
    model = Forecaster.load(STORED / "format-2")
    history = pd.DataFrame({"ID": "a", "OCC": 1, "TIME": [0, 6], "AMT": [100, 0], "DV": np.nan, "HER2": "+"})
    dosed = history.AMT > 0
    bolus, infused = (
        model.forecast(history.assign(DUR=dur * dosed), at=history[-1:].drop(columns="AMT"))
        for dur in (0, 1e-3)
    )
    pd.testing.assert_frame_equal(bolus, infused, rtol=0.02)
    with pytest.raises(TableError, match=r"steady state.*Fit it again"):
        model.forecast(history.assign(SS=1 * dosed, II=12 * dosed), until=30)


def test_growth_goes_on_beyond_the_training_values():
    rng = np.random.default_rng(0)
    size = rng.uniform(0.5, 2, (20, 1)) * np.exp(0.4 * np.arange(9) + 0.02 * rng.normal(size=(20, 9)))
    table = pd.DataFrame({"id": np.repeat(range(20), 9), "t": np.tile(range(9), 20), "n": size.ravel()})
    model = fit(table, id="id", time="t", values="n", steps=10, progress=False)
    history = pd.DataFrame([("late", t, np.exp(0.4 * t)) for t in range(9)], columns=["id", "t", "n"])
    history = pd.concat([history, history[:5].assign(id="large", n=4 * history.n[:5])])
    forecast = model.forecast(history, at=pd.DataFrame({"id": ["late", "late", "large"], "t": [8.01, 10, 8]}))
    np.testing.assert_allclose(forecast["mean"], [np.exp(3.204), np.exp(4), 4 * np.exp(3.2)], rtol=0.03)
    width = forecast.upper / forecast.lower - 1
    assert width[1] > 1.2 * width[0]


def test_a_subject_s_slope_carries_on():
    rng = np.random.default_rng(0)
    y = (
        rng.normal(size=(25, 1)) * 3
        + rng.normal(size=(25, 1)) * np.arange(8)
        + 0.2 * rng.normal(size=(25, 8))
    )
    table = pd.DataFrame({"id": np.repeat(range(25), 8), "t": np.tile(range(8), 25), "y": y.ravel()})
    model = fit(table, id="id", time="t", values="y", steps=10, progress=False)
    history = pd.DataFrame({"id": "new", "t": range(4), "y": 1 - 1.5 * np.arange(4)})
    assert model.forecast(history, at=history[:1].assign(t=7))["mean"].item() == pytest.approx(-9.5, abs=0.5)


@pytest.mark.parametrize(
    ("history", "request_", "message"),
    [
        (HISTORY.assign(group="starved"), {"until": 20}, "'starved' counts as missing"),
        (HISTORY.assign(weight=HISTORY.weight * 1000), {"until": 20}, "far outside the usual range"),
        (HISTORY, {"until": 60}, "outside the training records"),
        (HISTORY, {"at": FUTURE[:8]}, "no rows for '001'"),
    ],
)
def test_doubtful_forecasts_warn(model, history, request_, message):
    with pytest.warns(OdeflowWarning, match=message):
        forecast = model.forecast(history[history.animal == "000"], **request_)
    assert np.isfinite(forecast[["mean", "lower", "upper"]]).all(axis=None)


def test_one_wild_value_is_a_typo_and_two_are_believed(model):
    history = HISTORY[HISTORY.animal == "000"]

    def next_value(wild):
        factors = np.where(np.arange(len(history))[::-1] < wild, 1000, 1)
        with pytest.warns(OdeflowWarning, match="far outside the usual range"):
            forecast = model.forecast(
                history.assign(weight=history.weight * factors), until=history.age.max() + 0.5
            )
        return forecast["mean"].iloc[-1] / history.weight.iloc[-1]

    assert next_value(1) < 50
    assert next_value(len(history)) > 500


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({}, "exactly one"),
        ({"until": "soon"}, "must be a number"),
        ({"until": 1e9}, "Check their units"),
        ({"at": FUTURE.assign(animal="x")}, "no id in the DataFrame is in the history"),
        ({"at": FUTURE.assign(age="2024-01-01")}, "times are numbers"),
    ],
)
def test_bad_requests_are_named(model, request_, message):
    with pytest.raises(InputError, match=message):
        model.forecast(HISTORY, **request_)


def test_the_other_encoder_and_the_poisson_likelihood():
    model = fit(growth(2, visits=4), **GROWTH, encoder="ode-rnn", poisson=True, steps=2)
    assert np.isfinite(model.report.rmse).all()


def test_a_short_dated_series():
    dates = pd.date_range("2024-03-01", periods=4, tz="Asia/Tokyo")
    table = pd.DataFrame({"id": "only", "day": dates, "x": [1.0, -2.0, 3.0, 2.0]})
    model = fit(table, id="id", time="day", values="x", progress=False)
    assert "Too little to hold any out" in str(model)
    assert model.forecast(table[:2], at=table[2:]).time.tolist() == dates[2:].tolist()
