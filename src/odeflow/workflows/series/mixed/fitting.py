"""Fits a mixed model by restricted maximum likelihood, under weak priors on its variances.

The shared coefficients are integrated out. The variances take the fixed-point steps of MacKay (1992), and
kinetic parameters are linearised anew at each step, as by Lindstrom and Bates (1990).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from odeflow.workflows.series.cycles import find_periods, usual_gap
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.exposure import Doses
from odeflow.workflows.series.mixed.design import Design
from odeflow.workflows.series.mixed.evidence import Evidence
from odeflow.workflows.series.mixed.guess import first_guess
from odeflow.workflows.series.mixed.links import MixedLink
from odeflow.workflows.series.mixed.model import MixedModel, Subjects, implied, toward
from odeflow.workflows.series.mixed.terms import Terms, Variances, diagonal
from odeflow.workflows.series.mixed.windows import Track, Windows

DOSED_FORMS = ("drug", "effect")
_STEPS = 30
_PILOT_STEPS = (4, 12)  # after which the mean curve is taken for the pilot
_KNOTS = 20
_CELLS = 400_000  # of all windows' covariance matrices
_ALL_CELLS = 3_000_000  # the same, over all variables
_MOST_WINDOWS = 500
_MOST_DOSES = 10_000
_OUTLIER = 3.5  # standard deviations
# The prior of log v is v^_FROM_ZERO / (v + c)^(_FROM_ZERO + _FROM_INFINITY). So a variance that few subjects
# cannot rule out stays, where maximum likelihood would set it to 0 and be sure of it.
_FROM_ZERO = 0.15
_FROM_INFINITY = 0.5


class _Posterior(NamedTuple):
    """Of the shared coefficients; with the residuals' `precision`, and that times the residuals."""

    mean: np.ndarray
    covariance: np.ndarray
    precision: np.ndarray
    weights: np.ndarray


def fit_mixed(
    data: Dataset, variable: int, index: np.ndarray, link: MixedLink, form: str
) -> MixedModel | None:
    """Fits the observations at `index`, or returns `None` if none of them suits this form of model."""
    subjects = Subjects(data, variable, index, is_drug=form == "drug")
    if not len(subjects.track.clock):
        return None
    size = _window_size(subjects.track)
    windows = _training_windows(subjects.track, data, size, dosed=form in DOSED_FORMS)
    design = _design(subjects.track, windows, data, link, form)
    points = subjects.points(design, windows.subject, windows.clock)
    evidence = Evidence(windows, link)
    parameters = np.tile(design.kinetics.start, (len(windows.subject), 1)) if design.kinetics else None
    terms = design.terms(points, parameters)
    variances = np.array([block.usual for block in terms.blocks])
    for step in range(_STEPS):
        spread = terms.spread(variances)
        posterior = _posterior(terms, spread, evidence)
        variances = _improved(variances, terms, posterior)
        evidence.revise(posterior.weights, posterior.precision)
        if step > _PILOT_STEPS[0]:
            _discount_outliers(evidence, posterior)
        if parameters is not None:
            own = (posterior.weights[:, None] @ terms.own)[:, 0] * spread.own
            parameters = toward(
                parameters, implied(design, points, posterior.mean, own), 1 - 0.7 * step / _STEPS
            )
            terms = design.terms(points, parameters)
        elif step in _PILOT_STEPS and design.knots:
            columns = sum(block.columns.shape[-1] for block in design.curve_blocks(np.zeros(1)))
            design = replace(design, pilot=posterior.mean[:columns].tolist())
            terms = design.terms(points, None)
    posterior = _posterior(terms, terms.spread(variances), evidence)
    return MixedModel(link, design, size, variances, posterior.mean, posterior.covariance)


def _window_size(track: Track) -> int:
    counts = track.ragged.counts[track.ragged.counts > 0]
    return 256 if len(counts) == 1 else 64 if np.median(counts) <= 64 else 128


