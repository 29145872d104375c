"""A user's diffusion at its full shapes, and as one function with the drift."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.errors import InputError
from odeflow.problem.noise import MATRIX_KINDS, NoiseTerm
from odeflow.problem.problem import Problem
from odeflow.problem.tree import Tree, cloned, leaves_like, leaves_of

OUTPUT = "The diffusion's output"


class Diffusion:
    """The user's, with a tensor of full shape for each leaf of the state."""

    def __init__(self, function: Callable[..., Tree], shapes: Sequence[tuple[int, ...]], kind: str) -> None:
        self.function = self.__wrapped__ = function
        self.shapes = shapes
        self.kind = kind

    def __call__(self, t: Tensor, y: Tree, *args: Any) -> Sequence[Tensor]:
        result = self.function(t, y, *args)
        members = zip(leaves_like(y, result, OUTPUT), leaves_of(y), self.shapes, strict=True)
        return tuple([_at_full_shape(*member, self.kind) for member in members])


def _at_full_shape(value: Any, leaf: Tensor, shape: tuple[int, ...], kind: str) -> Tensor:
    """Leading dimensions may be left out. Any other broadcast is more often a mistake than not."""
    if isinstance(value, (int, float, np.floating, np.integer)):
        return leaf.new_full((), value).expand(shape)  # type: ignore[arg-type]
    if not isinstance(value, Tensor):
        raise InputError(f"{OUTPUT} is a {type(value).__name__}. Return a tensor of shape {shape}.")
    if value.is_complex() and not leaf.is_complex():
        raise InputError(f"{OUTPUT} is complex, but y0 is real. Make y0 complex, or return the real part.")
    if value.shape == shape:
        return value
    given = tuple(value.shape)
    while given and given[0] == 1:
        given = given[1:]
    if value.ndim > len(shape) or given != shape[len(shape) - len(given) :]:
        raise wrong_shape(value, leaf, kind)
    return value.expand(shape)


def wrong_shape(value: Tensor, leaf: Tensor, kind: str) -> InputError:
    found = f"{OUTPUT} has shape {tuple(value.shape)}, but y0 has {tuple(leaf.shape)}"
    if kind in MATRIX_KINDS:
        return InputError(
            f"{found}. For {kind} noise, return the state's shape with a last dimension of m processes, the "
            'same m for every member (use expand to broadcast). For a process per entry, use kind="diagonal".'
        )
    return InputError(
        f"{found}. For {kind} noise, return the state's shape (use expand_as to broadcast). "
        'For a matrix with a last dimension of m processes, use kind="general".'
    )


class FieldWithDiffusion:
    """Both values at once, so that the two are watched or traced together.

    Its state is `(y, diffusion)`, of which only y is read. The other gives the result its shapes.
    """

    def __init__(self, field: Callable[..., Tree], diffusion: Callable[..., Sequence[Tensor]]) -> None:
        self.field = self.__wrapped__ = field
        self.diffusion = diffusion

    def __call__(self, t: Tensor, state: Tree, *args: Any) -> Tree:
        y, _ = state
        diffusion = self.diffusion(t, cloned(y), *args)
        return self.field(t, y, *args), diffusion


def joined_state(noise: NoiseTerm, y: Tree) -> Tree:
    """That of a `FieldWithDiffusion`."""
    pairs = zip(leaves_of(y), noise.shapes, strict=False)
    return y, tuple(torch.zeros((), dtype=x.dtype, device=x.device).expand(shape) for x, shape in pairs)


def with_diffusion_joined(problem: Problem) -> Problem:
    """The problem to trace: itself, unless it has noise."""
    noise = problem.terms.noise
    if noise is None:
        return problem
    field = FieldWithDiffusion(problem.terms.field, noise.diffusion)
    return problem._replace(y0=joined_state(noise, problem.y0)).with_terms(field=field, noise=None)
