"""The drop-in beside torchdiffeq, with the same arguments, on each workload.

    python -m benchmarks.dropin [--backend eager] [--workloads small,wide] [--methods dopri5,rk4] [--cpu-time]

The error is the largest over the outputs, against a tighter solve in float64. Fixed-step methods take 100
steps (20 where there are only two outputs).
"""

import argparse
import copy
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torchdiffeq
from torch import Tensor, nn

import odeflow.torchdiffeq as dropin
from benchmarks.contenders import workload
from benchmarks.timing import measure
from benchmarks.workloads import MLPS

TASKS = {"solve": "odeint", "backprop": "odeint", "adjoint": "odeint_adjoint"}
ADAPTIVE = ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")


def run(library: Any, task: str, field: nn.Module, y0: Tensor, t: Tensor, **arguments: Any) -> Tensor:
    """One solve and, unless the task is "solve", the gradient of its mean square."""
    with torch.set_grad_enabled(task != "solve"):
        ys = getattr(library, TASKS[task])(field, y0, t, **arguments)
        if task != "solve":
            torch.autograd.grad(ys.square().mean(), list(field.parameters()))
    return ys.detach()


def evaluations(field: nn.Module, call: Callable[[], Tensor]) -> int:
    count = [0]

    def counted(*_: object) -> None:
        count[0] += 1

    with field.register_forward_pre_hook(counted):
        call()
    return count[0]


def least_cpu_time(call: Callable[[], Tensor]) -> float:
    """For a busy machine, where wall-clock time means little."""
    times = []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def compare(name: str, method: str, backend: str, seconds: Callable[[Callable[[], Tensor]], float]) -> None:
    job = workload(name, "cpu")
    field, y0, t, tolerance = job.field, job.y0, job.t, job.tolerance
    tight = {"rtol": tolerance / 100, "atol": tolerance / 100}
    exact = run(torchdiffeq, "solve", copy.deepcopy(field).double(), y0.double(), t.double(), **tight)
    options = {} if method in ADAPTIVE or len(t) > 2 else {"step_size": float(t[-1]) / 20}
    for task in TASKS if list(field.parameters()) else ["solve"]:
        call = functools.partial(run, task=task, field=field, y0=y0, t=t, rtol=tolerance, atol=tolerance)
        theirs = functools.partial(call, torchdiffeq, method=method, options=options)
        ours = functools.partial(call, dropin, method=method, options={**options, "backend": backend})
        errors = [float((solve() - exact).abs().max()) for solve in (theirs, ours)]
        before, after = seconds(theirs), seconds(ours)
        counts = evaluations(field, theirs), evaluations(field, ours)
        print(
            f"| {name} | {method} | {task} | {1e3 * before:.1f} | {1e3 * after:.1f} | {before / after:.2f} "
            f"| {counts[0]} / {counts[1]} | {errors[0]:.0e} / {errors[1]:.0e} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--workloads", default=",".join([*MLPS, "lorenz", "conv"]))
    parser.add_argument("--methods", default="dopri5")
    parser.add_argument("--cpu-time", action="store_true", help="process time instead of wall-clock time")
    arguments = parser.parse_args()
    seconds = least_cpu_time if arguments.cpu_time else lambda call: measure(call).median
    print("| Workload | Method | Task | torchdiffeq, ms | Drop-in, ms | Speed-up | Evaluations | Error |")
    print("| --- " * 8 + "|")
    for method in arguments.methods.split(","):
        for name in arguments.workloads.split(","):
            compare(name, method, arguments.backend, seconds)


if __name__ == "__main__":
    main()