def _training_windows(track: Track, data: Dataset, size: int, dosed: bool) -> Windows:
    """As many as the budget allows: of some subjects if they are many, several of each if they are long."""
    subjects = np.flatnonzero(track.ragged.counts)
    counts = track.ragged.counts[subjects]
    width = int(min(size, max(np.quantile(counts, 0.9), 16), counts.max()))
    most = min(min(_CELLS, _ALL_CELLS // len(data.columns.variables)) // width**2, _MOST_WINDOWS)
    if dosed:
        most = min(most, _MOST_DOSES // max(data.doses.counts[subjects].max(), 1))
    random = np.random.default_rng(0)
    each = int(np.clip(np.median(counts) * 1.5 // width, 1, max(most // len(subjects), 1)))
    chosen = np.repeat(np.sort(random.permutation(subjects)[: max(most, 4)]), each)
    share = (np.arange(len(chosen)) % each + random.random(len(chosen))) / each
    share = np.where(np.arange(len(chosen)) == len(chosen) - 1, 1, share)  # forecasts start from an end
    return track.windows(chosen, share * track.ragged.counts[chosen], width)


def _design(track: Track, windows: Windows, data: Dataset, link: MixedLink, form: str) -> Design:
    is_single = np.ptp(track.subject) == 0
    times = np.unique(windows.clock[windows.real])
    knots = (
        times
        if len(times) <= _KNOTS
        else np.unique(np.quantile(windows.clock[windows.real], np.linspace(0, 1, _KNOTS)))
    )
    is_dosed = form in DOSED_FORMS
    doses = Doses.of(data, windows.subject) if is_dosed else None
    return Design(
        gap=usual_gap(track.subject, track.clock),
        warp=100.0 if is_single else _warp(windows.clock[windows.real]),
        knots=[] if is_single else knots.tolist(),
        anchor=float(times[-1]) if is_single else 0.0,
        periods=[] if is_dosed else find_periods(track.subject, track.clock, link.forward(track.value)),
        sources=data.scaling.sources,
        centres=data.covariates[windows.subject].mean(0, dtype=float).tolist(),
        zero=None if link.knee else float(link.forward(np.zeros(1))[0]),
        kinetics=first_guess(windows, doses, data.columns.kinds, link, form == "drug") if doses else None,
    )


def _warp(times: np.ndarray) -> float:
    """The c that spaces asinh(t / c) most evenly."""
    shares = np.linspace(0.05, 0.95, 19)
    quantiles = np.quantile(times, shares)
    top = max(times.max(), 1e-6)
    return min(
        (0.01, 0.03, 0.1, 0.3, 1.0, 100.0),
        key=lambda c: np.std(np.arcsinh(quantiles / c) / np.arcsinh(top / c) - shares),
    )


def _posterior(terms: Terms, variances: Variances, evidence: Evidence) -> _Posterior:
    precision = evidence.precision(terms.within(variances))
    weighted = precision @ terms.shared
    residuals = evidence.value - terms.offset
    # In units of the prior, the matrix is no nearer to singular than the identity is.
    scale = np.sqrt(variances.shared)
    information = np.tensordot(terms.shared, weighted, ((0, 1), (0, 1))) * np.outer(scale, scale)
    values, vectors = np.linalg.eigh((information + information.T) / 2)
    root = scale[:, None] * vectors / np.sqrt(1 + np.maximum(values, 0))
    mean = root @ (np.tensordot(residuals, weighted, 2) @ root)
    explained = weighted @ root
    weights = (precision @ residuals[..., None])[..., 0] - weighted @ mean
    return _Posterior(mean, root @ root.T, precision - explained @ explained.swapaxes(1, 2), weights)


def _improved(variances: np.ndarray, terms: Terms, posterior: _Posterior) -> np.ndarray:
    """Scales each variance by the energy that its terms were given, over their degrees of freedom."""
    spread = terms.spread(variances)
    weights = posterior.weights
    among = terms.among.reshape(len(terms.among), -1)
    energy = [
        posterior.mean**2 / spread.shared,
        spread.own * ((weights[:, None] @ terms.own) ** 2).sum((0, 1)),
        spread.noise * np.tensordot(weights**2, terms.noise, 2),
        spread.processes * (among @ (weights[:, :, None] * weights[:, None]).ravel()),
    ]
    freedom = [
        1 - np.diag(posterior.covariance) / spread.shared,
        spread.own * (posterior.precision @ terms.own * terms.own).sum((0, 1)),
        spread.noise * np.tensordot(diagonal(posterior.precision), terms.noise, 2),
        spread.processes * (among @ posterior.precision.ravel()),
    ]
    given, used = (
        np.bincount(terms.block_of_column, np.maximum(np.concatenate(parts), 0), len(variances))
        for parts in (energy, freedom)
    )
    usual = np.array([block.usual for block in terms.blocks])
    pull = (_FROM_ZERO + _FROM_INFINITY) * variances / (variances + usual * _FROM_INFINITY / _FROM_ZERO)
    factor = np.clip((given + 2 * _FROM_ZERO) / (used + 2 * pull), 0.2, 5)
    return np.where(
        [block.learned for block in terms.blocks], np.clip(variances * factor, 1e-9, 1e5), variances
    )


def _discount_outliers(evidence: Evidence, posterior: _Posterior) -> None:
    """A value far from what the others say of it gets as much noise as makes it merely unusual."""
    cells = evidence.real & (evidence.side == 0)
    own = np.maximum(diagonal(posterior.precision)[cells], 1e-12)
    needed = (posterior.weights[cells] / own / _OUTLIER) ** 2 - (1 / own - evidence.doubt[cells])
    evidence.doubt[cells] = (evidence.doubt[cells] + np.maximum(needed, 0)) / 2
