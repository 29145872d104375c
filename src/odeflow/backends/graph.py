"""The graph backend: a whole Runge-Kutta step as one compiled graph, and its reverse as another.

The field is traced once into a pure function of its tensors. `torch.compile` then fuses all the stages, their
sums and the error norm. The stepper is the eager one, so stops, jumps, events and checkpoints work as they do
there. On CUDA the device also chooses its own steps (steering.py).
"""

import os
import shlex
import shutil
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from odeflow.backends import steering
from odeflow.backends.eager import EagerRun
from odeflow.backends.native.runtime.build import compiler_name
from odeflow.backends.native.trace import field_graph
from odeflow.field.ambient import autocast_dtype
from odeflow.field.system import System
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.timeline import Timeline
from odeflow.methods.base import Interpolant, Norm, Point, Step, Trial, Verdict
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta, Terms
from odeflow.problem.errors import BackendError
from odeflow.problem.hybrid import Event
from odeflow.problem.layout import Layout
from odeflow.problem.problem import Outcome, Problem
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.torch_private.fusion import CompilerFailure, compile_apart


class PureField:
    """A traced field, as a function of t, the state and every other input of its graph.

    Attributes:
        steps: Its compiled steps, by method and by the form of their inputs.
        refusal: Why it cannot be compiled, or ""; None until it has been tried.
        failures: What went wrong in compiling it, by toolchain, since a failure takes seconds too.
    """

    def __init__(
        self, module: Callable[..., Any], varying: Sequence[int | None], order: Sequence[int]
    ) -> None:
        self.module, self.varying, self.order = module, list(varying), list(order)
        self.steps: dict[Any, Callable[..., Any]] = {}
        self.refusal: str | None = None
        self.failures: dict[tuple[str, str], str] = {}

    def rates(self, t: Tensor, leaves: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
        """The field's value, leaf by leaf."""
        inputs = list(inputs)
        for place, tensor in zip(self.varying, [t, *leaves]):  # noqa: B905
            if place is not None:
                inputs[place] = tensor
        outputs = self.module(*inputs)
        return [outputs[place] for place in self.order]

    def __call__(self, t: Tensor, y: Tree, *inputs: Any) -> Tree:
        return rebuild(y, self.rates(t, leaves_of(y), inputs))


def _combined(terms: Terms, slopes: Sequence[Tensor]) -> Tensor:
    total = 0 * slopes[0] if not terms else terms[0][1] * slopes[terms[0][0]]
    for index, weight in terms[1:]:
        total = total + weight * slopes[index]
    return total


class CompiledRungeKutta(ExplicitRungeKutta):
    """A tableau's step on one field, compiled."""

    field: PureField

    def whole_step(
        self, layout: Layout, norm: Norm | None, times: Tensor, h: Tensor, start: Point, inputs: Sequence[Any]
    ) -> list[Tensor]:
        """The end, the later stages' slopes and, given a norm, the error ratio."""
        assert start.slope is not None
        slopes, summands, y = [start.slope], [start.slope], start.y
        for stage, row in enumerate(self.centred_rows):
            y = start.y + h * _combined(row, summands)
            slopes.append(
                layout.pack(self.field.rates(times[stage].clone(), layout.unpack(y.clone()), inputs))
            )
            summands.append(slopes[-1] - start.slope)
        if not self.tableau.fsal:
            y = start.y + h * _combined(self.solution, slopes)
        ratio = [] if norm is None else [norm(h * _combined(self.error, slopes), start.y, y)]
        return [y, *slopes[1:], *ratio]

    def attempt(self, step: Step, start: Point) -> Trial:
        assert start.slope is not None
        system, stages = step.system, self.tableau.stages
        if stages == 1:  # Euler's step evaluates nothing, so there is nothing to fuse.
            return super().attempt(step, start)
        inputs, times = system.binding.arguments(), torch.stack(list(step.times(self.tableau.c[1:])))
        norm = step.norm if system.problem.step_size is None and not step.derivatives else None
        start = Point(start.y.contiguous(), start.slope.contiguous())
        compiled = self._compiled(system, [times, step.h, start.y, start.slope, *inputs], norm)
        try:
            y, *rest = compiled(self, system.layout, norm, times, step.h, start, inputs)
        except CompilerFailure as error:
            self.field.failures[_toolchain()] = f"torch.compile failed on a step ({error})"
            raise BackendError(self.field.failures[_toolchain()]) from error
        system.nfe += stages - 1
        slopes = [start.slope, *rest[: stages - 1]]
        return Trial(
            Point(y, slopes[-1] if self.tableau.fsal else None),
            lambda: Verdict(rest[-1]),
            lambda: Interpolant(slopes, self.tableau.interpolant),  # type: ignore[arg-type]
        )

    def _compiled(self, system: System, inputs: Sequence[Any], norm: Norm | None) -> Callable[..., Any]:
        recorded = torch.is_grad_enabled()
        form = [(x.shape, x.stride(), x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]
        key = self.tableau, recorded, norm is None, *form
        if key not in self.field.steps:
            self.field.steps[key] = compile_apart(type(self).whole_step, _compiler())
        return self.field.steps[key]


def _compiler() -> str:
    return os.environ.get("ODEFLOW_GRAPH_COMPILER", "inductor")


def _toolchain() -> tuple[str, str]:
    return _compiler(), compiler_name()


@cache
def _compiled_steer(device: torch.device, compiler: str, *form: Any) -> Callable[..., list[Tensor]]:
    return compile_apart(steering.steer, compiler)


def _stepper(system: System, derivatives: int, sensitive: bool) -> Stepper:
    layout = system.layout
    if not steering.is_asynchronous(layout.device):
        return Stepper(system, derivatives, sensitive)
    steer = _compiled_steer(
        layout.device, _compiler(), layout.rows, layout.width, layout.dtype, system.clocks
    )
    return steering.SteeredStepper(steer, system, derivatives, sensitive)


_FIELDS: "weakref.WeakKeyDictionary[Any, PureField]" = weakref.WeakKeyDictionary()


def _refusal(problem: Problem, device: torch.device) -> str | None:
    """Why the problem cannot run here, whatever its field."""
    if getattr(problem.method, "tableau", None) is None:
        return f"the method {problem.method.name!r} is not an explicit Runge-Kutta method"
    if problem.dense:
        return "dense output needs the eager backend"
    if autocast_dtype(device):
        return "autocast is on"
    if any(leaf.is_complex() for leaf in leaves_of(problem.y0)):
        return "the state is complex"
    if device.type == "cpu" and not shutil.which(shlex.split(compiler_name())[0]):
        return f"there is no C++ compiler {compiler_name()!r}. Install one, or name it in CXX"
    return None


def _habits(problem: Problem) -> str:
    """What a field does that a compiled step would not repeat faithfully. Tried on copies of its inputs."""
    copies = tuple(x.detach().clone() if isinstance(x, Tensor) else x for x in problem.args)
    system = System(replace(problem, args=copies))
    timeline, state = Timeline(system), system.binding.state
    with torch.no_grad():
        (t,) = timeline.field_times(timeline.start[None], 0 * timeline.last)
        system(t, system.layout.pack(leaves_of(problem.y0)))
    state.restore(state.initial)
    if state.drew:
        return "the field draws random numbers"
    pairs = [(copy, x) for copy, x in zip(copies, problem.args, strict=True) if isinstance(x, Tensor)]
    if not all(copy.nan_to_num().equal(x.detach().nan_to_num()) for copy, x in pairs):
        return "the field changes its own tensors, as BatchNorm does in training"
    return ""


def _bound(event: Event, args: Sequence[Any]) -> Event:
    """The event on the user's `args`, since the graph's inputs take their place."""

    def bind(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda t, y, *_: function(t, y, *args)

    return Event(bind(event.condition), bind(event.action) if event.action else None, event.direction)


class GraphRun:
    """A `Run` on compiled steps.

    Raises:
        BackendError: With the reason, if the problem cannot be compiled.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, leaves = problem, leaves_of(problem.y0)
        if reason := _refusal(problem, leaves[0].device):
            raise BackendError(reason)
        graph, inputs = field_graph(problem, leaves)
        if graph not in _FIELDS:
            _FIELDS[graph] = PureField(graph.module, graph.varying, graph.order or ())
        method = CompiledRungeKutta(problem.method.tableau)  # type: ignore[attr-defined]
        method.field = field = _FIELDS[graph]
        args = tuple(None if place in field.varying else x for place, x in enumerate(inputs))
        events = [_bound(event, problem.args) for event in problem.events]
        self._run = EagerRun(replace(problem, field=field, args=args, method=method, events=events), _stepper)
        if field.refusal is None:
            field.refusal = _habits(self._run.problem)
        if reason := field.refusal or field.failures.get(_toolchain()):
            raise BackendError(reason)

    @property
    def reached(self) -> Sequence[Tensor]:
        """See `Run`."""
        return self._run.reached

    def forward(self, states: int | None) -> Outcome:
        """See `Run`."""
        return self._run.forward(states)

    def check_unchanged(self) -> None:
        """See `Run`."""
        self._run.check_unchanged()

    def reverse(self, cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """See `Run`."""
        return self._run.reverse(cotangents)
