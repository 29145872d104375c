"""Where each subject's clock starts, with dates and with numbers."""

import numpy as np
import pandas as pd
import pytest

from odeflow.problem.errors import InputError, OdeflowWarning, TableError
from odeflow.workflows.series import fit
from tests.series.tables import dataset

SPRING = pd.Timestamp("2024-03-01")


def plots(starts, seed=0, follows_calendar=False, visits=11):
    """Weekly heights of plants that are sown at each plot's first visit, or else all on day 0."""
    rng = np.random.default_rng(seed)
    day = np.asarray(starts, float)[:, None] + 7 * np.arange(visits)
    age = day if follows_calendar else day - day[:, :1]
    size = 100 * np.exp(0.05 * rng.normal(size=(len(day), 1)) + 0.03 * rng.normal(size=day.shape))
    height = size / (1 + np.exp((35 - age) / 8))
    return pd.DataFrame({"ID": np.repeat(range(len(day)), visits), "TIME": day.ravel(), "DV": height.ravel()})


def dated(table, **more):
    return table.assign(TIME=SPRING + pd.to_timedelta(table.TIME, "D"), **more)


STARTS = np.random.default_rng(1).integers(0, 28, 20)
STUDIES = {
    "one start": (plots([0] * 20), False, False),
    "some miss early visits": (plots(STARTS, follows_calendar=True), False, False),
    "enrolled within a month": (plots(STARTS), True, False),
    "enrolled over years": (plots(30 * STARTS), True, False),
    "short looks at one season": (plots(2 * STARTS, follows_calendar=True, visits=3), True, True),
}


@pytest.mark.parametrize(("table", "own", "entry"), STUDIES.values(), ids=STUDIES)
def test_the_origin_follows_the_records_and_dates_are_like_numbers(table, own, entry):
    numbers, dates = dataset(table), dataset(dated(table))
    assert (numbers.scaling.origin is None, numbers.scaling.entry is not None) == (own, entry)
    np.testing.assert_array_equal(dates.time, numbers.time)
    np.testing.assert_allclose(dates.covariates, numbers.covariates, atol=1e-6)


def test_a_column_of_origins_gives_the_days_since_it():
    table = plots(STARTS, follows_calendar=True)
    sown = 400 * table.ID
    moved = dated(table.assign(TIME=table.TIME + sown), sown=SPRING + pd.to_timedelta(sown, "D"))
    np.testing.assert_array_equal(dataset(moved, origin="sown").time, dataset(table, origin=0).time)
    for change, message in (
        (moved.TIME, "Give each subject one"),
        (moved.sown.mask(moved.ID == 3), "no 'sown' for '3'"),
    ):
        with pytest.raises(TableError, match=message):
            dataset(moved.assign(sown=change), origin="sown")


@pytest.mark.parametrize(
    ("origin", "message"), [("planted", "no column 'planted'"), ("12", "must be a date")]
)
def test_an_origin_that_cannot_be_used(origin, message):
    with pytest.raises(InputError, match=message):
        dataset(dated(plots([0, 0])), origin=origin)


def fitted(starts):
    return fit(dated(plots(starts)), id="ID", time="TIME", values="DV", steps=20, progress=False)


@pytest.fixture(scope="module")
def one_season():
    return fitted([0] * 20)


@pytest.fixture(scope="module")
def many_seasons():
    return fitted(30 * STARTS)


def assert_forecasts_the_last_visit(model, history, plot, **options):
    forecast = model.forecast(history, at=plot[-1:], **options)
    assert forecast["mean"].item() == pytest.approx(plot.DV.iloc[-1], rel=0.12)


def test_a_history_that_misses_early_visits_keeps_the_season_s_clock(one_season):
    plot = dated(plots([0], seed=1))
    assert_forecasts_the_last_visit(one_season, plot[3:6], plot)


def test_another_season_needs_its_origin(one_season):
    plot = dated(plots([365], seed=1), sown=SPRING + pd.Timedelta(days=365))
    with pytest.raises(TableError, match=r"starts at 2025-03-01.* from 2024-03-01 to 2024-05-10.*--origin"):
        one_season.forecast(plot[:6], at=plot[-1:])
    assert_forecasts_the_last_visit(one_season, plot[:6], plot, origin="first")
    for origin in ("sown", "2025-03-01", SPRING + pd.Timedelta(days=365)):
        assert_forecasts_the_last_visit(one_season, plot[3:6], plot, origin=origin)


def test_a_later_sowing_in_the_same_season_is_pointed_out(one_season):
    plot = dated(plots([42], seed=1))
    with pytest.warns(OdeflowWarning, match="like those at the start.*--origin first"):
        one_season.forecast(plot[:2], at=plot[2:3])


def test_own_clocks_refuse_a_history_that_starts_late_and_no_other(many_seasons):
    new = dated(plots(5000 + np.arange(40), seed=1))
    assert len(many_seasons.forecast(new.groupby("ID").head(4), at=new.groupby("ID").tail(1))) == 40
    plot = new[new.ID == 0]
    with pytest.raises(TableError, match=r"'0' seems to start at a later stage.* about 2\d(\.\d+)? days"):
        many_seasons.forecast(plot[3:6], at=plot[-1:])
    assert_forecasts_the_last_visit(many_seasons, pd.concat([plot[:1].assign(DV=np.nan), plot[3:6]]), plot)
    assert_forecasts_the_last_visit(many_seasons, plot[3:6], plot, origin=plot.TIME.iloc[0])
    assert len(many_seasons.forecast(plot[3:6], at=plot[6:7], origin="first")) == 1


def test_a_time_out_of_reach_comes_with_the_range(one_season):
    message = "2024-06-30 of '0' lies outside the training records, which run from 2024-03-01 to 2024-05-10"
    with pytest.warns(OdeflowWarning, match=message):
        one_season.forecast(dated(plots([0])), until="2024-06-30")


def test_samples_of_a_dated_model_count_days_from_the_origin(one_season):
    assert one_season.sample(50, [0, 70]).groupby("time").value.mean().tolist() == pytest.approx(
        [1.2, 99], abs=8
    )
