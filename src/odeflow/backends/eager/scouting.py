"""Gives a solve in Python the stops that its field calls for. It starts over when it has found some.

Signals report themselves in any call. Breaks are looked for if the first call shows that there may be any,
and only in a field that can be traced. Any other meets its switches on the way, as it does those of y.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from odeflow.backends.breaks import with_breaks
from odeflow.backends.knots import with_knots
from odeflow.field.binding import Binding
from odeflow.field.diffusion import with_diffusion_joined
from odeflow.field.signals.pieces import Spline
from odeflow.field.survey import Source
from odeflow.field.tracing.outline import RefusedFields
from odeflow.field.tracing.refusal import Refusal
from odeflow.field.tracing.trace import Trace
from odeflow.integrate.options import Options
from odeflow.problem.errors import InputError, OdeflowError
from odeflow.problem.problem import Problem
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.dispatch import is_observed
from odeflow.torch_private.transforms import is_transformed

_Result = TypeVar("_Result")
_REFUSED = RefusedFields()
_MOST_STARTS = 100


class _StartOver(Exception):
    """There are more stops."""


def scouted(
    problem: Problem, options: Options, solve: Callable[[Problem, Options, Binding], _Result]
) -> _Result:
    """The result of `solve`, on the problem with those stops."""
    scout = _Scout(problem, options)
    for earlier_calls in range(_MOST_STARTS):
        binding = scout.binding()
        binding.earlier_calls = earlier_calls
        try:
            return solve(*with_knots(scout.problem, scout.options, scout.splines), binding)
        except _StartOver:
            scout.splines += binding.signals.unknown or ()
        finally:
            binding.after_survey = binding.after_signal = binding.signals.unknown = None
    raise InputError(
        "The field makes a Signal with other times at every call, so there are no times to land on. "
        "Make it once, before the solve; to shift it, call it as u(t - delay)."
    )


class _Scout:
    """What has been found so far."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem = problem
        self.options = options
        self.splines: list[Spline] = []
        self._has_looked = False
        self._is_differentiated = torch.is_grad_enabled()
        self._least: Source | None = None

    def binding(self) -> Binding:
        binding = Binding(self.problem.terms.args, leaves_of(self.problem.y0)[0].device)
        binding.switches.least = self._least
        binding.signals.unknown = []
        binding.after_signal = _start_over
        if not self._has_looked:
            binding.after_survey = lambda: self._look(binding)
        return binding

    def _look(self, binding: Binding) -> None:
        binding.after_survey = None
        self._has_looked = True
        is_adaptive = self.options.is_adaptive
        if not (binding.signals.is_shifted or (is_adaptive and binding.survey.shapes_time)):
            return
        with torch.set_grad_enabled(self._is_differentiated):
            found = _with_breaks(self.problem, self.options)
        if found is None:
            return
        # A branch that the trace has not met may have switches of its own.
        if is_adaptive and not binding.survey.branches:
            binding.switches.least = self._least = Source.LEARNED_TIME
        if found[0] is not self.problem:
            self.problem, self.options = found
            _start_over()


def _start_over() -> None:
    raise _StartOver


def _with_breaks(problem: Problem, options: Options) -> tuple[Problem, Options] | None:
    traced = with_diffusion_joined(problem)
    if is_transformed() or is_observed() or _REFUSED.reason(traced):
        return None
    try:
        with torch.no_grad(), Trace(traced, is_optional=True) as trace:
            trace.caller.undo()
    except OdeflowError as error:
        if isinstance(error, Refusal) and error.lasts:
            _REFUSED.add(traced, str(error))
        return None
    with suppress(Refusal):
        return with_breaks(problem, options, trace.pure, trace.inputs)
    return None
