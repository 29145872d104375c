"""odeflow beside torchdiffeq, torchode and diffrax: time, first call and achieved error, in one run.

python -m benchmarks.speed [WORKLOAD[:BATCH] ...] [--device cuda] [--picture FILE]
"""

import argparse
import copy
import os
import tempfile
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch

import odeflow
from benchmarks import contenders
from benchmarks.contenders import Calls, Workload, flat
from benchmarks.timing import Call, Timing, in_turns, measure

PASSES = ("forward", "gradient")

# (workload, backend): how many times as fast as each peer it should be
TARGETS = {
    "cpu": {
        ("small", "native"): {"diffrax": 5, "torchdiffeq": 20},
        ("small", "native rows"): {"diffrax": 5, "torchdiffeq": 20},
        ("single", "native"): {"diffrax": 1, "torchdiffeq": 100},
        ("wide", "native"): {"diffrax": 2, "torchdiffeq": 4},
        ("conv", "graph"): {"torchdiffeq": 1.2},
        ("lorenz", "native"): {"diffrax": 10},
        ("lorenz", "native rows"): {"diffrax": 10},
        ("small", "eager"): {"torchdiffeq": 1.5},
        ("small", "eager backprop"): {"torchdiffeq": 1.5},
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
    """Per pass: its call, its timing and its error."""

    calls: list[Call]
    timings: list[Timing]
    errors: list[float]


class Ratio(NamedTuple):
    """Per pass: how many times as fast at `equal` error and within `twice` it, with that error ratio."""

    label: str
    share: str
    equal: list[float]
    twice: list[float]
    errors: list[float]


Ratios = list[tuple[str, float, Ratio]]
"""With the peer and the target."""


def variant(backend: str) -> dict[str, Any]:
    """A backend's name may be followed by a gradient strategy, or by "rows" for a clock per row."""
    name, _, word = backend.partition(" ")
    return {"backend": name} | (
        {"per_sample": True} if word == "rows" else {"gradient": word or "checkpoint"}
    )


def ours(job: Workload, backend: str, tolerance: float) -> Calls:
    return contenders.ours(job, tolerance=tolerance, **variant(backend))


def reference(job: Workload) -> list[np.ndarray]:
    """The outputs and the gradient in float64 at 1e-8. For a loose workload, float32 50 times tighter."""
    dtype, tolerance = (torch.float64, 1e-8) if job.tolerance < 1e-4 else (torch.float32, job.tolerance / 50)
    field = copy.deepcopy(job.field).to(dtype)
    ys = odeflow.solve(field, job.y0.to(dtype), job.t.to(dtype), rtol=tolerance, atol=tolerance).ys
    weights = list(field.parameters())
    return [flat(ys), *([flat(torch.autograd.grad(ys.square().mean(), weights))] if weights else [])]


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def error_of(values: object, truth: list[np.ndarray], index: int) -> float:
    """The outputs' root mean square error, or the gradient's relative one."""
    return rms(flat(values) - truth[index]) / (rms(truth[index]) if index else 1)


def evaluate(name: str, calls: Calls, truth: list[np.ndarray]) -> Result:
    """Times a contender, and prints its row."""
    passes = list(calls[: len(truth)])
    timings = [measure(call, 1.0) for call in passes]
    errors = [error_of(call(), truth, index) for index, call in enumerate(passes)]
    milliseconds = " / ".join(f"{float(f'{1e3 * timing.median:.3g}'):g}" for timing in timings)
    first = " / ".join(f"{timing.first:.1f}" for timing in timings)
    print(f"| {name} | {milliseconds} | {first} | {' / '.join(f'{e:.1e}' for e in errors)} |", flush=True)
    return Result(passes, timings, errors)


def matched_tolerance(job: Workload, backend: str, truth: list[np.ndarray], limits: list[float]) -> float:
    """The loosest tolerance, in steps of √2, that keeps each pass's error within its limit."""
    for tolerance in map(float, job.tolerance * 2 ** (np.arange(8, -14, -1) / 2)):
        passes = enumerate(zip(ours(job, backend, tolerance), limits, strict=False))
        if all(error_of(call(), truth, index) <= limit for index, (call, limit) in passes):
            return tolerance
    raise SystemExit(f"{backend} does not reach the peer's errors of {limits}")


def matrix_product_rate(device: str) -> float:
    """Floating-point operations per second of a large float32 product: on a CPU, PyTorch's or NumPy's."""
    matrix = torch.randn((2048 if device == "cpu" else 8192,) * 2, device=device)
    forms = [matrix, matrix.numpy()] if device == "cpu" else [matrix]
    return 2 * len(matrix) ** 3 / min(measure(lambda x=x: x @ x, 0.5).median for x in forms)


def achieved_rate(job: Workload, backend: str, tolerance: float, seconds: float) -> float:
    """The same, of the matrix products that the forward solve's steps need."""
    with torch.no_grad():
        options = {"rtol": tolerance, "atol": tolerance, **variant(backend)}
        stats = odeflow.solve(job.field, job.y0, job.t, **options).stats
    return (
        job.flops * len(job.y0) * (2 + 6 * (stats.accepted + stats.rejected).double().mean().item()) / seconds
    )


def compare(spec: str, device: str, peak: float) -> Ratios:
    """Runs every contender on one workload."""
    name, _, batch = spec.partition(":")
    job = contenders.workload(name, device, int(batch) if batch else None)
    truth = reference(job)
    print(f"\n| `{spec}` | ms | first call, s | error |\n| --- | --- | --- | --- |")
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
            evaluate(f"odeflow {backend}", ours(job, backend, job.tolerance), truth)
            for peer, target in targets.items():
                ratios.append((peer, target, against(spec, job, backend, truth, fastest(peers[peer]), peak)))
    return ratios


def fastest(forms: list[Result]) -> Result:
    """Each pass from whichever form ran it faster."""
    picks = [min(forms, key=lambda form: form.timings[i].median) for i in range(len(forms[0].timings))]
    return Result(*([pick[part][i] for i, pick in enumerate(picks)] for part in range(len(Result._fields))))


def against(
    spec: str, job: Workload, backend: str, truth: list[np.ndarray], peer: Result, peak: float
) -> Ratio:
    """Times one backend in turns with a peer: at no more than its error, and at no more than twice that."""
    equal, twice, errors = [], [], []
    for index, (theirs, allowed) in enumerate(zip(peer.calls, peer.errors, strict=True)):
        limits = ([slack * error for error in peer.errors[: index + 1]] for slack in (1, 2))
        tolerances = [matched_tolerance(job, backend, truth, limit) for limit in limits]
        mine = [ours(job, backend, tolerance)[index] for tolerance in tolerances]
        base, *seconds = in_turns([theirs, *mine])
        equal.append(base / seconds[0])
        twice.append(base / seconds[1])
        errors.append(error_of(mine[1](), truth, index) / allowed)
        if index == 0:
            share = achieved_rate(job, backend, tolerances[0], seconds[0]) / peak
    return Ratio(f"{spec} | {backend}", f"{share:.0%}" if job.flops else "-", equal, twice, errors)


def summarise(ratios: Ratios) -> None:
    print(
        "\n| Workload | Backend | Peer | At equal error | Within twice | Error ratio | Target | Matmul rate |"
    )
    print("| --- " * 8 + "|")
    for peer, target, ratio in ratios:
        figures = (
            " / ".join(f"{x:.3g}" for x in xs) for xs in (ratio.equal, ratio.twice, np.round(ratio.errors, 1))
        )
        verdicts = " / ".join(
            "met" if max(pair) >= target else "missed" for pair in zip(ratio.equal, ratio.twice, strict=True)
        )
        print(f"| {' | '.join([ratio.label, peer, *figures])} | {target}: {verdicts} | {ratio.share} |")


def draw(ratios: Ratios, path: str) -> None:
    figure, axes = plt.subplots(figsize=(8, 0.42 * len(ratios) + 1), layout="constrained")
    for index, name in enumerate(PASSES):
        rows = {row: ratio.equal[index] for row, (*_, ratio) in enumerate(ratios) if index < len(ratio.equal)}
        bars = axes.barh([row + 0.4 * index - 0.2 for row in rows], list(rows.values()), 0.38, label=name)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
    labels = ["{}, {} against {}".format(*ratio.label.split(" | "), peer) for peer, _, ratio in ratios]
    axes.set_yticks(range(len(ratios)), labels)
    axes.set(xscale="log", xlabel="times as fast, at equal error", xlim=(0.1, None))
    axes.xaxis.set_major_formatter("{x:g}")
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
        os.environ.update(
            ODEFLOW_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache
        )  # First calls include the build.
        peak = matrix_product_rate(options.device)
        print(
            f"{torch.get_num_threads()} threads, {peak / 1e9:.0f} GFLOP/s. Pairs are forward / with gradient."
        )
        ratios = [ratio for spec in options.workloads for ratio in compare(spec, options.device, peak)]
    summarise(ratios)
    draw(ratios, options.picture)


if __name__ == "__main__":
    main()
