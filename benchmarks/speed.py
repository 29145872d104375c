"""odeflow beside torchdiffeq, torchode and diffrax: time, first call and achieved error, in one run.

python -m benchmarks.speed [WORKLOAD[:BATCH] ...] [--device cuda] [--picture FILE]
"""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch

import odeflow
from benchmarks import contenders
from benchmarks.contenders import Calls, Workload, flat
from benchmarks.dropin import evaluations
from benchmarks.timing import Call, Timing, figures, in_turns, measure

PASSES = ("forward", "gradient")
_ROUNDING = 1.001  # The same steps give errors that differ by so much.

WAYS: dict[str, Callable[..., Calls]] = {
    "default": partial(contenders.ours, backend="auto"),
    "per_sample": partial(contenders.ours, backend="auto", per_sample=True),
    "graph": partial(contenders.ours, backend="graph"),
    "eager": partial(contenders.ours, backend="eager", method="dopri5"),
    "odeint": partial(contenders.drop_in, backend="auto", function="odeint"),
    "odeint, eager": partial(contenders.drop_in, backend="eager", function="odeint"),
    "odeint_adjoint": partial(contenders.drop_in, backend="auto", function="odeint_adjoint"),
    "adjoint_rtol": contenders.drop_in_adjoint,
}
"""How odeflow is called, given a workload and a `tolerance`."""


class Target(NamedTuple):
    """How many times as fast as a peer a way should be, in each pass. None is only measured."""

    way: str
    peer: str
    forward: float | None = None
    gradient: float | None = None


_EAGER = [Target("eager", "torchdiffeq", 1.5, 1.5), Target("odeint, eager", "torchdiffeq", 1.5, 1.5)]
_SMALL = [Target("default", "diffrax", 5, 5)]
TARGETS = {
    "cpu": {
        "small": [
            Target("default", "diffrax", 6, 6),
            Target("per_sample", "diffrax"),
            Target("default", "torchdiffeq"),
            *_EAGER,
        ],
        "odd": _SMALL,
        "softplus": _SMALL,
        "gelu": _SMALL,
        "single": [Target("default", "diffrax", 1, 2), Target("default", "torchdiffeq"), *_EAGER],
        "wide": [Target("default", "diffrax", 2.3, 3), Target("default", "torchdiffeq"), *_EAGER],
        "lorenz": [Target("default", "diffrax"), Target("per_sample", "diffrax")],
        "conv": [
            Target("default", "torchdiffeq", None, 1.5),
            Target("odeint", "torchdiffeq", None, 1.5),
            Target("odeint_adjoint", "torchdiffeq adjoint"),
            Target("adjoint_rtol", "torchdiffeq adjoint", None, 1.5),
        ],
    },
    "cuda": {
        "small": [
            Target("per_sample", "torchdiffeq", 10, 10),
            Target("per_sample", "diffrax"),
            Target("default", "diffrax"),
            *_EAGER,
        ],
        "single": [Target("default", "torchdiffeq"), Target("default", "diffrax"), *_EAGER],
        "wide": [
            Target("graph", "torchdiffeq"),
            Target("graph", "diffrax"),
            Target("default", "torchdiffeq"),
        ],
        "lorenz": [Target("per_sample", "diffrax")],
        "conv": [Target("graph", "torchdiffeq"), Target("default", "torchdiffeq", None, 1.5)],
    },
}


class Result(NamedTuple):
    """Per pass: its call, its timing and its error."""

    calls: list[Call]
    timings: list[Timing]
    errors: list[float]


class Ratio(NamedTuple):
    """Per pass, how many times as fast odeflow is at no more than the peer's error, and its milliseconds."""

    workload: str
    target: Target
    times: list[float]
    milliseconds: list[float]
    share: float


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
    milliseconds = figures([1e3 * timing.median for timing in timings])
    first = " / ".join(f"{timing.first:.1f}" for timing in timings)
    print(f"| {name} | {milliseconds} | {first} | {' / '.join(f'{e:.1e}' for e in errors)} |", flush=True)
    return Result(passes, timings, errors)


def matched_tolerance(job: Workload, way: str, truth: list[np.ndarray], limits: list[float]) -> float:
    """The loosest tolerance, in steps of √2, that keeps each pass's error within its limit."""
    for tolerance in map(float, job.tolerance * 2 ** (np.arange(12, -14, -1) / 2)):
        passes = enumerate(zip(WAYS[way](job, tolerance=tolerance), limits, strict=False))
        if all(error_of(call(), truth, index) <= _ROUNDING * limit for index, (call, limit) in passes):
            return tolerance
    raise SystemExit(f"{way} does not reach the peer's errors of {limits}")


def matrix_product_rate(device: str) -> float:
    """Floating-point operations per second of a large float32 product. On a CPU, the best library counts."""
    import jax

    matrix = torch.randn((2048 if device == "cpu" else 8192,) * 2, device=device)
    calls: list[Call] = [lambda: matrix @ matrix]
    if device == "cpu":
        array, blocked, given = matrix.numpy(), matrix.to_mkldnn(), jax.numpy.asarray(matrix.numpy())
        calls += [lambda: array @ array, lambda: torch.nn.functional.linear(blocked, blocked)]
        calls.append(lambda: (given @ given).block_until_ready())
    return 2 * len(matrix) ** 3 / min(measure(call, 0.3).median for call in calls * 3)


