"""The continuous adjoint's backward solve on a kernel, each row on its own clock (kernels/adjoint.h)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.source import Passes
from odeflow.backends.native.runtime.forward import NativeRun
from odeflow.backends.native.runtime.job import Arrays, Job, pullback
from odeflow.backends.native.runtime.kernel import kernel_for
from odeflow.backends.native.stops import Stops, directions, on_host
from odeflow.problem.problem import Problem


class Accuracy(NamedTuple):
    """The tolerances of the adjoint, and whether the error control leaves out the parameters' gradient."""

    rtol: float
    atol: float
    seminorm: bool


class Backward(NamedTuple):
    """What a backward solve found.

    Attributes:
        rebuilt: Per leaf, the state on reaching each output, before it was put back on the stored path.
        gradients: As `Run.reverse` gives them, with none for times.
        report: Per clock, its status and its accepted and rejected steps.
    """

    rebuilt: list[Tensor]
    gradients: Sequence[Tensor | None]
    report: Tensor
    nfe: int


def solve_backward(
    run: NativeRun, settings: Problem, ys: Sequence[Tensor], cotangents: Sequence[Tensor], accuracy: Accuracy
) -> Backward:
    """Solves for z, a and the parameters' gradient, from the last output of `run` to the first.

    Args:
        settings: The forward problem, with the method, step size and z's tolerances of the backward one.
    """
    field, like, count = run.field, ys[0], len(settings.times)
    kernel = kernel_for(field, settings.method.tableau, Passes.ADJOINT, like)  # type: ignore[attr-defined]
    # Going forward a jump adds its delta, and going backward it takes it off; the adjoint does the opposite.
    sign = torch.from_numpy(directions(settings.times)).to(like)
    signs = [sign.view(-1, *[1] * (leaf.ndim - 2)) if len(sign) > 1 else sign[0] for leaf in ys]
    jumps = run.job.arrays.deltas or [leaf[:0] for leaf in ys]
    deltas = [torch.cat([leaf, -way * jump]) for leaf, way, jump in zip(ys, signs, jumps, strict=True)]
    deltas += [
        torch.cat([leaf, torch.zeros_like(jump)]) for leaf, jump in zip(cotangents, jumps, strict=True)
    ]
    # Beside a huge value no error counts, which takes the sketch of the gradient out of the error control.
    sketch = like.new_full((field.rows,), 1e30 * accuracy.seminorm)
    state = [*(leaf[-1].clone() for leaf in ys), *(torch.zeros_like(leaf[-1]) for leaf in ys), sketch]
    arrivals, gradients = [torch.zeros_like(leaf) for leaf in deltas], run.zero_gradients()
    report = torch.empty((5, field.rows), dtype=torch.int64, device=like.device)
    arrays = Arrays(report, None, state, [*arrivals, sketch], [*deltas, sketch], run.job.arrays.tensors)
    stops = _knots(settings)
    problem = replace(
        settings, times=settings.times[[-1, 0]], max_steps=settings.max_steps + len(stops.source)
    )
    job = Job(problem, field, stops, arrays, adjoint=(count, accuracy.rtol, accuracy.atol))
    nfe = kernel.reverse(
        job.packed, pullback([report[3], *[None] * (2 + 3 * len(state))], gradients), report[3]
    )
    of_deltas = [way * leaf[count:] for leaf, way in zip(arrivals[len(ys) :], signs, strict=True)]
    of_inputs = [*state[len(ys) : -1], None, None, None, None, *of_deltas[: len(settings.jump_deltas)]]
    rebuilt = [leaf[:count] for leaf in arrivals[: len(ys)]]
    return Backward(rebuilt, [*of_inputs, *run.pull_back(gradients)], report[:3].cpu(), nfe)


def _knots(problem: Problem) -> Stops:
    """The forward solve's stops, outputs and jumps, as the backward solve meets them."""
    times, given = problem.times, [on_host(problem.stops), problem.times, on_host(problem.jump_times)]
    # At one time, an output comes after the jumps going forward, and before them going backward.
    ranks = [
        np.zeros_like(times[:1]),
        -directions(times)[None],
        np.zeros_like(times[:1]),
        np.full_like(times[:1], 2),
    ]
    ties = np.concatenate(
        [rank.repeat(size, 0) for rank, size in zip(ranks, [*map(len, given), 1], strict=True)]
    )
    return Stops(times[[-1, 0]], given, 1, ties)
