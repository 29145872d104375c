"""odeflow beside torchdiffeq, torchode and diffrax: time, first call and achieved error, in one run.

python -m benchmarks.speed [WORKLOAD[:BATCH] ...] [--device cuda] [--picture FILE]
"""

import argparse
import copy
import math
import os
import tempfile
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch

import odeflow
from benchmarks import contenders
from benchmarks.contenders import Calls, Workload, flat
from benchmarks.timing import Timing, measure

PASSES = ("forward", "gradient")

# (workload, backend): how many times as fast as each peer it should be
TARGETS = {
    "cpu": {
        ("small", "native"): {"diffrax": 5, "torchdiffeq": 20},
        ("single", "native"): {"diffrax": 1, "torchdiffeq": 100},
        ("wide", "native"): {"diffrax": 2, "torchdiffeq": 4},
        ("conv", "graph"): {"torchdiffeq": 1.2},
        ("lorenz", "native"): {"diffrax": 10},
        ("small", "eager"): {"torchdiffeq": 1.5},
        ("single", "eager"): {"torchdiffeq": 1.5},
    },
    "cuda": {
        ("small", "native"): {"diffrax": 10, "torchdiffeq": 50},
        ("small:262144", "native"): {"diffrax": 5},
        ("wide", "graph"): {"diffrax": 1.5, "torchdiffeq": 4},
        ("conv", "graph"): {"diffrax": 1, "torchdiffeq": 3},
        ("lorenz", "native"): {"diffrax": 10},
        ("small", "eager"): {"torchdiffeq": 1.5},
        ("single", "eager"): {"torchdiffeq": 1.5},
    },
}


class Result(NamedTuple):
    """Per pass, its timing and its error: the outputs' root mean square, and the gradient's relative norm."""

    timings: list[Timing]
    errors: list[float]
    worst: float


class Ratio(NamedTuple):
    label: str
    speedups: list[float]
    errors: list[float]
    target: float


def reference(job: Workload) -> list[np.ndarray]:
    """The outputs and the gradient in float64 at 1e-8. For a loose workload, float32 50 times tighter."""
    dtype, tolerance = (torch.float64, 1e-8) if job.tolerance < 1e-4 else (torch.float32, job.tolerance / 50)
    field = copy.deepcopy(job.field).to(dtype)
    ys = odeflow.solve(field, job.y0.to(dtype), job.t.to(dtype), rtol=tolerance, atol=tolerance).ys
    weights = list(field.parameters())
    return [flat(ys), *([flat(torch.autograd.grad(ys.square().mean(), weights))] if weights else [])]


def evaluate(name: str, calls: Calls, truth: list[np.ndarray]) -> Result:
    """Times a contender, and prints its row."""
    timings = [measure(call) for call, _ in zip(calls, truth, strict=False)]
    misses = [flat(call()) - true for call, true in zip(calls, truth, strict=False)]
    errors = [rms(misses[0]), *(rms(miss) / rms(truth[1]) for miss in misses[1:])]
    result = Result(timings, errors, np.abs(misses[0]).max())
    milliseconds = " / ".join(
        f"{1e3 * timing.median:.3g}" if timing.median < 1 else f"{1e3 * timing.median:.0f}"
        for timing in timings
    )
    first = " / ".join(f"{timing.first:.1f}" for timing in timings)
    shown = " / ".join(f"{error:.1e}" for error in errors)
    print(f"| {name} | {milliseconds} | {first} | {shown} | {result.worst:.1e} |", flush=True)
    return result


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def matched_tolerance(job: Workload, backend: str, truth: np.ndarray, allowed: float) -> float:
    """The loosest tolerance, in steps of √2, at which our outputs' error is within `allowed`."""
    for tolerance in job.tolerance * 2 ** (np.arange(12, -20, -1) / 2):
        if rms(flat(contenders.ours(job, backend, float(tolerance)).forward()) - truth) <= allowed:
            break
    return float(tolerance)


def matrix_product_rate(device: str) -> float:
    """Floating-point operations per second of a large float32 matrix product."""
    matrix = torch.randn(1024 if device == "cpu" else 8192, device=device).diag()
    return 2 * len(matrix) ** 3 / measure(lambda: matrix @ matrix, 0.5).median


def achieved_rate(job: Workload, backend: str, tolerance: float, seconds: float) -> float:
    """The same, of the matrix products that the forward solve's steps need."""
    with torch.no_grad():
        stats = odeflow.solve(job.field, job.y0, job.t, rtol=tolerance, atol=tolerance, backend=backend).stats
    return (
        job.flops * len(job.y0) * (2 + 6 * (stats.accepted + stats.rejected).double().mean().item()) / seconds
    )


