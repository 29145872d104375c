"""A fitted mixed model of one variable, and its forecasts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from odeflow.workflows.series.dataset import Dataset, Ragged, like_sized
from odeflow.workflows.series.exposure import Doses, lagged
from odeflow.workflows.series.mixed.design import LAGS, Design, Points
from odeflow.workflows.series.mixed.evidence import Evidence
from odeflow.workflows.series.mixed.kinetics import Dosing
from odeflow.workflows.series.mixed.links import MixedLink
from odeflow.workflows.series.mixed.terms import Terms, Variances
from odeflow.workflows.series.mixed.windows import Track, Windows

_ROUNDS = 12  # of linearising a subject's kinetics, and of updating its censored values
_LARGEST_MOVE = 0.5
_PAGE = 256
_CELLS = 600_000


class Subjects:
    """One variable in a dataset, as a mixed model reads it.

    A drug's values before the first dose say nothing about doses. The last of them is a starting amount.
    """

    def __init__(self, data: Dataset, variable: int, index: np.ndarray, is_drug: bool):
        self.data = data
        self.prior = np.zeros((2, len(data)))
        if is_drug:
            early = data.time[index] < data.first_dose[data.subject[index]]
            before = Track(data, variable, index[early])
            self.prior[:, before.subject] = before.clock, np.maximum(before.value, 0) * (before.side >= 0)
            index = index[~early]
        self.track = Track(data, variable, index)

    def points(self, design: Design, subject: np.ndarray, clock: np.ndarray) -> Points:
        data = self.data
        dosing = Dosing(Doses.of(data, subject), *self.prior[:, subject, None]) if design.kinetics else None
        lags = np.zeros((*clock.shape, len(data.columns.inputs), 1 + LAGS))
        for k in range(lags.shape[2]):
            for who in np.unique(subject):
                rows = subject == who
                lags[rows, :, k] = lagged(*data.steps(who, k), design.lag_rates, clock[rows].ravel()).reshape(
                    rows.sum(), -1, 1 + LAGS
                )
        return Points(clock, data.covariates[subject].astype(float), lags, dosing)


def implied(design: Design, points: Points, shared: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
    """Each window's kinetic parameters, from its coefficients of the shared and the own columns."""
    assert design.kinetics is not None
    loadings = np.concatenate([block.columns for block in design.loadings(points.covariates)], -1)
    parameters = design.kinetics.start + (loadings @ shared[..., : loadings.shape[-1], None])[..., 0]
    directions = design.kinetics.own_directions
    return parameters if own is None else parameters + own[:, : len(directions)] @ directions


def toward(parameters: np.ndarray, target: np.ndarray, share: float) -> np.ndarray:
    """A damped step of Gauss and Newton's method."""
    step = share * (target - parameters)
    return parameters + step / np.maximum(np.abs(step).max(1, keepdims=True) / _LARGEST_MOVE, 1)


