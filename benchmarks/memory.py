"""Peak memory and time of a gradient against the number of steps, beside torchdiffeq's two modes.

python -m benchmarks.memory [--picture FILE]

Each case runs in a process of its own, on Linux: the peak is the resident set's, above where it stood
after a short warm-up solve.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import odeflow
from benchmarks import workloads
from benchmarks.timing import measure

STEPS = (100, 1000, 10_000)
CASES = (
    "checkpoint",
    "adjoint",
    "backprop",
    "native checkpoint",
    "torchdiffeq odeint",
    "torchdiffeq odeint_adjoint",
)


def gradient_call(case: str, t: torch.Tensor, steps: int | None) -> Callable[[], object]:
    """The `small` workload by Euler's method in that many steps, or by error control."""
    layers, start, _, tolerance = workloads.mlp("small")
    field, y0 = workloads.torch_field(layers), torch.from_numpy(start)
    *library, name = case.split()
    fixed = {"step_size": t[-1].item() / steps} if steps else {}
    options = {"method": "euler" if steps else "dopri5", "rtol": tolerance, "atol": tolerance}
    if library == ["torchdiffeq"]:
        import torchdiffeq

        return lambda: (
            getattr(torchdiffeq, name)(field, y0, t, options=fixed, **options).square().mean().backward()
        )
    options |= {"gradient": name, "backend": library[0] if library else "eager", **fixed}
    return lambda: odeflow.solve(field, y0, t, **options).ys.square().mean().backward()


def resident(field: str) -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def one_case(case: str, steps: int) -> tuple[float, float]:
    """Megabytes and seconds."""
    t, libc = torch.tensor([0, 0.1]), ctypes.CDLL(None)
    libc.mallopt(
        -3, 8192
    )  # M_MMAP_THRESHOLD: freed tensors go back to the system, so the peak counts live ones.
    gradient_call(case, t, 8)()
    call = gradient_call(case, t, steps)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    call()
    return resident("VmHWM") - before, time.perf_counter() - start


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
    t = torch.from_numpy(workloads.mlp("small")[2])
    ours, theirs = (measure(gradient_call(case, t, None)).median for case in (CASES[0], CASES[-1]))
    print(f"100 outputs: checkpoint {ours:.3f} s, odeint_adjoint {theirs:.3f} s, ratio {theirs / ours:.1f}")


if __name__ == "__main__":
    main()
