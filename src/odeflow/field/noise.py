"""Checks a user's `Noise` against a problem, and makes a term of it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeflow.field.ambient import random_state, set_random_state
from odeflow.field.diffusion import OUTPUT, Diffusion, wrong_shape
from odeflow.field.system import System
from odeflow.problem.errors import GradientError, InputError
from odeflow.problem.layout import Layout, shared_rows
from odeflow.problem.noise import MATRIX_KINDS, Noise, NoiseForm, NoiseTerm
from odeflow.problem.problem import Problem
from odeflow.problem.tree import Tree, leaves_like, leaves_of
from odeflow.torch_private.transforms import is_batched, is_differentiated, is_transformed, to_host


def with_noise(problem: Problem, noise: Noise) -> Problem:
    """The problem that has that term too."""
    _check_schedule(problem)
    leaves = leaves_of(problem.y0)
    rows = _rows(problem, noise.kind)
    shapes = [tuple(leaf.shape) for leaf in leaves]
    if noise.kind in MATRIX_KINDS:
        processes = _matrix_columns(problem, noise)
        shapes = [(*shape, processes) for shape in shapes]
    else:
        processes = 1 if noise.kind == "scalar" else sum(map(math.prod, shapes)) // rows
    if noise.kind == "scalar" and _may_be_one_system(problem):
        _check_uncoupled(problem)
    form = NoiseForm(noise.kind, rows, processes, len(leaves))
    diffusion = Diffusion(noise.diffusion, shapes, noise.kind)
    return problem.with_terms(noise=NoiseTerm(diffusion, shapes, form, _seed(noise)))


def _check_schedule(problem: Problem) -> None:
    schedule = problem.schedule
    if schedule.events:
        raise InputError(
            "Events do not work with noise, whose path may cross zero unseen within any step. Use Jumps for "
            "changes at known times, or look for the crossing among closely spaced outputs."
        )
    if schedule.dense:
        raise InputError(
            "dense=True does not work with noise. Put the times in t: with one seed, every solve follows "
            "the same path, whatever its outputs."
        )
    times = schedule.t, schedule.stops, schedule.jump_times
    if any(x is not None and is_differentiated(x) for x in times):
        raise GradientError(
            "A path with noise has no derivative by time. Detach t, the stops and the times of the jumps."
        )


def _seed(noise: Noise) -> int:
    seed = torch.randint(2**63 - 1, (), device="cpu") if noise.seed is None else noise.seed
    if isinstance(seed, Tensor) and is_batched(seed):
        raise InputError(
            "vmap cannot give each solve its own noise. Make them the rows of one solve instead."
        )
    return (int(seed) + 2**63) % 2**64 - 2**63  # Its 64 low bits, as a kernel takes them.


def _may_be_one_system(problem: Problem) -> bool:
    return not problem.schedule.per_sample and all(leaf.ndim <= 1 for leaf in leaves_of(problem.y0))


def _rows(problem: Problem, kind: str) -> int:
    """A matrix that meets a 1-D state mixes the processes into its entries, which therefore share them."""
    if kind in MATRIX_KINDS and _may_be_one_system(problem):
        return 1
    return shared_rows(leaves_of(problem.y0)) or 1


def _values(problem: Problem, function: Callable[..., Tree], nudges: Sequence[Any]) -> list[Tree]:
    """Those of a user's function at the start, with y0 moved by each of the `nudges`."""
    system = System(problem)
    t, y = system.initial()
    generators = random_state(y.device)

    def value(nudge: Any) -> Tree:
        state = y.detach() + nudge * (y.detach().abs() + 0.25) / 64
        result = system.binding.call_field(function, t, lambda: system.layout.tree(state.clone()))
        set_random_state(y.device, generators)
        return result

    return list(map(value, nudges))


def _matrix_columns(problem: Problem, noise: Noise) -> int:
    """The m of the diffusion, which one call reveals. Another shows that additive noise is so."""
    checks_additive = noise.kind == "additive" and not is_transformed()
    results = _values(problem, noise.diffusion, [0, 1] if checks_additive else [0])
    values, *others = (leaves_like(problem.y0, result, OUTPUT) for result in results)
    matrices = [x for x in zip(values, leaves_of(problem.y0), strict=True) if isinstance(x[0], Tensor)]
    if not matrices:
        raise InputError(
            f"{OUTPUT} is a {type(values[0]).__name__}. For {noise.kind} noise, return a tensor with a last "
            'dimension of m processes. For a process per entry, use kind="diagonal".'
        )
    for value, leaf in matrices:
        if value.shape == leaf.shape or value.ndim < min(leaf.ndim + 1, 2) or not value.shape[-1]:
            raise wrong_shape(value, leaf, noise.kind)
    if others and any(_differ(*pair).any() for pair in zip(values, others[0], strict=True)):
        raise InputError(
            'The diffusion depends on y, so the noise is not additive. Use kind="general", or "diagonal".'
        )
    return int(matrices[0][0].shape[-1])


def _differ(a: Any, b: Any) -> Any:
    return to_host(~torch.as_tensor(a).isclose(torch.as_tensor(b), atol=0, equal_nan=True))


def _check_uncoupled(problem: Problem) -> None:
    """Each entry of a 1-D state is a row. If they act on each other, one process was probably meant."""
    layout = Layout(problem.y0)
    if layout.rows < 2 or is_transformed():
        return
    # Of any two entries, one is among those of some bit of the index and the other is not.
    index = torch.arange(layout.rows, device=layout.device)[:, None]
    halves = [(index >> bit) % 2 == side for bit in range((layout.rows - 1).bit_length()) for side in (0, 1)]
    results = _values(problem, problem.terms.field, [0, *halves])
    plain, *moved = (layout.flat(result, "The field's output") for result in results)
    if any(_differ(plain, x.where(~half, plain)).any() for x, half in zip(moved, halves, strict=True)):
        raise InputError(
            "Scalar noise has a process for each row, and each entry of a 1-D state is a row; but these act "
            'on each other. For one process, give y0 the shape (1, n). For one each, use kind="diagonal".'
        )
