"""On a GPU: the size of field from which a warp per row beats a thread, and the graph backend beats both.

python -m benchmarks.crossover [--batch N] [--device cpu]
"""

import argparse
import os
from unittest import mock

import torch
from torch import nn

import odeflow
from benchmarks import contenders, workloads
from benchmarks.timing import measure

SIZES = ((2, 16), (4, 32), (8, 64), (16, 64), (32, 128), (64, 256))
LAYOUTS = {"cuda": ["thread", "warp"], "cpu": [""]}


def milliseconds(job: contenders.Workload, backend: str, layout: str = "") -> str:
    with mock.patch.dict(os.environ, ODEFLOW_CUDA_LAYOUT=layout):
        try:
            calls = contenders.ours(job, backend, job.tolerance)
            return " / ".join(f"{1e3 * measure(call, 0.5).median:.3g}" for call in calls)
        except odeflow.BackendError:
            return "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--device", choices=LAYOUTS, default="cuda")
    options = parser.parse_args()
    layouts = LAYOUTS[options.device]
    print(
        "State, width",
        *(f"native {layout}" for layout in layouts),
        "graph (ms, forward / gradient)",
        sep=" | ",
    )
    for state, width in SIZES:
        job = contenders.workload("small", options.device, options.batch)
        layers = [
            nn.Linear(state, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, state),
        ]
        job.field = workloads.Network(nn.Sequential(*layers)).to(options.device)
        job.y0 = torch.randn(options.batch, state, device=options.device)
        cells = [milliseconds(job, "native", layout) for layout in layouts]
        print(f"{state}, {width}", *cells, milliseconds(job, "graph"), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
