"""How well a fitted model forecasts subjects that it was not trained on, beside the simple baselines."""

import numpy as np
import pandas as pd
import torch

from odeflow.workflows.series import bands
from odeflow.workflows.series.baselines import last_values, mean_curves
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.ensemble import FOLDS, Ensemble, held_out_forecasts, history_length

REPORT_COLUMNS = ["variable", "subjects", "forecasts", "rmse", "last_value", "mean_curve", "coverage"]
_BASELINES = {"last_value": "the last value", "mean_curve": "the mean curve"}


def evaluate(ensemble: Ensemble, data: Dataset, folds: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns the report, a row for each variable, and the calibrated half-widths of the bands.

    The widths are `(2, V)`: for subjects with a history, and for those with no measurement yet.
    """
    names = data.columns.variables
    if folds.max() < 0:
        return pd.DataFrame(columns=REPORT_COLUMNS), np.full((2, len(names)), bands.NORMAL_WIDTH)
    draws = 2 * ensemble.members[0].latent
    forecasts = held_out_forecasts(ensemble, data, folds, draws)
    targets = data.records.observations.assign(time=data.time).iloc[forecasts.observation]
    subject = targets.subject.to_numpy()
    variable = targets.variable.to_numpy()
    errors = _errors(data, forecasts)
    # Bands that were calibrated on the errors that they are judged by would cover 90% by construction.
    group = folds[subject] if len(ensemble.members) > 1 else pd.factorize(subject, sort=True)[0] % FOLDS
    width = np.empty(len(errors))
    for own in (group == k for k in range(FOLDS)):
        width[own] = bands.calibrate(errors[~own], variable[~own], len(names))[variable[own]]
    width *= forecasts["deviation"].to_numpy()
    floor = bands.floors(data.scaling.least)[variable]
    band = bands.in_own_units(data.scaling.variables, variable, forecasts["mean"].to_numpy(), width, floor)
    scored = band.join(targets.reset_index(drop=True))
    scored = scored.assign(**_baselines(data, folds, targets, forecasts.cut.to_numpy()))
    rows = [[names[k], *_summary(scored[variable == k])] for k in np.unique(variable)]
    widths = [
        bands.calibrate(_errors(data, part), data.variable[part.observation], len(names))
        for part in (forecasts, held_out_forecasts(ensemble, data, folds, draws, cuts=[0]))
    ]
    return pd.DataFrame(rows, columns=REPORT_COLUMNS), np.stack(widths)


def _errors(data: Dataset, forecasts: pd.DataFrame) -> np.ndarray:
    """In predicted standard deviations. A censored value's is drawn from the part beyond its limit."""
    misses = data.value[forecasts.observation] - forecasts["mean"].to_numpy()
    errors = misses / forecasts["deviation"].to_numpy()
    side = data.censored[forecasts.observation]
    limited = side != 0
    inside = torch.tensor(-side[limited] * errors[limited])
    share = torch.tensor(1 - np.random.default_rng(0).random(len(inside)))
    drawn = torch.special.ndtri(share * torch.special.ndtr(inside)).nan_to_num(neginf=torch.inf)
    errors[limited] = -side[limited] * drawn.minimum(inside).numpy()
    return errors


def _baselines(
    data: Dataset, folds: np.ndarray, targets: pd.DataFrame, cuts: np.ndarray
) -> dict[str, np.ndarray]:
    observations = data.records.observations.assign(time=data.time)
    subject = observations.subject.to_numpy()
    curve = np.empty(len(targets))
    last = np.empty(len(targets))
    for fold in range(folds.max() + 1):
        own = folds[targets.subject] == fold
        curve[own] = mean_curves(observations[folds[subject] != fold], targets[own])
    for cut in np.unique(cuts):
        history = (folds >= 0)[subject] & (data.visit < history_length(data.visits, cut)[subject])
        last[cuts == cut] = last_values(observations[history], targets[cuts == cut])
    centres = np.array([t.inverse(np.zeros(1))[0] for t in data.scaling.variables])
    curve = np.where(np.isnan(curve), centres[targets.variable], curve)  # only the held out have the variable
    return {"last_value": np.where(np.isnan(last), curve, last), "mean_curve": curve}


def _summary(part: pd.DataFrame) -> list[float]:
    """A censored value stands for all that lies beyond its limit, so a forecast out there has no error."""
    low = part.value.mask(part.censored < 0, -np.inf)
    high = part.value.mask(part.censored > 0, np.inf)
    misses = [part[name] - part[name].clip(low, high) for name in ("mean", *_BASELINES)]
    errors = [float(np.sqrt((miss**2).mean())) for miss in misses]
    covered = (part.lower <= high) & (part.upper >= low)
    return [part.subject.nunique(), len(part), *errors, float(covered.mean())]


def describe(report: pd.DataFrame) -> str:
    """The report as text, with a plain verdict."""
    if report.empty:
        return "No subject could be held out, so the error is unknown and the bands are not calibrated."
    header = ["variable", "subjects", "forecasts", "model", "last value", "mean curve", "in 90% band"]
    shown = report.set_axis(header, axis=1)
    lines = [
        "Held-out subjects, forecast from the first 1/4, 1/2 and 3/4 of their visits (RMSE, own units):",
        shown.to_string(index=False, float_format="{:.4g}".format, formatters={header[-1]: "{:.0%}".format}),
    ]
    verdicts = [
        f"The model loses to {label} on: {', '.join(report.variable[report.rmse > report[name]])}."
        for name, label in _BASELINES.items()
        if (report.rmse > report[name]).any()
    ]
    lines += verdicts or ["The model is ahead of both baselines."]
    narrow = report.variable[report.coverage < 0.8]
    if len(narrow):
        lines.append(f"The bands are too narrow for: {', '.join(narrow)}.")
    if report.subjects.max() < 30:
        lines.append(f"With {report.subjects.max()} subjects, these figures are rough.")
    return "\n".join(lines)
