"""The proofs that let a warm solve skip the watched call of its field."""

from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from odeflow.field.tracing.calls import Observation
from odeflow.field.tracing.memory import Site
from odeflow.field.tracing.outline import unwrapped
from odeflow.field.tracing.proof.prove import Proof
from odeflow.field.tracing.pure import PureField
from odeflow.field.tracing.recent import Recent
from odeflow.problem.problem import Problem, Terms
from odeflow.torch_private.callables import settings

_MOST_ALIKE = 8
"""So many proofs are kept for fields of one class or code, in one setting."""

_LONGEST_INTERVAL = 4096
_USES_TO_REPAY = 16
"""Each proof doubles the watched calls before the next, and so many uses take one of those off again."""


@dataclass(eq=False)
class Shortcut:
    """A proof, and where the call that it stands for has led."""

    proof: Proof
    site: Site
    pure: PureField
    is_used: bool = False


class Shortcuts:
    """Those of one kind of field in one setting.

    A proof costs as much as many watched calls, and is wasted on a field that is another in every solve.
    """

    def __init__(self) -> None:
        self._known: list[Shortcut] = []
        self._interval = 1.0
        self._watched = 0

    def find(self, terms: Terms) -> tuple[Shortcut, Observation, list[Tensor]] | None:
        """One that holds now, with what its proof recalls."""
        for shortcut in self._known:
            recalled = shortcut.proof.recall(terms)
            if recalled:
                shortcut.is_used = True
                self._interval = max(self._interval - 1 / _USES_TO_REPAY, 1.0)
                return shortcut, *recalled
        return None

    def is_due(self) -> bool:
        """Counts a watched call, and says whether to try a proof of it."""
        self._watched += 1
        if self._watched <= self._interval:
            return False
        self._watched = 0
        self._interval = min(2 * self._interval, _LONGEST_INTERVAL)
        return True

    def add(self, shortcut: Shortcut) -> None:
        used = [other for other in self._known if other.is_used]
        self._known = [shortcut, *used[: _MOST_ALIKE - 1]]


_BY_SETTING: Recent[Shortcuts] = Recent(256)


def shortcuts_for(problem: Problem, simplifier: Any) -> Shortcuts | None:
    """By all that a call depends on beside what it reads. None where that cannot be told."""
    ambient = settings()
    state = _form(problem.y0)
    if ambient is None or state is None:
        return None
    schedule = problem.schedule
    clock = schedule.time_dtype, schedule.per_sample, schedule.needs_gradient
    return _BY_SETTING.obtain((_kind(problem.terms.field), simplifier, ambient, state, clock), Shortcuts)


def _kind(field: Any) -> int:
    """This only sorts the proofs, each of which checks the field for itself."""
    field = unwrapped(field)
    field = field.__func__ if type(field) is MethodType else field
    return id(field.__code__ if type(field) is FunctionType else type(field))


def _form(state: Any) -> tuple[Any, ...] | None:
    kind = type(state)
    if kind is Tensor or kind is nn.Parameter:
        return state.shape, state.dtype, state.is_cpu or state.device
    if kind not in (tuple, list, dict):
        return None
    keys = tuple(state) if kind is dict else ()
    members = tuple(map(_form, state.values() if kind is dict else state))
    return None if None in members or not all(type(key) is str for key in keys) else (kind, keys, members)
