"""The response to doses: linear compartments, whose parameters each subject has its own of.

A dose enters directly, or through two stages of absorption. It then leaves as a sum of three exponentials.
A *drug* is that amount itself, so it is 0 without a dose. An *effect* moves a variable that has a course of
its own, and may saturate.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from odeflow.workflows.series.exposure import Doses, remaining
from odeflow.workflows.series.mixed.links import MixedLink
from odeflow.workflows.series.mixed.windows import Windows

# Parameters: logarithms, but for the last two here and an effect's gains. Three for each kind of dose follow.
SCALE, RATE, RATIO, SHARE, FASTEST_RATIO, FASTEST_SHARE, SATURATION, DOSE_ON_SCALE, DOSE_ON_RATE, _KINDS = (
    range(10)
)
GAIN, ABSORPTION, TRANSIT = (slice(_KINDS + k, None, 3) for k in range(3))
_START = [0.0, 0.0, 2.0, -2.0, 3.3, -3.0, -1.0, 0.0, 0.0]
_DOUBT = [0.0, 1.0, 0.8, 1.5, 0.8, 1.5, 1.5, 0.1, 0.1]  # prior standard deviations
_START_TRANSIT = 2.5
_DOUBT_OF_KIND = [1.5, 1.0, 1.2]
_STEP = 1e-4
_GRID = 14
_ABSORBED_PENALTY = 4.0  # in twice the log-likelihood


class Dosing(NamedTuple):
    """The doses of `B` subjects, and the time and value `(B, 1)` of the last sample before the first of them."""

    doses: Doses
    prior_time: np.ndarray
    prior_value: np.ndarray


@dataclass(frozen=True)
class Kinetics:
    """
    Attributes:
        knee: That of a drug's link; `None` for an effect.
        start: The parameters' prior mean.
        absorbed: For each kind of dose, whether it is.
        typical: Each kind's usual amount, in model units.
        unit: Each kind's usual response to its doses.
    """

    knee: float | None
    start: list[float]
    absorbed: list[bool]
    typical: list[float]
    unit: list[float]

    @property
    def doubt(self) -> np.ndarray:
        return np.array(_DOUBT + _DOUBT_OF_KIND * len(self.absorbed))

    def direction(self, *moved: tuple[int | slice, float]) -> np.ndarray:
        vector = np.zeros(len(self.start))
        for index, amount in moved:
            vector[index] = amount
        return vector

    @property
    def common_directions(self) -> np.ndarray:
        """How covariates may move the parameters: the size alone, the rates alone, and the volume."""
        moves = [[(SCALE, 1)], [(RATE, 1)], [(SCALE, 1), (RATE, 1)]]
        return np.array([self.direction(*move) for move in moves])

    @property
    def own_directions(self) -> np.ndarray:
        """How subjects differ: in those ways, in the last phase, in distribution and in absorption."""
        moves = [
            [(RATE, 1), (RATIO, -1), (FASTEST_RATIO, -1)],
            [(SHARE, 1), (FASTEST_SHARE, 1)],
            [(ABSORPTION, 1)],
        ]
        return np.concatenate([self.common_directions, [self.direction(*move) for move in moves]])

    def linearised(
        self, parameters: np.ndarray, dosing: Dosing, clock: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The response `(B, n)` on the link's scale, and its Jacobian `(B, n, p)`, at `parameters` `(B, p)`."""
        size = parameters.shape[1]
        responses = self.response(parameters[:, None] + _STEP * np.eye(size + 1, size, -1), dosing, clock)
        return responses[..., 0], (responses[..., 1:] - responses[..., :1]) / _STEP

    def response(self, parameters: np.ndarray, dosing: Dosing, clock: np.ndarray) -> np.ndarray:
        """`(B, n, S)`, for `S` sets of parameters `(B, S, p)`."""
        log_rate = parameters[..., RATE] + parameters[..., DOSE_ON_RATE] * self._first_size(dosing.doses)
        rates = np.exp(log_rate[..., None] + np.insert(parameters[..., [RATIO, FASTEST_RATIO]], 0, 0, -1))
        amounts = np.stack(
            [self._amount(k, parameters, rates, dosing.doses, clock) for k in range(len(self.unit))], -1
        )
        gains = parameters[:, None, :, GAIN]
        scale = np.exp(parameters[:, None, :, SCALE])
        if self.knee is None:
            half = np.exp(parameters[:, None, :, SATURATION, None])
            return scale * (gains * amounts * (1 + half) / (1 + half * amounts)).sum(-1)
        since = np.maximum(clock - dosing.prior_time, 0)[..., None]
        carried = dosing.prior_value[..., None] / self.knee * np.exp(-rates[:, None, :, 0] * since)
        return np.arcsinh(scale * (np.exp(gains) * amounts).sum(-1) + carried)

    def _sizes(self, doses: Doses) -> np.ndarray:
        """The logarithm of each amount over its kind's usual one; 0 in the padding."""
        return np.log(
            np.where(doses.kind < 0, 1, doses.amount / np.array(self.typical)[doses.kind.astype(int)])
        )

    def _first_size(self, doses: Doses) -> np.ndarray:
        """It stands for the regimen's level, since a later dose must not change what came before it."""
        return self._sizes(doses)[:, :1]

    def _amount(
        self, kind: int, parameters: np.ndarray, rates: np.ndarray, doses: Doses, clock: np.ndarray
    ) -> np.ndarray:
        """What one kind of dose leaves in the central compartment, `(B, n, S)`."""
        shares = np.exp(np.insert(parameters[..., [SHARE, FASTEST_SHARE]], 0, 0, -1))
        if self.absorbed[kind]:
            absorption = np.exp(parameters[..., ABSORPTION][..., kind, None])
            for stage in (absorption, absorption * np.exp(parameters[..., TRANSIT][..., kind, None])):
                rates, shares = _delayed(rates, shares, stage)
        bent = doses.of_kind(kind) * np.exp(
            self._sizes(doses)[..., None] * parameters[:, None, :, DOSE_ON_SCALE]
        )
        left = remaining(doses, bent.repeat(rates.shape[-1], -1), rates.reshape(len(rates), -1), clock)
        return (
            np.maximum((left.reshape(*clock.shape, *rates.shape[1:]) * shares[:, None]).sum(-1), 0)
            / self.unit[kind]
        )


