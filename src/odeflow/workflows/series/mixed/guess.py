"""A start for the kinetics, from a grid of one-compartment models. The fit only finds the nearest optimum."""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from odeflow.workflows.series.exposure import Doses, remaining
from odeflow.workflows.series.mixed.kinetics import Kinetics
from odeflow.workflows.series.mixed.links import MixedLink
from odeflow.workflows.series.mixed.windows import Windows

_GRID = 14
_ABSORBED_PENALTY = 4.0  # on the deviance
_LEAST_UNIT = 1e-6


class _Choice(NamedTuple):
    """Places on the grid of rates. A kind whose absorption is no faster than the elimination has none."""

    rate: int
    absorptions: list[int]

    @property
    def absorbed(self) -> list[bool]:
        return [absorption > self.rate for absorption in self.absorptions]

    def varied(self, kind: int, rate: int, absorption: int) -> "_Choice":
        absorptions = [a * absorbed for a, absorbed in zip(self.absorptions, self.absorbed, strict=True)]
        absorptions[kind] = absorption
        return _Choice(rate, absorptions)


def first_guess(windows: Windows, doses: Doses, kinds: int, link: MixedLink, is_drug: bool) -> Kinetics:
    rates = _grid_of_rates(windows, doses)
    every = np.broadcast_to(rates, (len(windows.clock), _GRID))
    left = [remaining(doses, doses.of_kind(k), every, windows.clock) for k in range(kinds)]

    def responses(choice: _Choice) -> tuple[np.ndarray, np.ndarray]:
        """Each kind's, `(B, n, kinds)`, in units of its usual size; and those."""
        k = choice.rate
        parts = [
            (x[..., k] - x[..., a]) * rates[a] / (rates[a] - rates[k]) if a > k else x[..., k]
            for x, a in zip(left, choice.absorptions, strict=True)
        ]
        columns = np.maximum(np.stack(parts, -1), 0)
        real = columns[windows.real]
        unit = np.maximum(np.quantile(real, 0.9, axis=0), real.max(0) / 10 + _LEAST_UNIT)
        return columns / unit, unit

    def misfit(choice: _Choice) -> float:
        return _regressed(responses(choice)[0], windows, link, is_drug)[0] + _ABSORBED_PENALTY * sum(
            choice.absorbed
        )

    pairs = list(combinations_with_replacement(range(_GRID), 2))
    best = min((_Choice(rate, [absorption] * kinds) for rate, absorption in pairs), key=misfit)
    for kind in [*range(kinds)] * 2 if kinds > 1 else ():
        best = min((best.varied(kind, *pair) for pair in pairs), key=misfit)
    columns, unit = responses(best)
    start = Kinetics.starting_at(
        rates[best.rate], _regressed(columns, windows, link, is_drug)[1], rates[best.absorptions]
    )
    amounts = [doses.amount[doses.kind == k] for k in range(kinds)]
    typical = [float(np.median(given)) if len(given) else 1.0 for given in amounts]
    return Kinetics(link.knee if is_drug else None, start, best.absorbed, typical, unit.tolist())


def _grid_of_rates(windows: Windows, doses: Doses) -> np.ndarray:
    """From slower to faster than the samples' times since their latest dose can show."""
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
        gains = np.maximum(np.linalg.lstsq(columns[real] * weight[:, None], y * weight, rcond=None)[0], 0.01)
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
