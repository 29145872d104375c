"""Forecasts for irregular records: `fit` a table, and ask the `Forecaster`."""

from odeflow.workflows.series.fitting import fit
from odeflow.workflows.series.forecaster import Forecaster
from odeflow.workflows.tables import TableFormat

__all__ = ["Forecaster", "TableFormat", "fit"]
