"""Small tables, typed as text, and what the workflow reads from them."""

import textwrap

import pandas as pd

from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.reading import read_training_table
from odeflow.workflows.series.scaling import Scaling
from odeflow.workflows.tables import TableFormat


def typed(folder, text, name="table.csv"):
    """Saves a CSV file, in whose text " / " also ends a line."""
    (folder / name).write_text(textwrap.dedent(text).strip().replace(" / ", "\n") + "\n", encoding="utf-8")
    return folder / name


def read(source, id="ID", time="TIME", values="DV", form=None, origin=None, **roles):
    return read_training_table(source, Columns(id, time, values, **roles), TableFormat(**form or {}), origin)


def dataset(source, *roles, origin=None, **more):
    reading = read(source, *roles, origin=origin, **more)
    return Dataset(reading.records, reading.columns, Scaling.fit(reading.records, reading.columns, origin))


def observations(reading, *fields):
    return list(
        reading.records.observations[list(fields or ("time", "value"))].itertuples(index=False, name=None)
    )


def doses(reading):
    return list(reading.records.doses[["time", "amount"]].itertuples(index=False, name=None))


def left_out(reading):
    return [entry.describe() for entry in reading.rows.table.left_out]


def assert_same_records(one, other):
    assert one.records.ids == other.records.ids
    pd.testing.assert_frame_equal(one.records.observations, other.records.observations)
    pd.testing.assert_frame_equal(one.records.covariates, other.records.covariates)
    assert doses(one) == doses(other)
