"""Peak memory and time of a gradient against the number of steps, beside torchdiffeq's two modes.

python -m benchmarks.memory [--picture FILE]

Each case runs in a process of its own, with glibc. The peak is that of the heap in use, sampled every
2 ms, above where it stood after a warm-up.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import torch
from torch import nn

import odeflow
from benchmarks import contenders, workloads
from benchmarks.timing import measure

STEPS = (100, 1000, 10_000)
CASES = (
    "checkpoint",
    "checkpoint(memory=0)",
    "adjoint",
    "backprop",
    "native checkpoint",
    "torchdiffeq odeint",
    "torchdiffeq odeint_adjoint",
)


def gradient_call(case: str, steps: int | None) -> Callable[[], object]:
    """Euler's method in that many steps on a state of 256 kB; or the `small` workload under error control."""
    if steps:
        torch.manual_seed(0)
        field = workloads.Network(nn.Sequential(nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 32)))
        y0, t = torch.randn(2048, 32), torch.tensor([0, 0.1])
        options, fixed = {"method": "euler"}, {"step_size": 0.1 / steps}
    else:
        job = contenders.workload("small", "cpu")
        field, y0, t, tolerance = job.field, job.y0, job.t, job.tolerance
        options, fixed = {"method": "dopri5", "rtol": tolerance, "atol": tolerance}, {}
    *library, name = case.split()
    if library == ["torchdiffeq"]:
        import torchdiffeq

        solve = getattr(torchdiffeq, name)
        return lambda: solve(field, y0, t, options=fixed, **options).square().mean().backward()
    gradient = odeflow.Checkpoint(memory=0) if name == "checkpoint(memory=0)" else name
    options |= {"gradient": gradient, "backend": library[0] if library else "eager", **fixed}
    return lambda: odeflow.solve(field, y0, t, **options).ys.square().mean().backward()


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [("values", ctypes.c_size_t * 10)]


def heap_megabytes() -> float:
    """What malloc has handed out and not got back, whether from its arenas or by mmap."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Heap
    values = mallinfo().values
    return (values[4] + values[7]) / 2**20


def one_case(case: str, steps: int) -> tuple[float, float]:
    """Megabytes and seconds."""
    gradient_call(case, 100)()
    return peak_and_time(gradient_call(case, steps), max(1, 1000 // steps))


def peak_and_time(call: Callable[[], object], calls: int) -> tuple[float, float]:
    """The megabytes by which so many calls raise the heap, and the seconds of each."""
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], heap_megabytes())

    before, start = heap_megabytes(), time.perf_counter()
    threading.Thread(target=watch).start()
    for _ in range(calls):
        call()
    done.set()
    return peak[0] - before, (time.perf_counter() - start) / calls


def draw(results: dict[str, list[tuple[float, float]]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for column, (axes, label) in enumerate(zip(panels, ("peak memory, MB", "seconds"), strict=True)):
        for case, rows in results.items():
            axes.loglog(
                STEPS, [row[column] for row in rows], "s--" if "torchdiffeq" in case else "o-", label=case
            )
        axes.set(xlabel="steps", ylabel=label)
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="docs/images/memory.png")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        return print(json.dumps(one_case(options.case[0], int(options.case[1]))))
    results = {}
    print("| MB, seconds |", " | ".join(f"{steps:,} steps" for steps in STEPS), "|\n" + "| --- " * 4 + "|")
    for case in CASES:
        commands = (
            [sys.executable, "-m", "benchmarks.memory", "--case", case, str(steps)] for steps in STEPS
        )
        results[case] = [json.loads(subprocess.check_output(command)) for command in commands]
        print(
            f"| {case} |",
            " | ".join(f"{mb:.1f}, {seconds:.2f}" for mb, seconds in results[case]),
            "|",
            flush=True,
        )
    draw(results, options.picture)
    ours, theirs = (measure(gradient_call(case, None)).median for case in (CASES[0], CASES[-1]))
    print(f"100 outputs: checkpoint {ours:.3f} s, odeint_adjoint {theirs:.3f} s, ratio {theirs / ours:.1f}")


if __name__ == "__main__":
    main()
