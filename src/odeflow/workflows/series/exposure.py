"""What is left of doses and inputs after first-order decay: dx/dt = −k x + input, in closed form.

Every sum is cumulative, so the cost is linear in the number of doses and of times.
"""

from dataclasses import dataclass

import numpy as np
import torch

from odeflow.workflows.series.dataset import Dataset, moment

_NEVER = 1e9


@dataclass(frozen=True, eq=False)
class Doses:
    """The doses of `B` subjects as `Records` has them, but in model units and padded to `(B, K)`."""

    time: np.ndarray
    kind: np.ndarray
    amount: np.ndarray
    duration: np.ndarray
    interval: np.ndarray
    reset: np.ndarray

    @classmethod
    def of(cls, data: Dataset, subjects: np.ndarray) -> "Doses":
        index, rank, row = data.doses.take(subjects)
        frame = data.records.doses

        def padded(values: np.ndarray, fill: float = 0.0) -> np.ndarray:
            array = np.full((len(subjects), rank.max(initial=0) + 1), fill)
            array[row, rank] = values[index]
            return array

        return cls(
            time=padded(data.dose_time, _NEVER),
            kind=padded(frame.kind.to_numpy(), -1),
            amount=padded(data.dose),
            duration=padded(frame.duration.to_numpy()) / data.scaling.span,
            interval=padded(frame.interval.to_numpy()) / data.scaling.span,
            reset=padded(frame.reset.to_numpy()),
        )

    def of_kind(self, kind: int) -> np.ndarray:
        """The amounts of one kind, `(B, K, 1)`."""
        return (self.amount * (self.kind == kind))[..., None]


def decayed(times: np.ndarray, amounts: np.ndarray, rates: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """Σ amount · exp(−rate (clock − time)) over the times up to each clock.

    Args:
        times: `(B, K)`.
        amounts: `(B, K, R)` or `(B, K, 1)`, none of them negative.
        rates: `(B, R)`.
        clock: `(B, N)`.

    Returns:
        `(B, N, R)`.
    """
    order = np.argsort(times, kind="stable")
    with np.errstate(divide="ignore"):
        logs = np.log(amounts) + rates[:, None] * times[..., None]
    sums = np.logaddexp.accumulate(np.take_along_axis(logs, order[..., None], 1), 1)
    sums = np.pad(sums, ((0, 0), (1, 0), (0, 0)), constant_values=-np.inf)
    given = _count_until(np.take_along_axis(times, order, 1), clock)
    return np.exp(np.take_along_axis(sums, given[..., None], 1) - rates[:, None] * clock[..., None])


def _count_until(times: np.ndarray, clock: np.ndarray) -> np.ndarray:
    return torch.searchsorted(
        torch.tensor(times).contiguous(), torch.tensor(clock).contiguous(), right=True
    ).numpy()


def remaining(doses: Doses, amounts: np.ndarray, rates: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """As `decayed`, for `amounts` that are given as the `doses` are."""
    left = _without_resets(doses, amounts, rates, clock)
    if not doses.reset.any():
        return left
    resets = np.sort(np.where(doses.reset, doses.time - 3 * moment(doses.time), _NEVER))
    latest = _count_until(resets, clock)
    since = np.where(latest > 0, np.take_along_axis(resets, latest - 1, 1), clock)
    before = _without_resets(doses, amounts, rates, since) * (latest > 0)[..., None]
    return left - before * np.exp(-rates[:, None] * (clock - since)[..., None]) if before.any() else left


def _without_resets(doses: Doses, amounts: np.ndarray, rates: np.ndarray, clock: np.ndarray) -> np.ndarray:
    duration = doses.duration[..., None]
    left = decayed(doses.time, amounts * (duration == 0), rates, clock)
    if duration.any():
        flow = amounts / np.where(duration > 0, duration, np.inf)
        for times, sign in ((doses.time, 1), (doses.time + doses.duration, -1)):
            steps = decayed(times, flow, np.zeros_like(rates[:, :1]), clock) - decayed(
                times, flow, rates, clock
            )
            left += sign * steps / rates[:, None]
    if doses.interval.any():
        # Just before its time, so that a trough sees the earlier doses of a steady state.
        left += decayed(doses.time - 2 * moment(doses.time), amounts * _earlier(doses, rates), rates, clock)
    return left


def _earlier(doses: Doses, rates: np.ndarray) -> np.ndarray:
    """What the endless series before a steady-state dose leaves at its time, for a unit amount."""
    steady = doses.interval[..., None] > 0
    interval = np.where(steady, doses.interval[..., None], 1) * rates[:, None]
    duration = np.clip(doses.duration[..., None] * rates[:, None], 1e-12, interval)
    return steady * np.exp(duration - interval) * np.expm1(-duration) / duration / np.expm1(-interval)


def lagged(times: np.ndarray, values: np.ndarray, rates: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """One held input at `clock`, and after a first-order lag at each of the `rates`: `(N, 1 + R)`.

    Before its first time it is taken to have had its first value for ever.
    """
    held = values[np.maximum(np.searchsorted(times, clock, "right") - 1, 0)]
    steps = np.diff(values, prepend=values[0])[None, :, None]
    up, down = (decayed(times[None], np.maximum(s, 0), rates[None], clock[None])[0] for s in (steps, -steps))
    return held[:, None] - np.pad(up - down, ((0, 0), (1, 0)))