def compare(spec: str, device: str, peak: float) -> list[Ratio]:
    """Runs every contender on one workload."""
    name, _, batch = spec.partition(":")
    job = contenders.workload(name, device, int(batch) if batch else None)
    truth = reference(job)
    print(f"\n| `{spec}` | ms | first call, s | error | worst output |\n| --- | --- | --- | --- | --- |")
    peers = {"torchdiffeq": [evaluate("torchdiffeq", contenders.torchdiffeq(job), truth)]}
    if name not in ("conv", "lorenz"):
        evaluate("torchode", contenders.torchode(job), truth)
    # On the CPU, XLA's convolutions are far slower than PyTorch's, so diffrax is no bar there.
    forms = {} if (name, device) == ("conv", "cpu") else {"joint": False, "vmapped": True}
    peers["diffrax"] = [
        evaluate(f"diffrax, {form}", contenders.diffrax(job, forms[form]), truth) for form in forms
    ]
    ratios = []
    for (workload, backend), targets in TARGETS[device].items():
        if workload == (spec if any(key[0] == spec for key in TARGETS[device]) else name):
            best = {peer: fastest(peers[peer]) for peer in targets}
            ratios += against(spec, job, backend, truth, best, targets, peak)
    return ratios


def fastest(forms: list[Result]) -> Result:
    """Each pass from whichever form ran it faster."""
    picks = [min(forms, key=lambda form: form.timings[i].median) for i in range(len(forms[0].timings))]
    return Result(
        [p.timings[i] for i, p in enumerate(picks)],
        [p.errors[i] for i, p in enumerate(picks)],
        picks[0].worst,
    )


def against(
    spec: str,
    job: Workload,
    backend: str,
    truth: list[np.ndarray],
    peers: dict[str, Result],
    targets: dict[str, float],
    peak: float,
) -> list[Ratio]:
    """Times one backend at the peers' tolerance, then for each peer at no more than that peer's error."""
    evaluate(f"odeflow {backend}, {job.tolerance:.0e}", contenders.ours(job, backend, job.tolerance), truth)
    ratios = []
    for peer, theirs in peers.items():
        tolerance = matched_tolerance(job, backend, truth[0], theirs.errors[0])
        while (
            len(truth) > 1
            and gradient_error(job, backend, tolerance, truth[1]) > 2 * theirs.errors[1]
            and tolerance > 1e-7
        ):
            tolerance /= math.sqrt(2)
        mine = evaluate(
            f"odeflow {backend}, {tolerance:.1e}, as {peer}", contenders.ours(job, backend, tolerance), truth
        )
        speedups = [their.median / my.median for their, my in zip(theirs.timings, mine.timings, strict=True)]
        errors = [my / their for their, my in zip(theirs.errors, mine.errors, strict=True)]
        share = achieved_rate(job, backend, tolerance, mine.timings[0].median) / peak
        ratios.append(
            Ratio(
                f"{spec} | {backend} | {peer} | {f'{share:.0%}' if job.flops else '-'}",
                speedups,
                errors,
                targets[peer],
            )
        )
    return ratios


def gradient_error(job: Workload, backend: str, tolerance: float, truth: np.ndarray) -> float:
    return rms(flat(contenders.ours(job, backend, tolerance).gradient()) - truth) / rms(truth)


def summarise(ratios: list[Ratio]) -> None:
    print("\n| Workload | Backend | Peer | Share of matmul rate | Times as fast | Error ratio | Target |")
    print("| --- " * 7 + "|")
    for ratio in ratios:
        speedups, errors = (
            " / ".join(f"{x:.3g}" for x in xs) for xs in (ratio.speedups, np.round(ratio.errors, 1))
        )
        verdicts = " / ".join("met" if speedup >= ratio.target else "missed" for speedup in ratio.speedups)
        print(f"| {ratio.label} | {speedups} | {errors} | {ratio.target}: {verdicts} |")


def draw(ratios: list[Ratio], path: str) -> None:
    figure, axes = plt.subplots(figsize=(8, 0.5 * len(ratios) + 1.2), layout="constrained")
    for index, name in enumerate(PASSES):
        rows = [
            (row, ratio.speedups[index]) for row, ratio in enumerate(ratios) if index < len(ratio.speedups)
        ]
        bars = axes.barh([row + 0.4 * index - 0.2 for row, _ in rows], [x for _, x in rows], 0.38, label=name)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
    axes.plot([ratio.target for ratio in ratios], range(len(ratios)), "k|", markersize=22, label="target")
    axes.set_yticks(
        range(len(ratios)), ["{}, {} against {}".format(*ratio.label.split(" | ")) for ratio in ratios]
    )
    axes.set(xscale="log", xlabel="times as fast, at equal error", xlim=(0.3, None))
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small", "single", "wide", "lorenz", "conv"])
    parser.add_argument("--device", choices=TARGETS, default="cpu")
    parser.add_argument("--picture", default="docs/images/speed.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ODEFLOW_CACHE"] = cache  # So that first calls include the build.
        peak = matrix_product_rate(options.device)
        print(
            f"{torch.get_num_threads()} threads, {peak / 1e9:.0f} GFLOP/s. Pairs are forward / with gradient."
        )
        ratios = [ratio for spec in options.workloads for ratio in compare(spec, options.device, peak)]
    summarise(ratios)
    draw(ratios, options.picture)


if __name__ == "__main__":
    main()
