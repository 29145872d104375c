"""A field as a program for one row, with all that a kernel needs to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.invariants import Invariants
from odeflow.backends.native.compiler.program import (
    Buffer,
    Kind,
    Lookup,
    Map,
    NumberAt,
    Operand,
    Program,
    Scalar,
    Statement,
)
from odeflow.backends.native.compiler.switches import Switch
from odeflow.problem.noise import NoiseForm


class EventForm(NamedTuple):
    direction: int
    has_action: bool


class Form(NamedTuple):
    """What a solve asks of a field's program.

    Attributes:
        one_clock: Whether the kernel keeps its rows in step. Otherwise they are the leading dimension.
        is_linearized: Whether the method needs the Jacobian.
        has_mass: Whether there is a singular mass matrix.
        is_dense: Whether the kernel records each step's polynomial.
        events: Those whose conditions and actions follow the field among the graph's outputs; see joining.py.
        noise: If there is any, the diffusion follows the field among them.
    """

    per_sample: bool
    one_clock: bool
    is_linearized: bool = False
    has_mass: bool = False
    is_dense: bool = False
    events: tuple[EventForm, ...] = ()
    noise: NoiseForm | None = None


class Branch(NamedTuple):
    """One path through the field.

    Attributes:
        condition: Where it is not zero, the path is taken. None if the field has no guards.
        outputs: The pieces of the derivative: their places in the row, and what they are.
    """

    condition: Operand | None
    steps: list[Statement]
    outputs: list[tuple[np.ndarray, Operand]]

    def operands(self) -> list[Operand]:
        return [*(x for step in self.steps for x in step.operands), *(x for _, x in self.outputs)]


@dataclass(eq=False)
class Lowered:
    """A field, ready to be written as C++.

    Attributes:
        guards: The steps that compute the conditions of the branches.
        rows: Those that are solved side by side. With 1, the whole state is a single row.
        widths: Entries per row in each leaf of the state.
        norm_widths: Per leaf, how many entries the error norm averages over.
        routines: By name, the other functions of t and y that the kernel calls.
        knots: For each of the kernel's tensors that holds a signal's knots, the value of their times.
        kernels: What has been compiled from it, or the reason why it could not be.
        schemas: The formats of its jobs' structures, by name.
        is_worthwhile: By the number of threads, or CUDA's layout, whether it should be faster than eager.
    """

    program: Program
    hoisted: Invariants
    time: Buffer
    state: Buffer
    guards: list[Statement]
    branches: list[Branch]
    dtype: torch.dtype
    rows: int
    form: Form
    widths: list[int]
    norm_widths: list[int]
    switches: list[Switch]
    routines: dict[str, list[Branch]]
    knots: dict[int, int]
    kernels: dict[Any, Any] = field(default_factory=dict)
    schemas: dict[str, Any] = field(default_factory=dict)
    is_worthwhile: dict[int | str, bool] = field(default_factory=dict)

    @cached_property
    def one_clock(self) -> bool:
        return self.form.one_clock

    @cached_property
    def all_terms(self) -> list[list[Branch]]:
        """The branches of the field, and those of the diffusion if there is one."""
        return [self.branches, self.routines["diffusion"]] if self.form.noise else [self.branches]

    @cached_property
    def has_branches(self) -> bool:
        return self.branches[0].condition is not None

    @cached_property
    def shares_time(self) -> bool:
        """Whether the program may count on one t for all its rows."""
        steps = self.program.steps
        is_uniform = any(isinstance(x, Scalar) or (isinstance(x, Lookup) and x.is_uniform) for x in steps)
        return self.has_branches or is_uniform

    @cached_property
    def takes_notes(self) -> bool:
        """Whether the kernel takes one more tensor, for what it meets on the way; see notes.h."""
        checks = (step.name in ("within", "position") for step in self.program.steps if isinstance(step, Map))
        return self.has_branches or any(checks)

    def numbers(self, inputs: Sequence[Tensor]) -> list[float]:
        """Those of the kernel, for the field's present inputs."""
        return [inputs[x.place].item() if type(x) is NumberAt else x for x in self.program.numbers]  # type: ignore[misc]

    @cached_property
    def active(self) -> set[int]:
        """Which of the kernel's tensors it gives a gradient for."""
        return {b.source for b in self.program.buffers if b.active and b.kind is not Kind.CELL}
