"""What the check of the gradient costs, and how near the gradient is to the ODE's own.

python -m benchmarks.gradient_check [WORKLOAD ...]
"""

import sys
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import odeflow
from benchmarks.contenders import Workload, flat, workload
from benchmarks.timing import in_turns

ROWS = [
    *((name, {}) for name in ("small", "single", "wide", "conv", "relu")),
    ("small", {"per_sample": True}),
    ("relu", {"per_sample": True}),
    *((name, {"backend": "eager"}) for name in ("small", "single", "wide", "relu")),
    *((name, {"backend": "eager", "gradient": "backprop"}) for name in ("small", "conv")),
]


def relu_workload() -> Workload:
    """`small`, with ReLU in place of tanh."""
    job = workload("small", "cpu")
    job.field.net = nn.Sequential(*(nn.ReLU() if isinstance(x, nn.Tanh) else x for x in job.field.net))
    return job


def gradient(job: Workload, **options: Any) -> tuple[tuple[Tensor, ...], odeflow.Solution]:
    options = {"rtol": job.tolerance, "atol": job.tolerance} | options
    solution = odeflow.solve(job.field, job.y0, job.t, **options)
    return torch.autograd.grad(solution.ys.square().mean(), list(job.field.parameters())), solution


def reference(job: Workload) -> np.ndarray:
    """In float64, on many short steps."""
    exact = replace(job, field=deepcopy(job.field).double(), y0=job.y0.double(), t=job.t.double())
    steps = 50 if job.y0.ndim > 2 else 4000 if job.y0.shape[1] < 10 else 100
    return flat(gradient(exact, step_size=float(job.t[-1]) / steps)[0])


def main() -> None:
    print("| Workload | Options | Backend | Unchecked, ms | The check adds | Steps | Refined | Error |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    references: dict[str, np.ndarray] = {}
    for name, options in ROWS:
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        job = relu_workload() if name == "relu" else workload(name, "cpu")
        if name not in references:
            references[name] = reference(job)
        unchecked = partial(gradient, job, controller=odeflow.Controller(check_gradient=False), **options)
        checked = partial(gradient, job, **options)
        unchecked()
        found, solution = checked()
        error = np.linalg.norm(flat(found) - references[name]) / np.linalg.norm(references[name])
        before, after = in_turns([unchecked, checked], rounds=7)
        stats = solution.stats
        cells = [name, ", ".join(f"{key}={value}" for key, value in options.items()), solution.backend]
        cells += [f"{1000 * before:.3g}", f"{after / before - 1:.0%}", str(int(stats.accepted.max()))]
        print(f"| {' | '.join(cells)} | {int(stats.refined.max())} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
