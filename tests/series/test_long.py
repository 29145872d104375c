"""Long series and driven systems: cycles, trends, inputs, and windows that do not grow."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest

from odeflow.cli import main
from odeflow.problem.errors import TableError
from odeflow.workflows.series import Forecaster, fit
from odeflow.workflows.series.cycles import find_periods
from odeflow.workflows.series.mixed.windows import Track
from odeflow.workflows.series.simulator import network
from tests.series.simulated import heated
from tests.series.tables import dataset, read, typed


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2))


def test_dated_months_keep_their_seasons_and_trend():
    month = np.arange(204)
    truth = 10 + 0.02 * month + 8 * np.cos(np.pi * month / 6) + 2 * np.sin(np.pi * month / 3)
    noise = np.random.default_rng(0).normal(size=len(month))
    table = pd.DataFrame({"date": pd.date_range("2000-01-01", periods=204, freq="MS"), "y": truth + noise})
    model = fit(table[:180], time="date", values="y", progress=False)
    assert "The last fifth of the series" in str(model)
    assert model.report.rmse.item() < model.report.seasonal_mean.item() < model.report.last_value.item()
    for history in (table[:180], table[177:180]):
        forecast = model.forecast(history, at=table[180:])
        assert rmse(forecast["mean"], truth[180:]) < 0.6
        assert table.y[180:].between(forecast.lower.to_numpy(), forecast.upper.to_numpy()).mean() > 0.8


@pytest.mark.parametrize("periods", [[], [17.3], [24, 168]])
def test_periods_are_found_through_gaps_noise_and_drift(periods):
    rng = np.random.default_rng(0)
    time = np.sort(rng.permutation(2000)[:1500]).astype(float)
    value = sum(np.sin(2 * np.pi * time / period) for period in periods) + 0.5 * rng.normal(size=len(time))
    found = find_periods(0 * time, time, value + np.cumsum(0.03 * rng.normal(size=len(time))))
    np.testing.assert_allclose(sorted(found), periods, rtol=5e-3)


@pytest.mark.parametrize("anchor", [0, 10, 2500, 4990, 5000])
def test_a_window_holds_all_that_is_near_and_reaches_the_ends(anchor):
    data = dataset(pd.DataFrame({"ID": 0, "TIME": range(5000), "DV": range(5000)}))
    (values,) = Track(data, 0, np.arange(5000)).windows(np.zeros(1, int), np.array([anchor]), 64).value
    assert len(set(values)) == 64
    assert set(values) >= set(range(max(anchor - 16, 0), min(anchor + 16, 5000)))
    assert max(abs(values - anchor)) >= 2499


@pytest.fixture(scope="module")
def heater(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heater")
    heated(300).to_csv(folder / "table.csv", index=False)
    flags = "--time t --values temperature --inputs power --steps 200 --quiet --out"
    with mock.patch.object(network, "ACTIVATIONS", network.ACTIVATIONS[:1]):  # fewer networks and kernels
        assert main(["fit", str(folder / "table.csv"), *flags.split(), str(folder / "model")]) == 0
        yield Forecaster.load(folder / "model")


NEW = heated(400, seed=1)


def test_a_driven_system_is_simulated_from_a_short_history(heater):
    forecast = heater.forecast(NEW[:20], at=NEW[20:][["t", "power"]])
    # The best linear model's error is two thirds of the spread.
    assert rmse(forecast["mean"], NEW.temperature[20:]) < 0.15 * NEW.temperature.std()


def test_future_inputs_may_be_in_either_table_and_hold_until_they_change(heater):
    expected = heater.forecast(NEW[:20], at=NEW[20:80])
    planned = NEW[:80].assign(temperature=NEW.temperature[:20])
    changes = NEW[20:80].assign(power=NEW.power.where(NEW.power.diff() != 0))
    for history, at in ((planned, NEW[20:80][["t"]]), (NEW[:20], changes)):
        pd.testing.assert_frame_equal(heater.forecast(history, at=at), expected, rtol=1e-4)


def test_a_forecast_depends_on_no_later_input(heater):
    other = NEW[20:80].assign(power=NEW.power.mask(NEW.t >= 50, 0.5))
    pd.testing.assert_frame_equal(
        *(heater.forecast(NEW[:20], at=at)[:30] for at in (NEW[20:80], other)), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("history", "request_", "message"),
    [
        (NEW[:20], {"until": 50}, "'power' of 'series' is not known up to 50.* --at table"),
        (NEW[:20], {"at": NEW[20:30][["t"]]}, "not known up to 29"),
        (NEW[:20], {"at": NEW[19:30].assign(power=7)}, "'power' of 7 at 19, where the history gives"),
        (NEW[:20].drop(columns="power"), {"at": NEW[20:30]}, "no column 'power'"),
        (NEW[:20].assign(power=np.nan), {"at": NEW[20:30]}, "no value of the input 'power'"),
    ],
)
def test_inputs_that_are_missing_or_clash_are_named(heater, history, request_, message):
    with pytest.raises(TableError, match=message):
        heater.forecast(history, **request_)


def test_an_input_may_be_one_of_the_names_and_have_rows_of_its_own(tmp_path):
    wide = read(typed(tmp_path, "ID,TIME,u,y / 1,0,3,1 / 1,1,3, / 1,1,5, / 1,2,,2"), values="y", inputs="u")
    long = read(
        typed(tmp_path, "ID,TIME,N,DV / 1,0,u,3 / 1,0,y,1 / 1,1,u,5 / 1,2,y,2"), names="N", inputs="u"
    )
    for reading in (wide, long):
        assert reading.records.inputs[["time", "value"]].to_numpy().tolist() == [[0, 3], [1, 5]]
        assert (reading.columns.variables, reading.rows.table.left_out) == (["y"], [])
