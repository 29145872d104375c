"""What the check of the gradient costs, and how near the gradient is to the ODE's own.

    python -m benchmarks.gradient_check [WORKLOAD ...]

The errors are those without and with the check.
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
from benchmarks.idioms import CASES
from benchmarks.ordinary import built
from benchmarks.timing import in_turns

ROWS = [
    *((name, {}) for name in ("small", "single", "wide", "conv", "relu")),
    *((name, {}) for name in ("2-D convolution", "counter")),
    ("small", {"per_sample": True}),
    ("relu", {"per_sample": True}),
    *((name, {"backend": "eager"}) for name in ("small", "single", "wide", "relu")),
    *((name, {"backend": "eager", "gradient": "backprop"}) for name in ("small", "conv")),
]


def named(name: str) -> Workload:
    """A workload of the speed benchmark, an ordinary field, or "relu": `small` with ReLU in place of tanh."""
    job = workload("small" if name in (*CASES, "relu") else name, "cpu")
    if name in CASES:
        case = built(CASES[name])
        return replace(job, field=case.field, y0=case.y0, t=case.t)
    if name == "relu":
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


def error(found: tuple[Tensor, ...], right: np.ndarray) -> str:
    return f"{np.linalg.norm(flat(found) - right) / np.linalg.norm(right):.1e}"


def main() -> None:
    print("| Workload | Options | Backend | Unchecked, ms | The check adds | Steps | Refined | Errors |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    references: dict[str, np.ndarray] = {}
    for name, options in ROWS:
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        job = named(name)
        if name not in references:
            references[name] = reference(job)
        unchecked = partial(gradient, job, controller=odeflow.Controller(check_gradient=False), **options)
        checked = partial(gradient, job, **options)
        found, solution = checked()
        errors = " / ".join(error(x, references[name]) for x in (unchecked()[0], found))
        before, after = in_turns([unchecked, checked], rounds=21)
        stats = solution.stats
        cells = [name, ", ".join(f"{key}={value}" for key, value in options.items()), solution.backend]
        cells += [f"{1000 * before:.3g}", f"{after / before - 1:.0%}", str(int(stats.accepted.max()))]
        print(f"| {' | '.join(cells)} | {int(stats.refined.max())} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
