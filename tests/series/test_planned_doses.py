"""Forecasts from dosing records: the order of doses and samples, and the doses of the `at` table."""

import io

import numpy as np
import pandas as pd
import pytest

from odeflow.problem.errors import TableError
from odeflow.workflows.series import fit
from tests.series.simulated import dosing

ROLES = {"id": "id", "time": "time", "values": "conc", "dose": "dose", "progress": False}


def table(text, header="id,time,dose,conc"):
    return pd.read_csv(io.StringIO(f"{header} / {text}".replace(" / ", "\n")))


@pytest.fixture(scope="module")
def model():
    return fit(dosing(40), **ROLES, steps=20)


def means(model, history, at):
    return model.forecast(history, at=at)["mean"].to_numpy()


def test_a_planned_dose_raises_the_forecast_by_its_amount(model):
    history = pd.DataFrame(
        {"id": 7, "time": [0, 2.0], "dose": [100, None], "conc": [None, 10 * np.exp(-0.3)]}
    )
    at = pd.DataFrame({"id": 7, "time": [9, 10, 12], "dose": [0, 150, 0]})
    truth = 10 * np.exp(-0.15 * at.time) + 15 * (at.time >= 10) * np.exp(-0.15 * (at.time - 10))
    forecast = model.forecast(history, at=at)
    np.testing.assert_allclose(forecast["mean"], truth, rtol=0.15)
    assert forecast.id.tolist() == [7, 7, 7]


@pytest.mark.parametrize("trough", ["a,12,,1.7 / a,12,100,", "a,12,100,1.7"])
def test_a_trough_is_a_sample_just_before_the_dose(model, trough):
    at = table("a,12.01 / a,14", "id,time")
    earlier = means(model, table("a,0,100, / a,11.999,,1.7 / a,12,100,"), at)
    np.testing.assert_allclose(means(model, table(f"a,0,100, / {trough}"), at), earlier, rtol=5e-3)
    assert (means(model, table("a,0,100, / a,12,100, / a,12,,1.7"), at) < 0.7 * earlier).all()


def test_the_order_of_the_at_table_asks_for_a_trough_or_a_peak(model):
    history = table("a,0,100,")
    trough, peak = (
        means(model, history, table(rows)) for rows in ("a,12,, / a,12,100,", "a,12,100, / a,12,,")
    )
    np.testing.assert_allclose(trough, means(model, history, table("a,11.999,,")), rtol=5e-3)
    np.testing.assert_allclose(peak - trough, 10, rtol=0.2)


def test_after_training_on_troughs_a_dose_s_time_is_forecast_as_one():
    troughs = fit(table("a,0,100,0.1 / a,12,50,1.7 / a,24,100,1.1"), **ROLES, steps=1)
    history = table("b,0,100,0.1")
    before, after = means(troughs, history, table("b,12,100, / b,12.001,,"))
    assert before == pytest.approx(means(troughs, history, table("b,12,,")).item(), rel=1e-3)
    assert before != pytest.approx(after, rel=0.05)


def test_addl_in_either_table_is_the_doses_written_out(model):
    header, at = "id,time,dose,conc,ii,addl", table("a,2 / a,24", "id,time")
    written = means(model, table("a,0,100, / a,6,100, / a,12,100, / a,18,100,"), at)
    np.testing.assert_array_equal(means(model, table("a,0,100,,6,3", header), at), written)
    planned = table("a,6,100,,6,2 / a,2,,,, / a,24,,,,", header)
    np.testing.assert_allclose(means(model, table("a,0,100,"), planned)[1:], written, rtol=5e-3)


def test_each_table_may_have_its_own_unit_of_time(model):
    history = table("a,0,100, / a,1,,8", "id,time (h),dose,conc")
    forecast = model.forecast(history, at=table("a,150", "id,time (min)"))
    assert forecast.time.item() == 150
    assert forecast["mean"].item() == means(model, history, table("a,2.5", "id,time")).item()


def test_a_dose_in_both_tables_is_given_once_or_named(model):
    history = table("a,0,100,")
    once = means(model, history, table("a,0,100, / a,2,,"))[1]
    assert once == pytest.approx(means(model, history, table("a,2,,")).item(), rel=1e-3)
    with pytest.raises(TableError, match="'a' a dose of 200 at 0, where the history gives 100"):
        model.forecast(history, at=table("a,0,200, / a,2,,"))


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("id,time,AMT", "a,6,100", "column 'AMT'.* reads doses from a column 'dose'"),
        ("id,time,dose,evid", "a,6,100,0", "EVID says is no dose"),
        (
            "id,time,dose,rate",
            "a,0,100,4",
            "an infusion with a duration of 25 at 0, where the history gives 0",
        ),
        ("id,time", "A,6", "'a' and 'A'.*--id-case"),
    ],
)
def test_nothing_in_the_at_table_is_dropped_in_silence(model, header, row, message):
    with pytest.raises(TableError, match=message):
        model.forecast(table("a,0,100,"), at=table(row, header))