def achieved_rate(job: Workload, way: str, tolerance: float, seconds: float) -> float:
    """The same, of the matrix products that the forward solve's steps need."""
    if way != "per_sample":
        # The graph backend refuses a hook that counts, and takes the default call's steps.
        call = WAYS["default" if way == "graph" else way](job, tolerance=tolerance).forward
        return job.flops * len(job.y0) * evaluations(job.field, call) / seconds
    with torch.no_grad():
        stats = odeflow.solve(job.field, job.y0, job.t, rtol=tolerance, atol=tolerance, per_sample=True).stats
    return job.flops * (2 + 6 * (stats.accepted + stats.rejected)).sum().item() / seconds


def peer_forms(peer: str, job: Workload) -> dict[str, Calls]:
    if peer == "diffrax":
        return {
            "diffrax, joint": contenders.diffrax(job, False),
            "diffrax, vmapped": contenders.diffrax(job, True),
        }
    return {peer: contenders.torchdiffeq(job, "odeint_adjoint" if peer.endswith("adjoint") else "odeint")}


def compare(spec: str, device: str, peak: float) -> list[Ratio]:
    """Runs every contender on one workload."""
    name, _, batch = spec.partition(":")
    job = contenders.workload(name, device, int(batch) if batch else None)
    truth = reference(job)
    targets = TARGETS[device][name]
    print(f"\n| `{spec}` | ms | first call, s | error |\n| --- | --- | --- | --- |")
    peers = {}
    for peer in dict.fromkeys(target.peer for target in targets):
        peers[peer] = fastest([evaluate(*form, truth) for form in peer_forms(peer, job).items()])
    if name in ("small", "single", "wide"):
        evaluate("torchode", contenders.torchode(job), truth)
    for way in dict.fromkeys(target.way for target in targets):
        evaluate(f"odeflow, {way}", WAYS[way](job, tolerance=job.tolerance), truth)
    return [against(spec, job, target, truth, peers[target.peer], peak) for target in targets]


def fastest(forms: list[Result]) -> Result:
    """Each pass from whichever form ran it faster."""
    picks = [min(forms, key=lambda form: form.timings[i].median) for i in range(len(forms[0].timings))]
    return Result(*([pick[part][i] for i, pick in enumerate(picks)] for part in range(len(Result._fields))))


def against(
    spec: str, job: Workload, target: Target, truth: list[np.ndarray], peer: Result, peak: float
) -> Ratio:
    """Times one way in turns with a peer, at no more than its error."""
    times = []
    milliseconds = []
    for index, theirs in enumerate(peer.calls):
        # The drop-in takes torchdiffeq's steps, so it is given the same arguments.
        is_same = target.way.startswith("odeint")
        tolerance = (
            job.tolerance if is_same else matched_tolerance(job, target.way, truth, peer.errors[: index + 1])
        )
        base, seconds = in_turns([theirs, WAYS[target.way](job, tolerance=tolerance)[index]])
        times.append(base / seconds)
        milliseconds.append(1e3 * seconds)
        if index == 0:
            share = achieved_rate(job, target.way, tolerance, seconds) / peak
    return Ratio(spec, target, times, milliseconds, share)


def summarise(ratios: list[Ratio]) -> None:
    print("\n| Workload | Call | Peer | Times as fast | Target | odeflow, ms | Product rate |")
    print("| --- " * 7 + "|")
    for workload, target, times, milliseconds, share in ratios:
        goals = zip((target.forward, target.gradient), times, strict=False)
        verdicts = [f"{goal} {'met' if time >= goal else 'missed'}" if goal else "-" for goal, time in goals]
        cells = [f"`{workload}`", target.way, target.peer, figures(times), " / ".join(verdicts)]
        print(f"| {' | '.join(cells)} | {figures(milliseconds)} | {f'{share:.0%}' if share else '-'} |")


def draw(ratios: list[Ratio], path: str) -> None:
    figure, axes = plt.subplots(figsize=(8, 0.42 * len(ratios) + 1), layout="constrained")
    for index, name in enumerate(PASSES):
        rows = {row: ratio.times[index] for row, ratio in enumerate(ratios) if index < len(ratio.times)}
        bars = axes.barh([row + 0.4 * index - 0.2 for row in rows], list(rows.values()), 0.38, label=name)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
    labels = [f"{ratio.workload}: {ratio.target.way} against {ratio.target.peer}" for ratio in ratios]
    axes.set_yticks(range(len(ratios)), labels)
    axes.set(xscale="log", xlabel="times as fast, at equal error", xlim=(0.1, None))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="all, by default")
    parser.add_argument("--device", choices=TARGETS, default="cpu")
    parser.add_argument("--picture", help="on a CPU, docs/images/speed.png by default")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(
            ODEFLOW_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache
        )  # First calls include the build.
        peak = matrix_product_rate(options.device)
        print(
            f"{torch.get_num_threads()} threads, {peak / 1e9:.0f} GFLOP/s. Pairs are forward / with gradient."
        )
        specs = options.workloads or TARGETS[options.device]
        ratios = [ratio for spec in specs for ratio in compare(spec, options.device, peak)]
    summarise(ratios)
    if options.picture or options.device == "cpu":
        draw(ratios, options.picture or "docs/images/speed.png")


if __name__ == "__main__":
    main()
