"""Proves that a watched call will be the same for as long as a list of reads gives the same.

The call is made once more, by an interpreter that knows only instructions and functions without effects, and
that notes all it reads. A probe watches that too, and must see the very torch calls that Python has made.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from odeflow.field.tracing.calls import Caller, Observation, Point
from odeflow.field.tracing.changes import Change, Place
from odeflow.field.tracing.probe import Probe
from odeflow.field.tracing.proof.guards import Check
from odeflow.field.tracing.proof.interpreter import Interpreter
from odeflow.field.tracing.signature import Inputs
from odeflow.field.tracing.spectral import SpectralNorms
from odeflow.problem.errors import OdeflowError
from odeflow.problem.problem import Problem, Terms

_NO_NOTES = Probe(Inputs(), None, False, SpectralNorms(0.0))


@dataclass(eq=False)
class Proof:
    """Stands for a call.

    Attributes:
        quiet: What the call would have shown, but for its counts. It holds no tensors.
        counts: Its changes, each of an integer in a dict that only the check can name.
    """

    check: Check
    quiet: Observation
    counts: list[Change]

    def recall(self, terms: Terms) -> tuple[Observation, list[Tensor]] | None:
        """What the call would show, and the inputs of its graph. None if it may be another call by now."""
        try:
            found = self.check(terms.field, terms.args)
        except (LookupError, AttributeError, ValueError, RuntimeError):  # Something is no longer there.
            return None
        if found is None:
            return None
        inputs, owners = found
        if not owners:
            return self.quiet, inputs
        pairs = zip(self.counts, owners, strict=True)
        changes: list[Any] = [Change(Place(owner, x.place.key), x.old, x.new, x.line) for x, owner in pairs]
        return Observation(_NO_NOTES, (), [], changes, self.quiet.scripts), inputs


def prove(problem: Problem, start: Point, watched: Observation, numbers: Sequence[Tensor]) -> Proof | None:
    """None if the field does anything that the interpreter does not cover.

    Args:
        watched: The call at the start. It has read no tensor's values, and changed nothing but counters.
        numbers: The graph's inputs beyond the tensors that the call reads.
    """
    interpreter = Interpreter()
    field = partial(interpreter.call_field, problem.terms.field, tuple(problem.terms.args))
    caller = Caller(problem.with_terms(field=field, args=()), 0.0, is_interpreted=True)
    try:
        again = caller.observe(start, None)
    except OdeflowError:
        return None
    if (again.key, again.values) != (watched.key, watched.values):
        return None
    changes = [change for change in watched.changes if isinstance(change, Change)]
    if not (_has_inputs(interpreter, again, watched) and _has_counts(interpreter, changes)):
        return None
    inputs = [*again.probe.inputs.tensors, *numbers]
    check = interpreter.guards.compiled(inputs, [change.place.owner for change in changes])
    counts = [change._replace(place=Place(None, change.place.key)) for change in changes]
    proof = Proof(check, Observation(_NO_NOTES, (), [], [], watched.scripts), counts)
    return proof if proof.recall(problem.terms) else None


def _has_inputs(interpreter: Interpreter, again: Observation, watched: Observation) -> bool:
    """Whether each tensor was read under the guards, or else made from numbers that they hold."""
    made = 0
    for new, old in zip(again.probe.inputs.tensors, watched.probe.inputs.tensors, strict=True):
        is_read = interpreter.guards.is_outside(new)
        if is_read != (new is old) or (new.requires_grad and not is_read):
            return False
        made += not is_read
    return made == len(again.probe.data)


def _has_counts(interpreter: Interpreter, changes: Sequence[Change]) -> bool:
    steps: Counter[Any] = Counter()
    for owner, name, step in interpreter.run.attributes.counts:
        steps[id(owner), name] += step
    return dict(steps) == {change.place.identity: change.new - change.old for change in changes}
