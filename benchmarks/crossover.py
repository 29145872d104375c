"""On a GPU: the sizes of field and batch at which a thread per row, a warp per row or eager is fastest.

python -m benchmarks.crossover [STATE-WIDTH ...] [--batches N ...] [--device cpu]
"""

import argparse
import os
from unittest import mock

import odeflow
from benchmarks import contenders, workloads
from benchmarks.timing import figures, measure

SIZES = ("2-8", "4-32", "8-64", "32-128", "64-256")
LAYOUTS = {"cuda": ["thread", "warp"], "cpu": [""]}


def network(size: str, batch: int, device: str) -> contenders.Workload:
    """The workload `small` with other widths, and ten outputs."""
    state, width = map(int, size.split("-"))
    mlp = workloads.Mlp([state, width, width, state], ["tanh", "tanh"], batch, end=5.0, outputs=10)
    with mock.patch.dict(workloads.MLPS, {size: mlp}):
        return contenders.workload(size, device)


def milliseconds(job: contenders.Workload, backend: str, layout: str = "") -> str:
    with mock.patch.dict(os.environ, ODEFLOW_CUDA_LAYOUT=layout):
        try:
            calls = contenders.ours(job, backend, job.tolerance)
            return figures([1e3 * measure(call, 0.1, pause=0).median for call in calls])
        except odeflow.BackendError:
            return "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--batches", nargs="+", type=int, default=[64, 512, 2048, 16384])
    parser.add_argument("--device", choices=LAYOUTS, default="cuda")
    options = parser.parse_args()
    layouts = LAYOUTS[options.device]
    print("Milliseconds, forward / with gradient\n")
    print("| State, width | Batch", *(layout or "native" for layout in layouts), "eager |", sep=" | ")
    print("| --- " * (3 + len(layouts)) + "|")
    for size in options.sizes:
        for batch in options.batches:
            job = network(size, batch, options.device)
            cells = [*(milliseconds(job, "native", layout) for layout in layouts), milliseconds(job, "eager")]
            print(f"| {size.replace('-', ', ')} | {batch:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
