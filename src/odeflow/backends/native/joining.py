"""A field and its events or diffusion as one function, to be traced together and to share their tensors.

With events, its state is `(y, conditions, *actions)`. Only y is read; the rest give the results their shapes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from odeflow.field.diffusion import joined_state, with_diffusion_joined
from odeflow.field.tracing.pure import PureField
from odeflow.field.tracing.refusal import Refusal
from odeflow.field.tracing.trace import Trace
from odeflow.problem.errors import BackendError
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import Event
from odeflow.problem.tree import Tree, cloned, leaves_of, rebuild


class FieldWithEvents:
    """Gives the field's value, the conditions `[clocks, events]`, and the result of each action."""

    def __init__(self, field: Callable[..., Tree], events: Sequence[Event]) -> None:
        self.field = self.__wrapped__ = field
        self.conditions = [event.condition for event in events]
        self.actions = [event.action for event in events if event.action]

    def __call__(self, t: Tensor, state: Tree, *args: Any) -> Tree:
        y, like, *_ = state
        values = [_per_clock(condition(t, cloned(y), *args), like) for condition in self.conditions]
        results = [action(t, cloned(y), *args) for action in self.actions]
        return self.field(t, y, *args), torch.stack(values, 1), *results


def _per_clock(value: Any, like: Tensor) -> Tensor:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel() in (1, len(like))):
        raise Refusal("has an event whose condition is no tensor with a real number per clock", "Return one")
    return value.reshape(-1).to(like.dtype).expand(len(like))


def _state(problem: Problem, y: Tree) -> Tree:
    if problem.terms.noise:
        return joined_state(problem.terms.noise, y)
    first = leaves_of(y)[0]
    events = problem.schedule.events
    conditions = first.new_zeros(len(first) if problem.schedule.per_sample else 1, len(events))
    copies = (rebuild(y, [leaf.detach() for leaf in leaves_of(y)]) for event in events if event.action)
    return y, conditions, *copies


def joined(problem: Problem) -> Problem:
    """The problem to trace."""
    events = problem.schedule.events
    if not events:
        return with_diffusion_joined(problem)
    problem = problem._replace(y0=_state(problem, problem.y0))
    return problem.with_terms(field=FieldWithEvents(problem.terms.field, events)).with_schedule(events=())


@contextmanager
def traced_with_events(trace: Trace) -> Iterator[Trace]:
    """The trace of a `joined` problem. An action may well fail where its event has not fired."""
    with ExitStack() as stack:
        try:
            stack.enter_context(trace)
        except BackendError:
            raise
        except Exception as error:
            raise Refusal(
                f"or one of its events raises {type(error).__name__} at the start", "Check it"
            ) from error
        _check_effects(trace)
        yield trace


def _check_effects(trace: Trace) -> None:
    """A kernel repeats the field's effects for each of its calls, which an action's are not."""
    if trace.first.changes or trace.first.probe.counts:
        line = next((change.line for change in trace.first.changes), None)
        raise Refusal("or one of its events changes something in Python", "Leave that out", line)


def separated(pure: PureField, problem: Problem, inputs: Sequence[Any]) -> Problem:
    """The problem on the parts of its traced function, with the graph's inputs as its args."""
    noise = problem.terms.noise
    if not (problem.schedule.events or noise):
        return pure.posed(problem, inputs)

    def part(select: Callable[[Tree], Tree]) -> Callable[..., Tree]:
        return lambda t, y, *args: select(pure(t, _state(problem, y), *args))

    posed = problem.with_terms(field=part(lambda results: results[0]), args=tuple(inputs))
    if noise:
        return posed.with_terms(noise=noise._replace(diffusion=part(lambda results: results[1])))
    events = []
    place = 1
    for index, event in enumerate(problem.schedule.events):
        place += event.action is not None
        condition = part(lambda results, index=index: results[1][:, index])  # type: ignore[misc]
        action = part(lambda results, place=place: results[place])  # type: ignore[misc]
        events.append(Event(condition, event.action and action, event.direction))
    return posed.with_schedule(events=events)
