"""A fitted mixed model of one variable, and its forecasts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from odeflow.nn.latent.censoring import stand_ins
from odeflow.workflows.series.dataset import Dataset, Ragged, like_sized
from odeflow.workflows.series.exposure import Doses, lagged
from odeflow.workflows.series.mixed.design import LAGS, Design, Points
from odeflow.workflows.series.mixed.kinetics import Dosing
from odeflow.workflows.series.mixed.links import MixedLink
from odeflow.workflows.series.mixed.terms import Terms, Variances, diagonal
from odeflow.workflows.series.mixed.windows import Track, Windows

_ROUNDS = 12  # of linearising a subject's kinetics, and of updating its censored values
_LARGEST_MOVE = 0.5
_PAGE = 256
_CELLS = 300_000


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


class Evidence:
    """The values of windows on a link's scale. A censored one is replaced by a noisy stand-in."""

    def __init__(self, windows: Windows, link: MixedLink):
        self.real = windows.real
        self.side = windows.side * windows.real
        self.given = link.forward(windows.value) * windows.real
        self.value = self.given.copy()
        self.doubt = 0.1 * (self.side != 0)

    def precision(self, covariance: np.ndarray) -> np.ndarray:
        """The inverse of the real values' covariance, with zeros for the padding."""
        pairs = self.real[:, :, None] & self.real[:, None]
        covariance = covariance * pairs
        diagonal(covariance)[:] += self.doubt + ~self.real
        return np.linalg.inv(covariance) * pairs

    def revise(self, weights: np.ndarray, precision: np.ndarray) -> None:
        """Half a step of expectation propagation. `weights` is `precision` times the residuals."""
        cells = self.side != 0
        if not cells.any():
            return
        own = diagonal(precision)[cells]
        mean = self.value[cells] - weights[cells] / own
        variance = np.maximum(1 / own - self.doubt[cells], 1e-8)
        given = (mean[None], variance, self.given[cells][None], self.side[cells])
        value, doubt = (tensor.numpy().ravel() for tensor in stand_ins(*map(torch.tensor, given)))
        old = self.doubt[cells]
        self.value[cells] = (self.value[cells] * doubt + value * old) / (doubt + old)
        self.doubt[cells] = 2 * doubt * old / (doubt + old)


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
        counts = track.ragged.counts[subject]
        stride = self.size // 4
        later = (counts - track.rank(subject, clock) + stride // 2) // stride
        anchor = np.maximum(counts - stride * later, 0) * (counts > self.size)
        order = np.lexsort((anchor, subject))
        fresh = np.append(True, (np.diff(subject[order]) != 0) | (np.diff(anchor[order]) != 0))
        position = np.arange(len(order))
        fresh = (position - np.maximum.accumulate(position * fresh)) % _PAGE == 0
        pages = Ragged(np.cumsum(fresh) - 1, int(fresh.sum()))
        first = order[fresh]
        doses = subjects.data.doses.counts[subject[first]] * bool(self.design.kinetics)
        cost = (np.minimum(counts[first], self.size) + pages.counts + doses) * (
            np.minimum(counts[first], self.size) + 30
        )
        for chunk in like_sized(cost, _CELLS):
            index, rank, row = pages.take(chunk)
            yield (
                track.windows(subject[first[chunk]], anchor[first[chunk]], self.size),
                order[index],
                (row, rank),
            )

    def _conditioned(self, subjects: Subjects, windows: Windows, asked: np.ndarray) -> np.ndarray:
        design = self.design
        points = subjects.points(design, windows.subject, windows.clock)
        evidence = Evidence(windows, self.link)
        parameters = implied(design, points, self.mean) if design.kinetics else None
        rounds = _ROUNDS if windows.real.any() and (design.kinetics or evidence.side.any()) else 0
        for turn in range(rounds + 1):
            seen = design.terms(points, parameters) if turn == 0 or design.kinetics else seen  # noqa: F821
            variances = seen.spread(self.variances)
            precision = evidence.precision(self._with_shared(seen, seen, seen.within(variances)))
            weights = (precision @ (evidence.value - self._centre(seen))[..., None])[..., 0]
            if turn == rounds:
                break
            evidence.revise(weights, precision)
            if parameters is not None:
                shared = self.mean + (weights[:, None] @ seen.shared)[:, 0] @ self.covariance
                target = implied(design, points, shared, (weights[:, None] @ seen.own)[:, 0] * variances.own)
                parameters = toward(parameters, target, 0.8 if turn < rounds // 2 else 0.5)
        new = design.terms(subjects.points(design, windows.subject, asked), parameters)
        between = self._with_shared(new, seen, new.toward(seen, variances))
        explained = ((between @ precision) * between).sum(-1)
        return np.stack(
            [
                self._centre(new) + (between @ weights[..., None])[..., 0],
                self._deviation(new, variances, explained),
            ]
        )

    def _centre(self, terms: Terms) -> np.ndarray:
        return terms.offset + terms.shared @ self.mean

    def _with_shared(self, rows: Terms, columns: Terms, covariance: np.ndarray) -> np.ndarray:
        """Adds what is unknown of the population, which is much if it had few subjects."""
        return covariance + rows.shared @ self.covariance @ columns.shared.mT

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
