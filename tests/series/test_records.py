"""From a table to the model's units: layouts and transforms. Nothing here is trained."""

import numpy as np
import pandas as pd
import pytest
import torch

from odeflow.problem.errors import InputError, OdeflowWarning
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.reading import read_training_table
from odeflow.workflows.series.scaling import Scaling, Transform

WIDE = pd.DataFrame(
    {
        "id": ["b", "a", "a", "a", "b"],
        "t": [1.0, 2.0, 0.0, 2.0, 4.0],
        "x": [1.0, 5.0, 2.0, 3.0, None],
        "y": [7.0, 8.0, None, None, 9.0],
        "sex": ["F", "m", None, "M", "f"],
    }
)
COLUMNS = Columns("id", "t", ["x", "y"], covariates=["sex"])


def dataset(frame, columns=COLUMNS):
    read = read_training_table(frame, columns)
    return Dataset(read.records, read.columns, Scaling.fit(read.records, read.columns))


def batch(frame, columns=COLUMNS):
    return vars(dataset(frame, columns).batch(np.arange(2), torch.device("cpu"))[0])


def test_each_series_keeps_its_own_times_and_repeats():
    data = dataset(WIDE)
    series, visit = data.batch(np.arange(2), torch.device("cpu"))
    np.testing.assert_allclose(series.times * data.scaling.span, [[0, 1], [2, 4], [2, 4]], rtol=1e-6)
    x = data.scaling.variables[0].inverse(series.values[..., 0].numpy())
    np.testing.assert_allclose(x, [[2, 1], [3, np.nan], [5, np.nan]], rtol=1e-6)
    assert visit[:, 0].tolist() == [0, 1, 1]
    assert series.covariates.tolist() == [[0, 1], [1, 0]]


def test_order_layout_and_time_offset_leave_no_trace():
    long = WIDE.melt(["id", "t", "sex"], var_name="name")
    for other in (
        batch(WIDE[::-1]),
        batch(WIDE.assign(t=WIDE.t + 1.7e9)),
        batch(long, Columns("id", "t", ["value"], names="name", covariates=["sex"])),
    ):
        torch.testing.assert_close(other, batch(WIDE), equal_nan=True, rtol=0, atol=0)


def test_names_may_be_sodium_or_a_covariate():
    frame = pd.DataFrame(
        {"id": 1, "t": [0, 0, 1, 1], "name": ["Age", "Na", "Na", "K"], "v": [60, 140, 138, None]}
    )
    read = read_training_table(frame, Columns("id", "t", ["v"], "name", ["age"]))
    assert (read.columns.variables, read.records.observations.value.tolist()) == (["Na"], [140, 138])
    assert read.records.covariates.age.tolist() == [60]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t": [1, None, 0, 2, 4]}, "row 1, column 't': the empty cell is missing"),
        ({"id": ["b", "a", " ", "a", "b"]}, "row 2, column 'id'"),
        ({"id": list("abcde")}, "two different times"),
        ({"y": None}, "no values for 'y'"),
        ({"sex": [1, 1, "one", 2, 2]}, "row 2, column 'sex': 'one' is not a number"),
        ({"sex": None}, "'sex' has no values"),
    ],
)
def test_tables_that_cannot_be_used(change, message):
    with pytest.raises(InputError, match=message):
        dataset(WIDE.assign(**change))


def test_doubtful_columns_are_pointed_out():
    with pytest.warns(OdeflowWarning, match="'sex' changes within 'a'"):
        dataset(WIDE.assign(sex=list("fmfmf")))
    with pytest.warns(OdeflowWarning, match="each counts as a new dose"):
        dataset(WIDE.assign(amt=5), Columns("id", "t", ["x"], dose="amt"))


def test_skewed_variables_are_logged_even_with_zeros_and_symmetric_ones_are_not():
    normal, times = np.random.default_rng(0).normal(size=2000), np.zeros(2000)
    skewed = np.where(normal > -2.5, np.exp(normal), 0)
    transform = Transform.fit(skewed, times, 100)
    assert abs(pd.Series(transform.forward(skewed)).skew()) < pd.Series(skewed).skew() / 5
    y = np.array([-1, 0, 0.01, 3, 1e4])
    np.testing.assert_allclose(transform.inverse(transform.forward(y)), y, atol=1e-12)
    assert Transform.fit(5 + normal, times, 100).knee is None
