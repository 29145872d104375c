"""The graph backend: a whole Runge-Kutta step as one compiled graph, and its reverse as another.

`torch.compile` fuses all the stages of the traced field, their sums and the error norm. The loop around them
is the eager backend's, so stops, jumps, events and checkpoints work as they do there.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeflow.backends.breaks import with_breaks
from odeflow.backends.compiled import compiled_refusal
from odeflow.backends.eager.forward import EAGER
from odeflow.backends.eager.recorded import RecordedResiduals
from odeflow.backends.eager.scouting import scouted
from odeflow.backends.native.runtime.build import compiler_name
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.control.norm import ErrorNorm
from odeflow.field.binding import Binding
from odeflow.field.tracing.pure import PureField
from odeflow.field.tracing.refusal import Refusal
from odeflow.field.tracing.trace import Trace
from odeflow.integrate.options import Options
from odeflow.methods.base import ErrorEstimate, Point, Step, Trial
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta, Weights
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import BackendError
from odeflow.problem.layout import Layout
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.fusion import CompilerFailure, compile_apart


def _combined(weights: Weights, slopes: Sequence[Tensor]) -> Tensor:
    products = [weight * slopes[index] for index, weight in weights or [(0, 0.0)]]
    return sum(products[1:], products[0])


def _compiler() -> str:
    return os.environ.get("ODEFLOW_GRAPH_COMPILER", "inductor")


class CompiledRungeKutta(ExplicitRungeKutta):
    """A tableau's step on one field, compiled. A failure to compile takes seconds too, and is remembered."""

    def __init__(self, tableau: Tableau, field: PureField) -> None:
        super().__init__(tableau)
        self.field = field
        self.read, self.rates = field.apart_from_signals
        self._toolchain = _compiler(), compiler_name()
        if self._toolchain in field.compiled:
            raise BackendError(field.compiled[self._toolchain])

    def whole_step(
        self,
        layout: Layout,
        norm: ErrorNorm | None,
        times: Tensor,
        h: Tensor,
        start: Point,
        inputs: Sequence[Any],
        readings: Sequence[Sequence[Tensor]],
    ) -> list[Tensor]:
        """The end, the later stages' slopes and, given a norm, the error ratio.

        Args:
            readings: Per stage, the values of the field's signals.
        """
        assert start.slope is not None
        slopes = [start.slope]
        summands = [start.slope]
        for stage, row in enumerate(self.centred_rows):
            y = start.y + h * _combined(row, summands)
            rates = self.rates([times[stage].clone(), *layout.unpack(y.clone())], [*inputs, *readings[stage]])
            slopes.append(layout.pack(rates))
            summands.append(slopes[-1] - start.slope)
        if not self.tableau.fsal:
            y = start.y + h * _combined(self.solution, slopes)
        ratio = [] if norm is None else [norm(h * _combined(self.error, slopes), start.y, y)]
        return [y, *slopes[1:], *ratio]

    def attempt(self, step: Step, start: Point) -> Trial:
        assert start.slope is not None
        system = step.system
        # Euler's step has nothing to fuse, and compiled code has no second derivative.
        if self.tableau.stages == 1 or step.derivatives > 1:
            return super().attempt(step, start)
        inputs = system.binding.arguments()
        each = step.times(self.tableau.c[1:])
        readings: list[Any] = [
            system.call(self._read, t, start.y) if self.field.readings else [] for t in each
        ]
        times = torch.stack(list(each))
        norm = step.norm if step.controller and not step.derivatives else None
        slope = start.slope.contiguous()
        start = Point(start.y.contiguous(), slope)
        compiled = self._compiled([times, step.h, start.y, start.slope, *inputs, *readings[0]], norm)
        try:
            y, *rest = compiled(self, system.layout, norm, times, step.h, start, inputs, readings)
        except CompilerFailure as error:
            self.field.compiled[self._toolchain] = f"torch.compile failed on a step ({error})"
            raise BackendError(self.field.compiled[self._toolchain]) from error
        system.nfe += self.tableau.stages - 1
        slopes = [slope, *rest[: self.tableau.stages - 1]]
        trial = self.trial(step, start, slopes, Point(y, slopes[-1] if self.tableau.fsal else None))
        return trial if norm is None else trial._replace(error=lambda: ErrorEstimate(rest[-1]))

    def _read(self, t: Tensor, _: Any, *inputs: Any) -> list[Tensor]:
        return self.read([t], inputs)

    def _compiled(self, inputs: Sequence[Any], norm: ErrorNorm | None) -> Callable[..., Any]:
        form = [(x.shape, x.stride(), x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]
        key = self.tableau, torch.is_grad_enabled(), norm is None, *form
        if key not in self.field.compiled:
            self.field.compiled[key] = compile_apart(type(self).whole_step, _compiler())
        return self.field.compiled[key]


def _recorded(problem: Problem, options: Options) -> tuple[Outcome, Residuals]:
    def solve(problem: Problem, options: Options, binding: Binding) -> Residuals:
        return RecordedResiduals.solve(problem, binding, options, 1, is_strict=True)

    # Constants are copied, since they may be overwritten before the way back.
    args = [x.clone() if isinstance(x, Tensor) and not x.requires_grad else x for x in problem.terms.args]
    residuals = scouted(problem.with_terms(args=args), options, solve)
    return residuals.outcome, residuals


def _check_plain(trace: Trace) -> None:
    first = trace.first
    if first.probe.decisions:
        raise Refusal("branches on t or y", "Use torch.where", first.probe.branch)
    if first.changes or first.probe.counts or trace.caller.has_spectral_norm:
        line = next((change.line for change in first.changes), None)
        raise Refusal("has a side effect, such as counting its calls", "Read solution.stats.nfe", line)


class GraphBackend(Backend):
    """Compiled steps."""

    name = "graph"

    def refusal(self, problem: Problem, options: Options) -> str | None:
        leaves = leaves_of(problem.y0)
        if options.grid or options.observer or options.norm is not ErrorNorm:
            return "a grid, callbacks and a custom norm need another backend"
        if problem.terms.noise:
            return "noise needs the native or the eager backend"
        if options.method.tableau is None:
            return f"the method {options.method.name!r} takes more than the explicit Tableau that compiles"
        if problem.schedule.dense:
            return "dense output needs another backend"
        if any(leaf.is_complex() for leaf in leaves):
            return "the state is complex"
        if leaves[0].is_cpu and not shutil.which(shlex.split(compiler_name())[0]):
            return f"there is no C++ compiler {compiler_name()!r}. Install one, or name it in CXX"
        return compiled_refusal(problem, options, leaves[0])

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        tableau = options.method.tableau
        assert tableau is not None
        with Trace(problem) as trace:
            _check_plain(trace)
        field = trace.pure
        problem, options = with_breaks(problem, options, field, trace.inputs) or (problem, options)
        problem = field.posed(problem, trace.inputs)
        options = options._replace(method=CompiledRungeKutta(tableau, field))
        if keep.everything and not problem.schedule.events:
            return _recorded(problem, options)
        # Events are not traced, so their tensors are found by watching.
        return EAGER.forward(problem, options, Keep(sys.maxsize if keep.everything else keep.states))
