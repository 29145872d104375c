"""What is hidden from the members, so that their forecasts can be weighed, calibrated and judged."""

from dataclasses import dataclass

import numpy as np

from odeflow.workflows.series.dataset import Dataset

FOLDS = 4
CUTS = (0.25, 0.5, 0.75)  # the shares of a held-out subject's visits that serve as its history
_ENDS = (0.6, 0.8, 1.0)  # of a single series: learning, choosing and judging
_STARTS = 4  # of forecasts within each held-out stretch
_LEAST_VISITS = 10  # of a single series, to hold any out
_MAX_HELD_OUT = 1000
_MAX_TARGETS = 200  # visits of one subject in one trial
_MAX_TARGETS_ALONE = 5000


@dataclass(frozen=True, eq=False)
class Trial:
    """A forecast of some observations, by the members of one fold.

    Attributes:
        known: The indices of the observations that it may read, and `targets` of those that it is scored on.
        informed: False if it reads none, as for a new subject.
        reported: Whether the report counts it.
    """

    fold: int
    known: np.ndarray
    targets: np.ndarray
    informed: bool
    reported: bool


@dataclass(frozen=True, eq=False)
class Split:
    """
    Attributes:
        fold: For each observation, the fold that holds it out, or −1.
        group: The same, but finer if there is one fold. Each group is judged by what the others chose.
        unit: For each observation, what its error is correlated within: its subject, or a stretch of time.
        in_time: Whether there is one series, whose folds hold out all that follows a time.
    """

    fold: np.ndarray
    group: np.ndarray
    unit: np.ndarray
    trials: list[Trial]
    in_time: bool

    @property
    def folds(self) -> int:
        return int(self.fold.max()) + 1

    def trains(self, fold: int | None) -> np.ndarray:
        """Marks the observations that a fold learns from; with `None`, all."""
        if fold is None:
            return np.ones(len(self.fold), bool)
        return self.fold < fold if self.in_time else self.fold != fold


def split(data: Dataset, seed: int) -> Split:
    random = np.random.default_rng(seed)
    judged = random.permutation(np.flatnonzero(data.visits > 1))
    return _in_time(data, judged[0], random) if len(judged) == 1 else _by_subject(data, judged, random)


def _by_subject(data: Dataset, judged: np.ndarray, random: np.random.Generator) -> Split:
    """A large table has one fold, since a fifth of it is enough to judge by."""
    is_large = len(judged) >= 500 or (len(judged) >= 100 and len(data.value) >= 30_000)
    held = judged[: min(len(judged) // 5, _MAX_HELD_OUT)] if is_large else judged
    groups = np.full(len(data), -1, np.int8)
    groups[held] = np.arange(len(held)) % FOLDS
    group = groups[data.subject]
    fold = np.minimum(group, 0) if is_large else group
    trials = []
    for k in range(fold.max() + 1):
        own = np.flatnonzero(fold == k)
        visits = data.visits[data.subject[own]]
        for cut in (0, *CUTS):
            length = np.clip(np.round(visits * cut), np.ceil(cut), visits - 1)
            early = data.visit[own] < length
            sampled = random.random(len(own)) * (visits - length) < _MAX_TARGETS
            trials.append(Trial(k, own[early], own[~early & sampled], cut > 0, cut > 0))
    return Split(fold, group, data.subject, trials, in_time=False)


def _in_time(data: Dataset, subject: int, random: np.random.Generator) -> Split:
    visits = data.visits[subject]
    visit = np.where(data.subject == subject, data.visit, -1)
    ends = np.round(np.array(_ENDS) * visits) if visits >= _LEAST_VISITS else np.array([visits])
    fold = np.searchsorted(ends, visit, "right") - 1
    trials = []
    for k in range(len(ends) - 1):
        for start in np.unique(np.linspace(ends[k], ends[k + 1], _STARTS, endpoint=False).astype(int)):
            sampled = random.random(len(visit)) * (ends[k + 1] - start) < _MAX_TARGETS_ALONE
            known = np.flatnonzero((visit >= 0) & (visit < start))
            targets = np.flatnonzero((visit >= start) & (fold == k) & sampled)
            trials.append(Trial(k, known, targets, informed=True, reported=start == ends[-2]))
    return Split(fold, fold, visit * 10 // visits, trials, in_time=True)
