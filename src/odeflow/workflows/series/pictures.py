"""Pictures of data, forecast and band, a panel for each subject and variable."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from odeflow.core.errors import OdeflowWarning
from odeflow.workflows.cells import from_days
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.ensemble import Ensemble, history_length
from odeflow.workflows.series.prediction import predict
from odeflow.workflows.series.records import Columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_VARIABLES = 4
_POINTS = 150


def held_out_picture(
    ensemble: Ensemble, data: Dataset, folds: np.ndarray, columns: Columns, widths: np.ndarray
) -> bytes:
    """Forecasts from the first half of some subjects' visits, each by the member that never saw it."""
    records, frame = data.records, data.records.observations
    candidates = np.flatnonzero(folds >= 0 if folds.max() >= 0 else data.visits > 1)
    long_enough = candidates[data.visits[candidates] >= np.median(data.visits[candidates])]
    shown = _shown(long_enough, columns)
    early = data.visit < history_length(data.visits, 0.5)[frame.subject]
    own = frame.subject.isin(shown).to_numpy()
    with warnings.catch_warnings(action="ignore", category=OdeflowWarning):  # fitting gave them already
        history = Dataset(replace(records, observations=frame[own & early]), columns, data.scaling)
    curves = []
    for k in shown:
        times = np.linspace(records.first[k], frame.time[own & (frame.subject == k)].max(), _POINTS)
        member = ensemble.members[max(folds[k], 0)]
        curves.append(predict([member], widths, history, np.full(_POINTS, k), times))
    title = "Held-out subjects" if folds.max() >= 0 else "Training data (no subject could be held out)"
    return _draw(title, pd.concat(curves), history, frame[own & ~early], columns)


def forecast_picture(
    ensemble: Ensemble, data: Dataset, columns: Columns, widths: np.ndarray, result: pd.DataFrame
) -> bytes:
    """The first few subjects of a forecast, over their history and the times asked for."""
    shown = _shown(result.subject.unique(), columns)
    frame = data.records.observations
    ends = pd.concat([result, frame]).groupby("subject").time.agg(["min", "max"]).loc[shown]
    times = np.linspace(ends["min"], ends["max"], _POINTS, axis=1).ravel()
    curves = predict(ensemble.members, widths, data, np.repeat(shown, _POINTS), times)
    return _draw("Forecasts", curves, data, frame[:0], columns)


def _shown(subjects: np.ndarray, columns: Columns) -> np.ndarray:
    return subjects[: 8 if len(columns.variables) == 1 else 4]


def _draw(title: str, curves: pd.DataFrame, history: Dataset, later: pd.DataFrame, columns: Columns) -> bytes:
    from odeflow.workflows.plots import panels, png

    records, subjects = history.records, curves.subject.unique()
    counts = np.bincount(records.observations.variable, minlength=len(columns.variables))
    variables = np.sort(np.argsort(-counts, kind="stable")[:_MAX_VARIABLES])
    pairs = [(subject, variable) for variable in variables for subject in subjects]
    across = min(len(subjects), 4)
    with panels(-(-len(pairs) // across), across) as (figure, grid):
        for axes, (subject, variable) in zip(grid.flat, pairs, strict=False):
            frames = (curves, records.observations, later)
            parts = [f[(f.subject == subject) & (f.variable == variable)] for f in frames]
            _panel(axes, [*parts, records.doses[records.doses.subject == subject]], columns.dates)
            labels = f"{columns.id} {records.ids[subject]}", columns.time, columns.variables[variable]
            axes.set(**{k: text[:40] for k, text in zip(("title", "xlabel", "ylabel"), labels, strict=True)})
        for axes in grid.flat[len(pairs) :]:
            axes.remove()
        figure.suptitle(title)
        figure.legend(
            *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=min(5, 2 * across)
        )
        return png(figure)


def _panel(axes: "Axes", frames: list[pd.DataFrame], dates: bool) -> None:
    from matplotlib.dates import ConciseDateFormatter

    from odeflow.workflows.plots import BLUE, GREY, ORANGE

    curve, known, later, doses = (f.assign(time=from_days(f.time.to_numpy())) if dates else f for f in frames)
    axes.fill_between(curve.time, curve.lower, curve.upper, color=BLUE, alpha=0.18, lw=0, label="90% band")
    axes.plot(curve.time, curve["mean"], color=BLUE, label="forecast")
    axes.plot(known.time, known.value, "o", color="black", ms=3.5, label="history")
    if len(later):
        axes.plot(later.time, later.value, "o", color=ORANGE, mfc="none", ms=4, label="hidden from the model")
    if len(doses):
        on_axis = axes.get_xaxis_transform()
        axes.plot(
            doses.time, np.full(len(doses), 0.02), "^", color=GREY, ms=4, transform=on_axis, label="dose"
        )
    if dates:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
