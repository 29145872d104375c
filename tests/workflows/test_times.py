"""Times in every notation give the numbers that they stand for, or an error that names the flag."""

import numpy as np
import pandas as pd
import pytest

from odeflow.problem.errors import InputError, TableError
from odeflow.workflows.tables import TableFormat, read_table
from odeflow.workflows.tables.times import read_times


def times(cells, name="when", usual=None, **form):
    return read_times(read_table(pd.DataFrame({name: cells}), form=TableFormat(**form)), name, usual)


@pytest.mark.parametrize(
    "dates",
    [
        ["1970-01-02", "1970-01-31"],
        ["1970-01-02T01:00+01:00", "1970-01-31 00:00:00Z"],
        ["02/01/1970", "31/01/1970"],
        ["1/2/1970", "1/31/1970"],
        ["1/2/70", "1/31/70"],
        ["1970/1/2", "1970/1/31"],
        ["02.01.1970", "31.01.1970"],
        ["2 Jan 1970", "31 Jan 1970"],
        ["2-Jan-70", "31-Jan-70"],
        ["02JAN1970", "31JAN1970"],
        ["January 2nd, 1970", "January 31st, 1970"],
        ["Fri 2 Jan 1970", "Sat 31 Jan 1970"],
        ["19700102", "19700131"],
        [19700102, 19700131],
        [2011970, 31011970],
        ["02/01/1970 01:00 +0100", "31/01/1970 00:00 UTC"],
    ],
)
def test_dates_become_days(dates):
    read = times(dates)
    assert (read.values.tolist(), read.notation) == ([1, 30], "dates")


@pytest.mark.parametrize(
    "stamps",
    [
        ["1970-01-02 06:00", "1970-01-31 18:00"],
        ["1970-01-02 6:00 AM", "1970-01-31 6:00 PM"],
        ["1/2/70 6:00 AM", "1/31/70 6:00:00 pm"],
        ["Jan 2, 1970, 6 a.m.", "Jan 31, 1970, 6 p.m."],
        ["02.01.1970 06:00", "31.01.1970 18:00"],
        ["02JAN1970:06:00:00", "31JAN1970:18:00:00"],
        ["197001020600", "197001311800"],
    ],
)
def test_a_time_of_day_is_a_part_of_one(stamps):
    assert times(stamps).values.tolist() == [1.25, 30.75]


@pytest.mark.parametrize(
    ("cells", "expected", "unit"),
    [
        (["0", "0:30", "1:15:00", "36:00", "-0:15"], [0, 0.5, 1.25, 36, -0.25], "h"),
        (["12:00 AM", "8:30 am", "12:00 PM", "1 pm"], [0, 8.5, 12, 13], "h"),
        (["0", "30 min", "1 h", "1h30", "2 hr 15 min", "1 d"], [0, 0.5, 1, 1.5, 2.25, 24], "h"),
        (["15min", "90 minutes"], [15, 90], "min"),
        (["0,5 h", "2 h"], [0.5, 2], "h"),
        (["Day -1", "Day 3", "D7"], [-1, 3, 7], "days"),
        (["Day 3", "Week 2"], [3, 14], "days"),
        (
            ["0 days 00:30:00", "1 days 06:00:00", "-1 days +23:00:00", "2 days, 1:00:00"],
            [0.5, 30, -1, 49],
            "h",
        ),
        (["PT30M", "P1DT2H"], [0.5, 26], "h"),
        (pd.to_timedelta([0.5, 30], "h"), [0.5, 30], "h"),
        (pd.to_timedelta([1, 3], "D"), [1, 3], "days"),
    ],
)
def test_clock_times_and_durations(cells, expected, unit):
    read = times(cells)
    assert (read.values.tolist(), read.unit) == (expected, unit)


def test_a_heading_gives_the_unit():
    names = ["Time (min)", "time_h", "Days", "y", "Time"]
    assert [times([1], name).unit for name in names] == ["min", "h", "days", None, None]
    assert times(["1:30", "1:00:00"], "Time (min)").values.tolist() == [1.5, 60]
    assert times(["1:30"], time_unit="min").values.tolist() == [90]


@pytest.mark.parametrize("cells", [[1.7e9, 1.7e9 + 60], [20240131, 20240132], [1990, 2024], [45351, 45358]])
def test_other_large_numbers_stay_numbers(cells):
    assert times(cells).values.tolist() == cells


@pytest.mark.parametrize(
    ("cells", "message", "form", "expected"),
    [
        (["01/01/1970", "01/02/1970"], "day or the month first", {"date_format": "%d/%m/%Y"}, [0, 31]),
        (
            ["1/1/70 6:00", "1/2/70 6:00"],
            "'%d/%m/%y' or '%m/%d/%y'",
            {"date_format": "%m/%d/%y"},
            [0.25, 1.25],
        ),
        (["13-01-13", "13-01-20"], "the year first", {"date_format": "%y-%m-%d"}, [15718, 15725]),
        (
            [700102, 700105, 700110, 700131, 700201],
            "may be a date",
            {"date_format": "%y%m%d"},
            [1, 4, 9, 30, 31],
        ),
        (["30 min", "1 h", "2"], "has no unit", {"time_unit": "h"}, [0.5, 1, 2]),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(cells, message, form, expected):
    with pytest.raises(TableError, match=message):
        times(cells)
    np.testing.assert_array_equal(times(cells, **form).values, expected)


def test_the_usual_pattern_settles_a_tie_and_nothing_else():
    assert times(["01/02/1970"], usual="%m/%d/%Y").values.tolist() == [1]
    assert times(["31/01/1970"], usual="%m/%d/%Y").values.tolist() == [30]


@pytest.mark.parametrize(
    "cells", [["0:30", "1:00", "soon"], ["0:30", "1:00", "1:75"], ["1970-01-02", "1970-01-03", "1970-02-30"]]
)
def test_a_bad_cell_is_named(cells):
    with pytest.raises(TableError, match=f"row 2, column 'when': '{cells[2]}'"):
        times(cells)


def test_an_unknown_unit_is_refused():
    with pytest.raises(InputError, match="no time unit 'fortnights'"):
        TableFormat(time_unit="fortnights")
