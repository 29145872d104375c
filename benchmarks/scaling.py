"""The native backend's first call, and how its time grows with the batch, the steps and the state.

python -m benchmarks.scaling
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import odeflow
from benchmarks import contenders
from benchmarks.timing import Call, figures, in_turns, measure


def first_call() -> None:
    start = time.perf_counter()
    contenders.ours(contenders.workload("small", "cpu"), "native", 1e-5).gradient()
    print(f"{time.perf_counter() - start:.1f} s")


def milliseconds(batch: int, steps: int) -> str:
    job = contenders.workload("small", "cpu", batch)
    calls = contenders.ours(job, "native", job.tolerance, step_size=10 / steps)
    return " / ".join(f"{1e3 * measure(call, 0.5).median:.1f}" for call in calls)


def by_width(entries: int) -> list[Call]:
    """400 steps of Lorenz's model of 1996, a ring whose entries all depend on each other; both passes."""
    forcing = torch.tensor(8.0, requires_grad=True)
    y0 = torch.randn(entries, generator=torch.Generator().manual_seed(0))

    def solve() -> torch.Tensor:
        def field(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return (y.roll(-1) - y.roll(2)) * y.roll(1) - y + forcing

        return odeflow.solve(field, y0, [0, 2], step_size=0.005).ys

    return [torch.no_grad()(solve), lambda: torch.autograd.grad(solve().square().mean(), forcing)]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ODEFLOW_CACHE"] = cache
        for state in ("empty", "filled"):
            print(f"First gradient in a new process, cache {state}:", end=" ", flush=True)
            subprocess.run([sys.executable, "-m", "benchmarks.scaling", "first"], check=True)
        for batch, steps in [(1024, 20), (10_240, 20), (1024, 200)]:
            print(f"Batch {batch}, {steps} steps: {milliseconds(batch, steps)} ms, forward / with gradient")
        narrow, wide = by_width(1000), by_width(10_000)
        seconds = [in_turns(pair) for pair in zip(narrow, wide, strict=True)]
        for place, entries in enumerate(("1,000", "10,000")):
            print(f"A state of {entries} entries: {figures([1e3 * pair[place] for pair in seconds])} ms")
        print(f"That is {figures([pair[1] / pair[0] for pair in seconds])} times as long; the target is 10")


if __name__ == "__main__":
    first_call() if sys.argv[1:] == ["first"] else main()