@dataclass(frozen=True, eq=False)
class MixedModel:
    """
    Attributes:
        size: The most values in a window.
        variances: One for each block of the design's terms.
        mean: The posterior mean of the shared coefficients, and `covariance` their covariance.
    """

    link: MixedLink
    design: Design
    size: int
    variances: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray

    def bend(self) -> float:
        """How far the mean curve ends from the line that it followed before, as a share of its range."""
        if not self.design.pilot:
            return 0.0
        x = self.design.mean_curve(np.linspace(self.design.knots[0], self.design.knots[-1], 5))
        y = self.link.inverse(np.append(x, 2 * x[-2] - x[-3]))
        return float(abs(y[-1] - y[-2]) / (np.ptp(y[:-1]) or 1))

    def predict(self, data: Dataset, variable: int, subject: np.ndarray, clock: np.ndarray) -> np.ndarray:
        """Returns the mean and the standard deviation of new measurements, `(2, N)`."""
        subjects = Subjects(data, variable, data.of_variable(variable), self.design.is_drug)
        result = np.empty((2, len(subject)))
        for windows, index, cells in self._batches(subjects, subject, clock):
            asked = np.zeros((len(windows.subject), cells[1].max() + 1))
            asked[cells] = clock[index]
            result[:, index] = self._conditioned(subjects, windows, asked)[:, *cells]
        return result

    def _batches(
        self, subjects: Subjects, subject: np.ndarray, clock: np.ndarray
    ) -> Iterator[tuple[Windows, np.ndarray, tuple[np.ndarray, np.ndarray]]]:
        """Yields windows of history, the queries that they serve, and the row and column of each query."""
        track = subjects.track
        anchor = track.anchors(subject, clock, self.size)
        order = np.lexsort((anchor, subject))
        fresh = np.append(True, (np.diff(subject[order]) != 0) | (np.diff(anchor[order]) != 0))
        position = np.arange(len(order))
        fresh = (position - np.maximum.accumulate(position * fresh)) % _PAGE == 0
        pages = Ragged(np.cumsum(fresh) - 1, int(fresh.sum()))
        subject = subject[order[fresh]]
        anchor = anchor[order[fresh]]
        values = np.minimum(track.ragged.counts[subject], self.size)
        doses = subjects.data.doses.counts[subject] * bool(self.design.kinetics)
        for chunk in like_sized((values + pages.counts + doses) * (values + len(self.mean)), _CELLS):
            index, rank, row = pages.take(chunk)
            yield track.windows(subject[chunk], anchor[chunk], self.size), order[index], (row, rank)

    def _conditioned(self, subjects: Subjects, windows: Windows, asked: np.ndarray) -> np.ndarray:
        points = subjects.points(self.design, windows.subject, windows.clock)
        evidence = Evidence(windows, self.link)
        parameters = self._settled(points, evidence)
        seen = self.design.terms(points, parameters)
        new = self.design.terms(subjects.points(self.design, windows.subject, asked), parameters)
        variances = seen.spread(self.variances)
        precision, weights = self._weighed(seen, evidence)
        between = self._with_shared(new, seen, new.toward(seen, variances))
        explained = ((between @ precision) * between).sum(-1)
        mean = self._centre(new) + (between @ weights[..., None])[..., 0]
        return np.stack([mean, self._deviation(new, variances, explained)])

    def _settled(self, points: Points, evidence: Evidence) -> np.ndarray | None:
        """Revises the censored values, and returns each window's likeliest kinetic parameters."""
        design = self.design
        parameters = implied(design, points, self.mean) if design.kinetics else None
        is_linear = parameters is None and not evidence.side.any()
        for turn in range(0 if is_linear or not evidence.real.any() else _ROUNDS):
            terms = design.terms(points, parameters)
            precision, weights = self._weighed(terms, evidence)
            evidence.revise(weights, precision)
            if parameters is not None:
                shared = self.mean + (weights[:, None] @ terms.shared)[:, 0] @ self.covariance
                own = (weights[:, None] @ terms.own)[:, 0] * terms.spread(self.variances).own
                parameters = toward(
                    parameters, implied(design, points, shared, own), 0.8 if 2 * turn < _ROUNDS else 0.5
                )
        return parameters

    def _weighed(self, terms: Terms, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        """The residuals' precision, and that times the residuals."""
        precision = evidence.precision(
            self._with_shared(terms, terms, terms.within(terms.spread(self.variances)))
        )
        return precision, (precision @ (evidence.value - self._centre(terms))[..., None])[..., 0]

    def _centre(self, terms: Terms) -> np.ndarray:
        return terms.offset + terms.shared @ self.mean

    def _with_shared(self, rows: Terms, columns: Terms, covariance: np.ndarray) -> np.ndarray:
        """Adds what is unknown of the population, which is much if it had few subjects."""
        return covariance + rows.shared @ self.covariance @ columns.shared.swapaxes(1, 2)

    def _deviation(self, terms: Terms, variances: Variances, explained: np.ndarray) -> np.ndarray:
        variance = terms.variance(variances) + ((terms.shared @ self.covariance) * terms.shared).sum(-1)
        return np.sqrt(np.maximum(variance - explained, 1e-8))

    def draw(
        self, data: Dataset, subject: np.ndarray, clock: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """New series `(B, T)` in own units, with these subjects' covariates, doses and inputs."""
        subjects = Subjects(data, 0, np.zeros(0, int), False)
        points = subjects.points(self.design, subject, np.tile(clock, (len(subject), 1)))
        terms = self.design.terms(
            points, implied(self.design, points, self.mean) if self.design.kinetics else None
        )
        root = np.linalg.cholesky(terms.within(terms.spread(self.variances)))
        offsets = (root @ random.normal(size=(*root.shape[:2], 1)))[..., 0]
        return self.link.around(self._centre(terms), np.linalg.norm(root, axis=-1), offsets)
