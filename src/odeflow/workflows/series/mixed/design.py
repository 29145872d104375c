"""Which terms a mixed model has. There are many, and the data choose among them by their variances."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from odeflow.workflows.series.cycles import harmonics
from odeflow.workflows.series.mixed.kinetics import Dosing, Kinetics
from odeflow.workflows.series.mixed.terms import Block, Places, Terms, single

LAGS = 6
_BESIDE_DOSES = 0.05
_MEAN_OF_BUMP = 0.207  # of exp(4 (cos − 1)), the covariance of a cycle of any shape
_FEW = 12  # covariates or inputs, up to which each has a variance of its own


class Points(NamedTuple):
    """All that is known in advance at `(B, n)` times.

    Attributes:
        covariates: `(B, C)`.
        lags: `(B, n, inputs, 1 + LAGS)`.
    """

    clock: np.ndarray
    covariates: np.ndarray
    lags: np.ndarray
    dosing: Dosing | None


@dataclass(frozen=True)
class Design:
    """
    Attributes:
        gap: The usual time between a subject's values.
        warp: The time after which samples thin out.
        knots: Where the mean curve may bend. A single series has none, since its own course takes that part.
        anchor: The time from which random walks start.
        periods: Those of its cycles.
        sources: For each covariate's column, the covariate. `centres` has its mean.
        zero: Where the link puts 0, if it is no logarithm.
        pilot: The coefficients of an earlier estimate of the mean curve.
    """

    gap: float
    warp: float
    knots: list[float]
    anchor: float
    periods: list[float]
    sources: list[int]
    centres: list[float]
    zero: float | None
    kinetics: Kinetics | None = None
    pilot: list[float] = field(default_factory=list)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Design":
        return replace(cls(**config), kinetics=config["kinetics"] and Kinetics(**config["kinetics"]))

    @property
    def is_drug(self) -> bool:
        return self.kinetics is not None and self.kinetics.knee is not None

    @property
    def lag_rates(self) -> np.ndarray:
        return np.geomspace(1 / self.gap, max(1 / (200 * self.gap), 1), LAGS)

    def warped(self, clock: np.ndarray) -> np.ndarray:
        return np.arcsinh(clock / self.warp) / np.arcsinh(1 / self.warp)

    def curve_blocks(self, clock: np.ndarray) -> list[Block]:
        """A spline that goes on as a straight line.

        Where all subjects are dosed alike, a curve in time and the doses' effect can stand in for each other.
        So beside doses the bends have a small prior, which only a contrast between regimens overcomes.
        """
        blocks = []
        if len(self.knots) > 2:
            knots = np.array(self.knots)
            t = clock[..., None]
            size = 1 / len(knots)
            blocks += [
                single(self.warped(clock), size),
                Block(np.maximum(t - knots[1:-1], 0), 3 * size),
                Block(np.maximum(self.warped(t) - self.warped(knots[1:-1]), 0), 3 * size),
                Block(np.clip((t - knots[:-1]) / np.diff(knots), 0, 1), 0.1 * size),
            ]
        line = single(clock - self.anchor, 1.0, learned=not self.kinetics)
        if self.kinetics:
            blocks = [Block(block.columns, _BESIDE_DOSES * block.usual, learned=False) for block in blocks]
        return [single(np.ones_like(clock), 4.0, learned=False), line, *blocks]

    def mean_curve(self, clock: np.ndarray) -> np.ndarray:
        """The pilot's, on the link's scale."""
        if not self.pilot:
            return np.zeros_like(clock)
        return np.concatenate([block.columns for block in self.curve_blocks(clock)], -1) @ self.pilot

    def terms(self, points: Points, parameters: np.ndarray | None) -> Terms:
        """Kinetics are linearised at each window's `parameters`, and their blocks come first."""
        clock = points.clock
        zeros = np.zeros_like(clock)
        places = Places(clock, self.warped(clock), zeros, zeros, zeros + 1)
        noise = single(zeros + 1, 0.003 if self.is_drug else 0.03)
        terms = Terms(zeros, [], [], [noise], places, self._processes)
        if parameters is not None:
            terms = self._with_doses(terms, points, parameters)
        elif self.knots:
            terms = self._along_the_curve(terms)
        if not self.is_drug:
            shared = self.curve_blocks(clock) + self._covariate_blocks(points.covariates, terms.places)
            terms = terms.plus(shared, self._level_and_slope(clock))
        return self._with_inputs(self._with_cycles(terms), points.lags)

    def _with_doses(self, terms: Terms, points: Points, parameters: np.ndarray) -> Terms:
        assert self.kinetics and points.dosing
        response, jacobian = self.kinetics.linearised(parameters, points.dosing, points.clock)
        offset = response - (jacobian * (parameters - self.kinetics.start)[:, None]).sum(-1)
        shared = [
            block._replace(columns=jacobian @ block.columns) for block in self.loadings(points.covariates)
        ]
        ways = [jacobian @ direction for direction in self.kinetics.own_directions]
        noises = [np.tanh(ways[-1])]  # absorption is erratic
        if self.is_drug:
            gate = np.tanh(response)
            terms = replace(terms, places=terms.places._replace(gate=gate))
            # Its error is in proportion to it, or to its root.
            noises += [gate, gate / np.sqrt(np.cosh(response.clip(max=30)))]
        own = [single(way, 0.02) for way in ways]
        return replace(terms, offset=offset).plus(shared, own, [single(size, 0.01) for size in noises])

    def loadings(self, covariates: np.ndarray) -> list[Block]:
        """How the shared coefficients move each window's kinetic parameters; the columns are `(B, p, k)`."""
        assert self.kinetics is not None
        prior = np.diag(self.kinetics.doubt)
        blocks = [Block(np.broadcast_to(prior, (len(covariates), *prior.shape)), 1.0, learned=False)]
        for group in self._covariate_groups(covariates):
            blocks += [Block(way[:, None] * group[:, None], 0.01) for way in self.kinetics.common_directions]
        return blocks

    def _covariate_groups(self, covariates: np.ndarray) -> list[np.ndarray]:
        sources = np.array(self.sources, int)
        sources = sources * (sources.max(initial=0) < _FEW)
        return [(covariates - self.centres)[:, sources == source] for source in np.unique(sources)]

    def _covariate_blocks(self, covariates: np.ndarray, places: Places) -> list[Block]:
        """Each moves the level, the slope and the size of the curve. A few may also bend it."""
        shapes = [
            single(np.ones_like(places.clock), 0.05),
            single(places.clock, 0.02),
            single(places.height, 0.05),
        ]
        if len(self.sources) <= _FEW:
            shapes.append(
                Block(np.cos(np.pi * np.clip(places.warped, 0, 1)[..., None] * np.arange(2, 6)), 0.002)
            )
        return [
            Block(
                (group[:, None, :, None] * shape.columns[:, :, None]).reshape(*places.clock.shape, -1),
                shape.usual,
            )
            for group in self._covariate_groups(covariates)
            for shape in shapes
        ]

    def _level_and_slope(self, clock: np.ndarray) -> list[Block]:
        """Lines through several points, whose variances together give any correlation of level and slope."""
        pivots = (0, -1, 1) if self.knots else (self.anchor,)
        return [single(np.ones_like(clock), 0.2), *(single(clock - pivot, 0.03) for pivot in pivots)]

    def _along_the_curve(self, terms: Terms) -> Terms:
        """A subject's curve may be larger, earlier or faster than the mean, and noisier where it is high."""
        clock = terms.places.clock
        grid = self.mean_curve(np.array([0, *self.knots]))
        size = max(np.ptp(grid), 0.3)
        mean = self.mean_curve(clock)
        height = np.maximum(mean - grid.min(), 0) / size
        slope = (self.mean_curve(clock + self.gap / 2) - self.mean_curve(clock - self.gap / 2)) / self.gap
        own = [
            single(height, 0.1),
            single(1 - height, 0.02),
            single(slope, 1e-4),
            single(clock * slope, 0.003),
        ]
        if self.zero is not None:
            own.append(single((mean - self.zero) / np.abs(grid - self.zero).max(initial=0.3), 0.1))
        noise = [single(height, 0.01), single(np.maximum(1 - height, 0) ** 2, 0.01)]
        places = terms.places._replace(growth=(mean - grid[0]) / size, height=height)
        return replace(terms, places=places).plus([], own, noise)

    def _with_cycles(self, terms: Terms) -> Terms:
        """Where there are several subjects, each has its own size and phase too."""
        for period in self.periods:
            waves = harmonics(terms.places.clock, period, self.gap)
            blocks = [Block(waves[..., :2], 0.3), Block(waves[..., 2:], 0.02)]
            terms = terms.plus(
                blocks, [block._replace(usual=block.usual / 3) for block in blocks if self.knots]
            )
        return terms

    def _with_inputs(self, terms: Terms, lags: np.ndarray) -> Terms:
        """Each acts at once, and through lags."""
        gate = terms.places.gate
        inputs = lags.shape[2]
        gated = gate[..., None, None] * lags
        for group in [gated] if inputs > _FEW else [gated[:, :, [k]] for k in range(inputs)]:
            blocks = [Block(group[..., 0], 0.05), Block(group[..., 1:].reshape(*gate.shape, -1), 0.1)]
            terms = terms.plus(blocks, [block._replace(usual=0.003) for block in blocks if self.knots])
        return terms

    def _processes(self, a: Places, b: Places) -> Iterator[tuple[np.ndarray, float]]:
        """Rough and smooth departures that pass, at several speeds; and a level and a slope that wander."""
        gate = a.gate * b.gate
        size = 0.2 if self.is_drug else 1.0
        lag = np.abs(a.warped - b.warped)
        for length in np.geomspace(min(1.5 * self.gap, 0.1), 0.5, 2 if self.gap > 0.02 else 4):
            near = gate * np.exp(-lag / length)
            smooth = near * (1 + lag / length)
            yield near, 0.01 * size
            yield smooth, 0.01 * size
        if self.is_drug:
            return
        walk, drift = _walks(a.clock - self.anchor, b.clock - self.anchor)
        yield walk, 0.03
        yield drift, 0.1
        if self.knots and not self.kinetics:
            yield smooth * a.height * b.height, 0.02
            yield from zip(_walks(a.growth, b.growth), (0.02, 0.1), strict=True)
        for period in self.periods:
            turns = np.abs(a.clock - b.clock) / period
            wave = np.cos(2 * np.pi * turns)
            yield wave * np.exp(-turns / 0.7), 0.01
            yield wave * np.exp(-turns / 3), 0.01
            yield walk * wave, 0.01
            yield walk * (np.exp(4 * (wave - 1)) - _MEAN_OF_BUMP), 0.01


def _walks(s: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The covariances of a Wiener process, which runs both ways from 0, and of its integral."""
    shared = np.minimum(np.abs(s), np.abs(t)) * (s * t > 0)
    return shared, shared**2 * (np.maximum(np.abs(s), np.abs(t)) / 2 - shared / 6)
