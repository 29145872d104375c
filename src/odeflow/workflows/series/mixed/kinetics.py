"""The response to doses: linear compartments, whose parameters each subject has its own of.

A dose enters directly, or through two stages of absorption. It then leaves as a sum of three exponentials.
A *drug* is that amount itself, so it is 0 without a dose. An *effect* moves a variable that has a course of
its own, and may saturate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from odeflow.workflows.series.exposure import Doses, remaining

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


class Dosing(NamedTuple):
    """The doses of `B` subjects, and the time and value `(B, 1)` of the last sample before any."""

    doses: Doses
    prior_time: np.ndarray
    prior_value: np.ndarray


@dataclass(frozen=True)
class Kinetics:
    """The form of the response, and the prior of its parameters.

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

    @staticmethod
    def starting_at(rate: float, gains: np.ndarray, absorptions: np.ndarray) -> list[float]:
        """The parameters of about one compartment."""
        start = np.append(_START, np.full(3 * len(gains), _START_TRANSIT))
        start[RATE] = np.log(rate)
        start[GAIN] = gains
        start[ABSORPTION] = np.log(absorptions)
        return start.tolist()

    @property
    def doubt(self) -> np.ndarray:
        return np.array(_DOUBT + _DOUBT_OF_KIND * len(self.absorbed))

    def _direction(self, index: int | slice | list[int]) -> np.ndarray:
        vector = np.zeros(len(self.start))
        vector[index] = 1
        return vector

    @property
    def common_directions(self) -> np.ndarray:
        """How covariates may move the parameters: the size alone, the rates alone, and the volume."""
        size = self._direction(SCALE)
        rates = self._direction(RATE)
        return np.array([size, rates, size + rates])

    @property
    def own_directions(self) -> np.ndarray:
        """How subjects differ: in those ways, in the last phase, in distribution and in absorption."""
        last_phase = self._direction(RATE) - self._direction([RATIO, FASTEST_RATIO])
        distribution = self._direction([SHARE, FASTEST_SHARE])
        return np.array([*self.common_directions, last_phase, distribution, self._direction(ABSORPTION)])

    def linearised(
        self, parameters: np.ndarray, dosing: Dosing, clock: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The response `(B, n)` on the link's scale and its Jacobian `(B, n, p)`, at `(B, p)` parameters."""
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
        parts = left.reshape(*clock.shape, *rates.shape[1:]) * shares[:, None]
        total = parts.sum(-1)
        # At the moment of an absorbed dose the parts cancel, but for rounding.
        return np.where(total > 1e-9 * np.abs(parts).sum(-1), total, 0) / self.unit[kind]


def _delayed(rates: np.ndarray, shares: np.ndarray, stage: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convolves a sum of exponentials with a stage of absorption, by partial fractions."""
    stage = np.where((np.abs(stage / rates - 1) < 1e-6).any(-1, keepdims=True), stage * (1 + 1e-5), stage)
    shares = shares * stage / (stage - rates)
    return np.concatenate([rates, stage], -1), np.concatenate([shares, -shares.sum(-1, keepdims=True)], -1)
