"""Finds the tensors that a user's functions reach, so that a backward pass can call them again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from odeflow.field.ambient import autocast_dtype, autograd_on, random_state
from odeflow.field.carryover import Carryover
from odeflow.field.modes import under
from odeflow.field.quarantine import Quarantine
from odeflow.field.recognition import TypicalCall, field_changed
from odeflow.field.roots import GuardedRoots
from odeflow.field.signals.log import SignalLog
from odeflow.field.stash import has_kept, with_marked_state
from odeflow.field.state import FieldState, Snapshot
from odeflow.field.survey import Survey
from odeflow.field.switches import SwitchLog
from odeflow.field.watch import Inspection, Mapper, NeedsAutograd, Swapper, Visitor, Watcher, WeakTensors
from odeflow.field.witness import Witness
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.torch_private.switches import uncompiled
from odeflow.torch_private.transforms import has_hooks, is_since, is_transformed, next_node_number

INSPECTED_CALLS = 2  # The first call may set things up, so the second is the one that is typical.


class Binding:
    """Calls the user's functions as `function(t, y, *args)`, under the autocast state of the solve.

    While `watching`, it notes every outside tensor that requires a gradient. Every call is watched,
    because a field that branches on t reads different tensors at different times. While `replaying`, it
    hands the functions stand-ins for those tensors. That makes each derivative a partial one, also where
    one tensor was computed from another, and keeps hooks from firing once per step. Neither can see into
    compiled code, so for both `torch.compile` is set aside.

    Attributes:
        draws: Whether the field draws random numbers at every call.
        remembers: Whether its value depends on what earlier calls left behind; known once `replaying`.
        is_as_watched: Whether it still reads the very same tensors, unchanged; known once `replaying`.
        after_survey: Is called once, when the first call has shown what it can.
        after_signal: Is called when a call has read a signal that the solve does not land on.
        earlier_calls: How many a solve has made before it started over with this binding.
    """

    def __init__(self, args: Sequence[Any], device: torch.device, inspect: bool = True) -> None:
        self.args = args
        self.device = device
        self.autocast = autocast_dtype(device)
        self.state = FieldState(device)
        self.survey = Survey()
        self.after_survey: Callable[[], None] | None = None
        self.after_signal: Callable[[], None] | None = None
        self.earlier_calls = 0
        self.signals = SignalLog()
        self.switches = SwitchLog()
        self.quarantine: Quarantine | None = None
        self.draws = self.remembers = self.needs_autograd = self._is_replaying = False
        self.is_as_watched = False
        self._stash_inputs: list[Tensor] = []
        self._y0: list[Tensor] = []
        self._inspections = 0 if inspect else INSPECTED_CALLS
        self._visitor: Visitor | None = None
        self._watcher: Watcher | None = None
        self._typical: TypicalCall | None = None
        self._former: dict[Tensor, Tensor] = {}
        self._carryover = Carryover(False)

    def call(self, function: Callable[..., Tree], t: Tensor, y: Tree) -> Tree:
        """`function(t, y, *args)`. `y` must be a copy, which the function is free to write into."""
        if self.autocast is None:
            result = self._visited(function, t, y, self.args, self._sheltering())
        else:
            # Cached casts of the weights would carry one pass's graph, or lack of one, into the next.
            with torch.autocast(self.device.type, self.autocast, cache_enabled=False):
                result = self._visited(function, t, y, self.args, self._sheltering())
        # A quarantine lends one row's data to another, which makes no new signal.
        if self.signals.unknown and self.after_signal and not self.quarantine:
            self.after_signal()
        return result

    def arguments(self) -> Sequence[Any]:
        """`args` as a call gets them, for a caller whose function reads no other tensors."""
        visitor = self._sheltering()
        return visitor.through(self.args) if visitor else self.args

    def _sheltering(self) -> Visitor | None:
        """The visitor, followed by the quarantine if there is one."""
        visitor = self._visitor
        quarantine = self.quarantine
        if quarantine is None:
            return visitor

        def visit(tensor: Tensor) -> Tensor:
            value = visitor.visit(tensor) if visitor else tensor
            return quarantine.shelter(value, self._former.get(tensor, tensor))

        return Mapper(visit)

    def _visited(
        self, function: Callable[..., Tree], t: Tensor, y: Tree, args: Sequence[Any], visitor: Visitor | None
    ) -> Tree:
        if visitor is None and not self._is_replaying:
            return self.signals.call(function, t, y, args)
        with uncompiled():
            if visitor is None:
                return self.signals.call(function, t, y, args)
            visitor.expect(t, y)
            args = visitor.through(args) if args else args
            with visitor:
                result = self.signals.call(function, t, y, args)
        return visitor.through(result)

    def call_field(self, field: Callable[..., Tree], t: Tensor, copy_y: Callable[[], Tree]) -> Tree:
        """Like `call`, but learns the field's habits from its first calls, and caters to them."""
        if self._inspections < INSPECTED_CALLS:
            return self._inspect(field, t, copy_y)
        if not (self.survey.has_roots or self.needs_autograd or self._stash_inputs or self.reads_switches):
            return self.call(field, t, copy_y())
        return self._evaluate(field, t, copy_y)

    @property
    def is_inspected(self) -> bool:
        """Whether the field's habits are known."""
        return self._inspections >= INSPECTED_CALLS

    @property
    def calls_plainly(self) -> bool:
        """Whether `call_field` takes one copy of y, and nothing looks at that again."""
        return self.is_inspected and not (self.needs_autograd or self.reads_switches)

    def snapshot(self) -> Snapshot | None:
        """The field's state, for `state.restore` to repeat the calls that follow."""
        return self.state.snapshot() if self._inspections else self.state.begin()

    def tensors_read(self, calls: Callable[[], Any]) -> list[Tensor]:
        """The tensors that the field takes from outside during `calls`."""
        visitor = self._visitor
        read = WeakTensors()
        stand_ins = WeakTensors()

        def visit(tensor: Tensor) -> Tensor:
            value = visitor.visit(tensor) if visitor else tensor
            if tensor not in stand_ins:
                read.add(tensor)
            stand_ins.update([value] if value is not tensor else [])
            return value

        self._visitor = Mapper(visit)
        try:
            calls()
        finally:
            self._visitor = visitor
        return read.alive()

    def _evaluate(self, field: Callable[..., Tree], t: Tensor, copy_y: Callable[[], Tree]) -> Tree:
        is_recorded = torch.is_grad_enabled()
        is_stashing = bool(self._stash_inputs) and not is_recorded and self._visitor is self._watcher
        is_first = self._inspections == 1
        if self.reads_switches or (self.switches.least and is_first):
            field = under(self.switches.reader, field)
        if (is_first or self.survey.has_roots) and (is_recorded or is_stashing or is_transformed()):
            field = under(lambda *_: GuardedRoots(), field)
        if is_stashing:
            field = with_marked_state(field, self._stash_inputs)
        elif not self.needs_autograd:
            return self.call(field, t, copy_y())
        with autograd_on():
            result = self.call(field, t, copy_y() if is_stashing else _tracked(copy_y()))
        return result if is_recorded else _detached(result)

    @property
    def reads_switches(self) -> bool:
        """Whether calls note their `switches`."""
        return self.switches.least is not None and self.survey.switches >= self.switches.least

    def _inspected(
        self, field: Callable[..., Tree], t: Tensor, copy_y: Callable[[], Tree], copies: bool
    ) -> tuple[Tree, Inspection]:
        inspection = Inspection(self.needs_autograd or is_transformed(), copies)

        def inspected(t: Tensor, y: Tree, *args: Any) -> Tree:
            inspection.made.update([t, *leaves_of(y)])
            return self._visited(field, t, y, args, inspection)

        looked_at: Callable[..., Tree] = inspected
        if self._inspections == 1 or copies:
            looked_at = under(self.survey.of, inspected)
        try:
            return self._evaluate(looked_at, self.signals.same_time(t.clone(), t), copy_y), inspection
        except NeedsAutograd:
            self.needs_autograd = True
            return self._inspected(field, t, copy_y, copies)

    def _inspect(self, field: Callable[..., Tree], t: Tensor, copy_y: Callable[[], Tree]) -> Tree:
        state = self.snapshot()
        generators = random_state(self.device)
        watcher = self._watcher
        recorded = torch.is_grad_enabled()
        first_node = next_node_number()
        self._inspections += 1
        if self._inspections == 1:
            copy_y = self._carryover.marking(copy_y)
        # Autograd is on while watching, so that a value which the field computes once and keeps has a graph.
        with torch.set_grad_enabled(recorded or watcher is not None):
            result, inspection = self._inspected(field, t, copy_y, copies=watcher is not None)
        if watcher is not None:
            own_nodes = range(first_node, next_node_number())
            self._carryover.follow(result, watcher.seen, own_nodes, inspection.overwritten())
            # A value that the field keeps for its next calls may be renewed later, and needs a graph then.
            self.needs_autograd |= self._carryover.keeps_a_value
            result = result if recorded else _detached(result)
            inspection.settle()
            self._look_for_a_stash(inspection, own_nodes)
            kept = self.signals.same_time(t.detach(), t), _detached(copy_y())
            self._typical = TypicalCall(field, *kept, state, inspection, _detached(result))
        elif self._visitor:  # A recorded solve may be repeated too.
            inspection.settle()
        drew = self.state.learn(generators, inspection.writes())
        self.draws = drew and self._inspections > 1
        if self._inspections == 1 and self.after_survey:
            self.after_survey()
        return result

    def _look_for_a_stash(self, inspection: Inspection, own_nodes: range) -> None:
        is_typical = self._inspections == INSPECTED_CALLS
        if is_typical and has_kept(inspection, self.survey, own_nodes, self._carryover.keeps_a_value):
            inputs = [x for x in (*self._y0, *self.parameters()) if x.requires_grad]
            self._stash_inputs = [x for x in inputs if not is_since(x.grad_fn, own_nodes.start)]

    @contextmanager
    def visiting(self, visitor: Visitor) -> Iterator[None]:
        """Passes what the calls inside read through `visitor`."""
        outer = self._visitor
        self._visitor = visitor
        try:
            yield
        finally:
            self._visitor = outer

    @contextmanager
    def watching(self, y0: Tree) -> Iterator[None]:
        """Notes what the calls inside reach."""
        self._carryover = Carryover(any(leaf.requires_grad for leaf in leaves_of(y0)))
        self._y0 = leaves_of(y0)
        self._watcher = Watcher()
        with self.visiting(self._watcher):
            yield

    def witness(self) -> Witness | None:
        """For calls whose graphs are to be kept. None unless the field is a pure function of checked tensors.

        Those are parameters, which have checksums, and constants of which there is a copy.
        """
        if self._typical is None or self._watcher is None:
            return None
        if self._has_state or self._stash_inputs or self.reads_switches:
            return None
        inspection = self._typical.inspection
        if not all(x.requires_grad or x in inspection.values for x in inspection.versions):
            return None
        is_needed = any(x.requires_grad for x in (*self._y0, *inspection.versions))
        return Witness(inspection.versions, self._watcher) if is_needed else None

    @property
    def _has_state(self) -> bool:
        return self.state.drew or bool(self.state.initial.values) or self._carryover.has_any

    def parameters(self) -> list[Tensor]:
        """The outside tensors that require a gradient, of all the calls watched so far."""
        seen = self._watcher.seen.alive() if self._watcher else []
        written = self.state.initial.values
        return [x for x in seen if x.requires_grad and (x.is_leaf or x not in written)]

    @contextmanager
    def replaying(self, parameters: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> Iterator[None]:
        """Makes calls see the field as it was when watched, and leaves its state and the generators alone."""
        self._carryover.check()
        present = self.state.snapshot(always=True)
        self._inspections = INSPECTED_CALLS
        self._is_replaying = True
        if self.quarantine:
            self.quarantine.failed = self.quarantine.failed & False
        try:
            former = self._find_former()
            self.is_as_watched = former == {}
            self._former = former or {}
            swapper = Swapper(parameters, stand_ins, self._former)
            if former != {} or not self._can_stand_for_themselves(parameters, stand_ins):
                self._visitor = swapper
            self._verify()
            yield
            if swapper.missed_some():
                raise field_changed()
        finally:
            self._visitor = None
            self._is_replaying = False
            self._former = {}
            self.state.restore(present)

    def _can_stand_for_themselves(self, parameters: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> bool:
        """Whether the costly swap can be skipped: plain parameters, all known to be still in place."""
        checked = self._typical.inspection.versions if self._typical else {}
        return all(
            tensor.is_leaf and stand_in.is_leaf and tensor in checked and not has_hooks(tensor)
            for tensor, stand_in in zip(parameters, stand_ins, strict=True)
        )

    def _find_former(self) -> dict[Tensor, Tensor] | None:
        if self._typical is None:
            return None
        with torch.enable_grad():  # As in the first look, since a field may branch on the mode.
            repeat = self._inspected(*_arguments(self._typical), copies=False)[1]
        repeat.settle()
        return self._typical.former(repeat, self.state.initial.values)

    def _verify(self) -> None:
        """Raises unless the field gives its typical result again: as it stands, or from its state then."""
        if self._typical is None or self._gives(self._typical):
            return
        self.state.restore(self._typical.state)
        if self._typical.state is None or not self._gives(self._typical):
            raise field_changed()
        self.remembers = True

    def _gives(self, typical: TypicalCall) -> bool:
        with torch.no_grad():
            return typical.gave(self._evaluate(*_arguments(typical)), self.autocast)


def _arguments(typical: TypicalCall) -> tuple[Callable[..., Tree], Tensor, Callable[[], Tree]]:
    return typical.field, typical.t, lambda: _detached(typical.y)


def _tracked(tree: Tree) -> Tree:
    return rebuild(tree, [leaf if leaf.requires_grad else leaf.requires_grad_() for leaf in leaves_of(tree)])


def _detached(tree: Tree) -> Tree:
    """A copy of `tree` without a graph."""
    copies = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(tree)]
    return rebuild(tree, copies)