def _delayed(rates: np.ndarray, shares: np.ndarray, stage: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convolves a sum of exponentials with a stage of absorption, by partial fractions."""
    stage = np.where((np.abs(stage / rates - 1) < 1e-6).any(-1, keepdims=True), stage * (1 + 1e-5), stage)
    shares = shares * stage / (stage - rates)
    return np.concatenate([rates, stage], -1), np.concatenate([shares, -shares.sum(-1, keepdims=True)], -1)


def first_guess(windows: Windows, doses: Doses, kinds: int, link: MixedLink, is_drug: bool) -> Kinetics:
    """Searches a grid of one-compartment models, since the fit only finds the optimum that is nearest."""
    rates = _grid_of_rates(windows, doses)
    every = np.broadcast_to(rates, (len(windows.clock), _GRID))
    left = [remaining(doses, doses.of_kind(k), every, windows.clock) for k in range(kinds)]

    def candidate(rate: int, absorption: list[int]) -> tuple[float, Kinetics]:
        """An absorption at the index `rate` stands for none."""
        columns = [
            x[..., rate] if a == rate else (x[..., rate] - x[..., a]) * rates[a] / (rates[a] - rates[rate])
            for x, a in zip(left, absorption, strict=True)
        ]
        unit = [float(np.quantile(x[windows.real], 0.9) or x.max() or 1) for x in np.maximum(columns, 0)]
        misfit, gains = _regressed(np.maximum(np.stack(columns, -1), 0) / unit, windows, link, is_drug)
        start = [
            *_START,
            *np.ravel(
                [(g, np.log(rates[a]), _START_TRANSIT) for g, a in zip(gains, absorption, strict=True)]
            ),
        ]
        start[RATE] = np.log(rates[rate])
        absorbed = [a != rate for a in absorption]
        guess = Kinetics(link.knee if is_drug else None, [*map(float, start)], absorbed, [], unit)
        return misfit + _ABSORBED_PENALTY * sum(absorbed), guess

    pairs = [*((k, k) for k in range(_GRID)), *combinations(range(_GRID), 2)]
    rate, common = min(pairs, key=lambda pair: candidate(pair[0], [pair[1]] * kinds)[0])
    best = (rate, [common] * kinds)
    for k in [*range(kinds)] * 2 * (kinds > 1):
        others = [[max(a, r) if a != best[0] else r for a in best[1]] for r in range(_GRID)]
        tried = [(r, [*others[r][:k], a, *others[r][k + 1 :]]) for r, a in pairs]
        best = min(tried, key=lambda choice: candidate(*choice)[0])
    given = [doses.amount[doses.kind == k] for k in range(kinds)]
    return replace(candidate(*best)[1], typical=[float(np.median(a)) if len(a) else 1.0 for a in given])


def _grid_of_rates(windows: Windows, doses: Doses) -> np.ndarray:
    """From slower than the time since the first dose can show, to faster than the time since the latest can."""
    since = windows.clock[..., None] - doses.time[:, None]
    dosed = windows.real & (since > 0).any(-1)
    if not dosed.any():
        return np.geomspace(0.3, 30, _GRID)
    latest = np.where(since > 0, since, np.inf).min(-1)[dosed]
    return np.geomspace(0.05 / np.quantile(latest, 0.9), 3 / np.quantile(latest, 0.05), _GRID)


def _regressed(
    columns: np.ndarray, windows: Windows, link: MixedLink, is_drug: bool
) -> tuple[float, np.ndarray]:
    """The gains of these responses `(B, n, kinds)`, and the deviance that is left within subjects."""
    real = windows.real
    x = link.forward(windows.value)
    if is_drug:
        y = np.sinh(x[real])
        weight = 1 / (y + np.median(y) + 1)
        gains = np.maximum(np.linalg.lstsq(columns[real] * weight[:, None], y * weight)[0], 0.01)
        residuals = x - np.arcsinh(columns @ gains)
        gains = np.log(gains)
    else:
        columns = np.concatenate([columns, np.ones_like(x)[..., None]], -1)
        fitted = np.linalg.solve(
            columns[real].T @ columns[real] + 0.1 * np.eye(columns.shape[-1]), x[real] @ columns[real]
        )
        residuals = x - columns @ fitted
        gains = fitted[:-1]
    level = (residuals * real).sum(1, keepdims=True) / (real.sum(1, keepdims=True) + 1)
    return real.sum() * np.log(np.sum((residuals - level)[real] ** 2) + np.sum(level**2) + 1e-12), gains
