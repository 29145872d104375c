"""The native backend's first call, and how its time grows with the batch and the steps.

python -m benchmarks.scaling
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks import contenders
from benchmarks.timing import measure


def first_call() -> None:
    start = time.perf_counter()
    contenders.ours(contenders.workload("small", "cpu"), "native", 1e-5).gradient()
    print(f"{time.perf_counter() - start:.1f} s")


def milliseconds(batch: int, steps: int) -> str:
    job = contenders.workload("small", "cpu", batch)
    calls = contenders.ours(job, "native", job.tolerance, step_size=10 / steps)
    return " / ".join(f"{1e3 * measure(call, 0.5).median:.1f}" for call in calls)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ODEFLOW_CACHE"] = cache
        for state in ("empty", "filled"):
            print(f"First gradient in a new process, cache {state}:", end=" ", flush=True)
            subprocess.run([sys.executable, "-m", "benchmarks.scaling", "first"], check=True)
        for batch, steps in [(1024, 20), (10_240, 20), (1024, 200)]:
            print(f"Batch {batch}, {steps} steps: {milliseconds(batch, steps)} ms, forward / with gradient")


if __name__ == "__main__":
    first_call() if sys.argv[1:] == ["first"] else main()
