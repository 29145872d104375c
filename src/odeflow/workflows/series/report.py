"""How well a fitted model forecasts what it was not trained on, beside the baselines."""

from collections import defaultdict

import numpy as np
import pandas as pd

from odeflow.workflows.series import baselines
from odeflow.workflows.series.bands import Blend
from odeflow.workflows.series.choosing import Outcomes, beyond
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.holdout import Split
from odeflow.workflows.series.pool import NAMES, Pool

_TIE = 0.02  # the share of the error within which neither is said to be ahead
_MOST_LINES = 8


def evaluate(
    data: Dataset, split: Split, pool: Pool, outcomes: Outcomes, blends: dict[int, Blend]
) -> pd.DataFrame:
    """Returns a row for each variable. `blends` has, for each group, what the other groups chose."""
    parts = []
    for group, blend in blends.items():
        own = outcomes.take(np.flatnonzero(outcomes.frame.reported & (outcomes.frame.group == group)))
        parts.append(blend.bands(pool, own.forecasts).join(own.frame[["trial", "observation"]]))
    scored = pd.concat(parts, ignore_index=True)
    observations = data.records.observations.assign(time=data.time).reset_index(drop=True)
    scored = scored.join(observations, on="observation")
    rows = []
    for variable in scored.variable.sort_values().unique().tolist():
        targets = scored[scored.variable == variable]
        rivals = _baselines(data, split, observations[data.variable == variable], targets)
        rows.append({"variable": data.columns.variables[variable], **_summary(targets, rivals)})
    return pd.DataFrame(rows)


def _baselines(data: Dataset, split: Split, values: pd.DataFrame, targets: pd.DataFrame) -> pd.DataFrame:
    """One variable's baselines, in the trials that its `targets` come from."""
    populations: dict[int, baselines.Population] = {}
    parts = []
    for _, own in targets.groupby("trial"):
        trial = split.trials[own.trial.iloc[0]]
        history = values[np.isin(values.index, trial.known)]
        training = values[split.trains(trial.fold)[values.index]]
        # A variable that only the held-out have is taken for 0, for want of anything better.
        blank = own[:1].assign(value=0.0)
        if split.in_time:
            forecasts = baselines.alone(history if len(history) else blank, own)
        else:
            if trial.fold not in populations:
                populations[trial.fold] = baselines.Population.fit(
                    training if len(training) else blank, data.covariates
                )
            forecasts = populations[trial.fold].forecast(history, own, data.covariates)
        parts.append(pd.DataFrame(forecasts, own.index))
    return pd.concat(parts).loc[targets.index]


def _summary(targets: pd.DataFrame, rivals: pd.DataFrame) -> dict[str, float]:
    value = targets.value.to_numpy()
    side = targets.censored.to_numpy()
    forecasts = {"rmse": targets["mean"]} | dict(rivals.items())
    errors = {
        str(name): float(np.sqrt(np.mean(beyond(f.to_numpy(), value, side) ** 2)))
        for name, f in forecasts.items()
    }
    covered = ((targets.lower <= value) | (side > 0)) & ((targets.upper >= value) | (side < 0))
    counts = {"subjects": targets.subject.nunique(), "forecasts": len(targets)}
    return counts | errors | {"coverage": float(covered.mean())}


def describe(report: pd.DataFrame) -> str:
    """The report as text, with a plain verdict."""
    if report.empty:
        return "Too little to hold any out, so the error is unknown and the bands are not calibrated."
    rivals = [name for name in baselines.LABELS if name in report]
    is_single = "seasonal_mean" in rivals
    names = {"rmse": "model", "coverage": "in 90% band"} | {name: name.replace("_", " ") for name in rivals}
    shown = report.drop(columns=["subjects"] * is_single).rename(columns=names)
    lines = [
        "The last fifth of the series, held out and forecast from the rest (RMSE, own units):"
        if is_single
        else "Held-out subjects, forecast from the first 1/4, 1/2 and 3/4 of their visits (RMSE, own units):",
        shown.to_string(
            index=False, float_format="{:.4g}".format, formatters={"in 90% band": "{:.0%}".format}
        ),
        *_verdicts(report, rivals),
    ]
    for verdict, wrong in (("narrow", report.coverage < 0.8), ("wide", report.coverage > 0.98)):
        if wrong.any():
            lines.append(f"The bands are too {verdict} for: {', '.join(report.variable[wrong])}.")
    if is_single:
        lines.append("One stretch of one series makes these figures rough.")
    elif report.subjects.max() < 30:
        lines.append(f"With {report.subjects.max()} subjects, these figures are rough.")
    return "\n".join(lines)


def _verdicts(report: pd.DataFrame, rivals: list[str]) -> list[str]:
    """Each variable against its best baseline."""
    found = defaultdict[str, list[str]](list)
    for _, row in report.iterrows():
        best = min(rivals, key=lambda name: row[name])
        if row.rmse > (1 + _TIE) * row[best]:
            found[f"loses to {baselines.LABELS[best]}"].append(row.variable)
        elif row.rmse >= (1 - _TIE) * row[best]:
            found[f"does no better than {baselines.LABELS[best]}"].append(row.variable)
    lines = [
        f"The model {verdict} on: {', '.join(variables)}."
        for verdict, variables in sorted(found.items())[::-1]
    ]
    return lines or ["The model is ahead of every baseline."]


def make_up(pool: Pool, blend: Blend, variables: list[str]) -> str:
    """Which members the forecasts come from."""
    lines = []
    for variable, weights in zip(variables[:_MOST_LINES], blend.weights[0], strict=False):
        ranked = sorted(zip(weights, pool.members, strict=True), reverse=True)
        parts = ", ".join(f"{weight:.0%} from {NAMES[name]}" for weight, name in ranked if weight)
        lines.append(f"Forecasts of {variable} come {parts}.")
    return "\n".join(lines)
