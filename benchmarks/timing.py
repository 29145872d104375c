"""One way to time a call, for every benchmark."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Timing(NamedTuple):
    """Seconds: the median of the warm calls, and the first call."""

    median: float
    first: float


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(call: Callable[[], object], budget: float = 1.5) -> Timing:
    """Times `call` at least three times after the first, and for about `budget` seconds."""
    first = _seconds(call)
    time.sleep(0.2)  # Another library's worker threads spin for a while after their last job.
    times: list[float] = []
    while len(times) < 3 or (sum(times) < budget and len(times) < 2000):
        times.append(_seconds(call))
    return Timing(statistics.median(times), first)
