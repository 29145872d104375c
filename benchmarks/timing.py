"""One way to time calls, for every benchmark."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Call = Callable[[], object]


class Timing(NamedTuple):
    """Seconds: the median of the warm calls, and the first call."""

    median: float
    first: float


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _repeated(call: Call, budget: float, least: int, pause: float = 0.2) -> list[float]:
    time.sleep(pause)  # Another library's worker threads spin for a while after their last job.
    times: list[float] = []
    while len(times) < least or (sum(times) < budget and len(times) < 2000):
        times.append(_seconds(call))
    return times


def measure(call: Call, budget: float = 1.5, pause: float = 0.2) -> Timing:
    """Times `call` at least three times after the first, and for about `budget` seconds."""
    first = _seconds(call)
    return Timing(statistics.median(_repeated(call, budget, 3, pause)), first)


def in_turns(calls: Sequence[Call], rounds: int = 5) -> list[float]:
    """The median seconds of warm calls that take turns, so that a slow spell meets them all."""
    turns = [[statistics.median(_repeated(call, 0.4, 1)) for call in calls] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def figures(numbers: Sequence[float]) -> str:
    """To three digits, with slashes between them."""
    return " / ".join(f"{float(f'{number:.3g}'):g}" for number in numbers)
