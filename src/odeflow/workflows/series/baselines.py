"""The simple forecasts that a model has to beat."""

import numpy as np
import pandas as pd

_MAX_BINS = 40


def mean_curve(times: np.ndarray, values: np.ndarray, subjects: int, at: np.ndarray) -> np.ndarray:
    """Interpolates between the means of equally full bins of time, which never split a repeated time."""
    if not len(times):
        return np.full(len(at), np.nan)
    bins = int(np.clip(len(times) // np.clip(subjects, 2, 10), 1, _MAX_BINS))
    _, inverse, counts = np.unique(times, return_inverse=True, return_counts=True)
    middle_rank = np.cumsum(counts) - counts / 2
    _, label = np.unique((middle_rank * bins / len(times)).astype(int), return_inverse=True)
    label = label[inverse]
    sizes = np.bincount(label)
    return np.interp(at, np.bincount(label, times) / sizes, np.bincount(label, values) / sizes)


def mean_curves(training: pd.DataFrame, targets: pd.DataFrame) -> np.ndarray:
    """Each target's value on its variable's mean curve. Both frames have the columns of observations."""
    forecast = np.full(len(targets), np.nan)
    places = targets.groupby("variable").indices
    for variable, rows in training.groupby("variable"):
        if variable in places:
            at = targets.time.to_numpy()[places[variable]]
            subjects = rows.subject.nunique()
            forecast[places[variable]] = mean_curve(rows.time.to_numpy(), rows.value.to_numpy(), subjects, at)
    return forecast


def last_values(history: pd.DataFrame, targets: pd.DataFrame) -> np.ndarray:
    """Each target's latest value in a history sorted by time; NaN where its variable was not yet seen."""
    keys = ["subject", "variable"]
    latest = history.drop_duplicates(keys, keep="last")
    return targets[keys].merge(latest, on=keys, how="left").value.to_numpy()
