"""Pictures of data, forecast and band, a panel for each subject and variable."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.ensemble import Ensemble, history_length
from odeflow.workflows.series.prediction import Predictor
from odeflow.workflows.tables.dates import from_days
from odeflow.workflows.tables.durations import time_unit
from odeflow.workflows.tables.names import fold, split_unit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_VARIABLES = 4
_POINTS = 150
_CONCENTRATION = re.compile(r"(?<![a-z])(conc|concentration|cp|dv)(?![a-z])|(g|mol|iu|copies) ?/ ?[mdμu]?l\b")


def held_out_picture(ensemble: Ensemble, data: Dataset, folds: np.ndarray, widths: np.ndarray) -> bytes:
    """Forecasts from the first half of some subjects' visits, each by the member that never saw it."""
    frame = data.records.observations
    candidates = np.flatnonzero(folds >= 0 if folds.max() >= 0 else data.visits > 1)
    long_enough = candidates[data.visits[candidates] >= np.median(data.visits[candidates])]
    shown = _shown(long_enough, data.columns)
    early = data.visit < history_length(data.visits, 0.5)[frame.subject]
    own = frame.subject.isin(shown).to_numpy()
    history = data.part(observations=frame[own & early])
    curves = []
    for k in shown:
        times = np.linspace(data.records.first[k], frame.time[own & (frame.subject == k)].max(), _POINTS)
        member = ensemble.members[max(folds[k], 0)]
        curves.append(Predictor([member], widths, history).at(np.full(_POINTS, k), times))
    title = "Held-out subjects" if folds.max() >= 0 else "Training data (no subject could be held out)"
    return _draw(title, pd.concat(curves), history, frame[own & ~early], None)


def forecast_picture(predictor: Predictor, result: pd.DataFrame, log_axis: bool | None) -> bytes:
    """The first few subjects of a forecast, over their history and the times asked for."""
    shown = _shown(result.subject.unique(), predictor.data.columns)
    frame = predictor.data.records.observations
    ends = pd.concat([result, frame]).groupby("subject").time.agg(["min", "max"]).loc[shown]
    times = np.linspace(ends["min"], ends["max"], _POINTS, axis=1).ravel()
    curves = predictor.at(np.repeat(shown, _POINTS), times)
    return _draw("Forecasts", curves, predictor.data, frame[:0], log_axis)


def _shown(subjects: np.ndarray, columns: Columns) -> np.ndarray:
    return subjects[: 8 if len(columns.variables) == 1 else 4]


def _draw(
    title: str, curves: pd.DataFrame, history: Dataset, later: pd.DataFrame, log_axis: bool | None
) -> bytes:
    from odeflow.workflows.plots import panels, png

    records = history.records
    columns = history.columns
    subjects = curves.subject.unique()
    counts = np.bincount(records.observations.variable, minlength=len(columns.variables))
    variables = np.sort(np.argsort(-counts, kind="stable")[:_MAX_VARIABLES])
    pairs = [(subject, variable) for variable in variables for subject in subjects]
    across = min(len(subjects), 4)
    size = (6.4, 3.6) if len(pairs) == 1 else (6.4, 2.4) if across == 1 else (3.2, 2.4)
    with panels(-(-len(pairs) // across), across, size) as (figure, grid):
        for axes, (subject, variable) in zip(grid.flat, pairs, strict=False):
            frames = (curves, records.observations, later)
            parts = [f[(f.subject == subject) & (f.variable == variable)] for f in frames]
            _panel(axes, [*parts, records.doses[records.doses.subject == subject]], columns.dates)
            name = columns.variables[variable]
            if _suits_log_axis(name, columns) if log_axis is None else log_axis:
                _use_log_axis(axes, parts)
            _label(axes, records.ids[subject], name, columns)
        for axes in grid.flat[len(pairs) :]:
            axes.remove()
        figure.suptitle(title)
        handles = [handle for axes in figure.axes for handle in axes.get_legend_handles_labels()[0]]
        marks = {str(handle.get_label()): handle for handle in handles}
        figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=3 if across < 3 else 6)
        return png(figure)


def _label(axes: "Axes", subject: str, variable: str, columns: Columns) -> None:
    def with_unit(name: str, unit: str | None) -> str:
        said = unit is None or split_unit(name)[1] or time_unit(name)
        return name[:40] if said else f"{name[:30]} ({str(unit)[:20]})"

    axes.set_title(f"{'/'.join(columns.id)} {subject}"[:40] if columns.id else "")
    axes.set_xlabel(with_unit(columns.time[0], None if columns.dates else columns.conventions.time_unit))
    axes.set_ylabel(with_unit(variable, columns.conventions.units.get(variable)))


def _suits_log_axis(variable: str, columns: Columns) -> bool:
    """A concentration does, if it spans a decade. Any other positive variable does if it spans three."""
    least, most = columns.conventions.ranges[variable]
    smallest = columns.conventions.limits[variable][0]
    named = _CONCENTRATION.search(fold(f"{variable} {columns.conventions.units.get(variable, '')}"))
    # What a dose drives is a concentration, unless it is a score in whole numbers.
    dosed = bool(columns.dose) and len(columns.variables) == 1 and smallest is not None and smallest % 1 != 0
    return least >= 0 and smallest is not None and most >= smallest * (10 if named or dosed else 1000)


def _use_log_axis(axes: "Axes", frames: list[pd.DataFrame]) -> None:
    """A band may reach down to 0, so the values and the forecast set the lower edge. Zeros sit on it."""
    curve, known, later = frames
    shown = np.concatenate([curve["mean"], known.value, later.value])
    if not (shown > 0).any():
        return
    top = max(shown.max(), curve.upper.max())
    bottom = max(shown[shown > 0].min() / 2, top / 1e6)
    for line in axes.lines:
        if line.get_label() != "dose":
            line.set_ydata(np.maximum(line.get_ydata(), bottom))
            line.set_clip_on(False)
    axes.set_yscale("log")
    axes.set_ylim(bottom, 1.2 * top)


def _panel(axes: "Axes", frames: list[pd.DataFrame], dates: bool) -> None:
    from matplotlib.dates import ConciseDateFormatter

    from odeflow.workflows.plots import BLUE, GREY, ORANGE

    curve, known, later, doses = (f.assign(time=from_days(f.time.to_numpy())) if dates else f for f in frames)
    axes.fill_between(curve.time, curve.lower, curve.upper, color=BLUE, alpha=0.18, lw=0, label="90% band")
    axes.plot(curve.time, curve["mean"], color=BLUE, label="forecast")
    solid: dict[str, Any] = {"color": "black", "ms": 3.5}
    hollow: dict[str, Any] = {"color": ORANGE, "mfc": "none", "ms": 4}
    for frame, label, style in ((known, "history", solid), (later, "hidden from the model", hollow)):
        for side, marker, name in ((0, "o", label), (-1, "v", "below a limit"), (1, "^", "above a limit")):
            points = frame[frame.censored == side]
            if len(points):
                axes.plot(points.time, points.value, marker, label=name, **style)
    if len(doses):
        on_axis = axes.get_xaxis_transform()
        heights = np.full(len(doses), 0.02)
        axes.plot(doses.time, heights, "|", color=GREY, ms=9, mew=2, transform=on_axis, label="dose")
    if dates:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    else:
        axes.locator_params(axis="x", steps=[1, 2, 5, 10])  # no tick at the year 1902.5
