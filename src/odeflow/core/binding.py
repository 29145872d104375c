"""Finds the tensors that a user's functions reach, so that a backward pass can call them again."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from odeflow.core.ambient import autocast_dtype, autograd_on, random_state, set_random_state
from odeflow.core.errors import GradientError
from odeflow.core.torch_private.transforms import has_hooks, is_transformed, to_host
from odeflow.core.tree import Tree, leaves_of, rebuild
from odeflow.core.watch import Inspection, NeedsAutograd, Swapper, Visitor, Watcher, survivors, upstream

_INSPECTED_CALLS = 2  # The first call may set things up, so the second is the one that is typical.


def field_changed() -> GradientError:
    """The error for a backward pass that does not find the forward pass's field."""
    return GradientError(
        "The field no longer gives the values that it gave during the solve, so its gradient would be wrong. "
        "Call backward() before you change the field or its tensors, or pass what varies through args. "
        'If the field is not deterministic, or has a state that affects its output, use gradient="backprop".'
    )


class Binding:
    """Calls the user's functions as `function(t, y, *args)`, under the autocast state of the solve.

    While `watching`, it notes every outside tensor that requires a gradient. Every call is watched,
    because a field that branches on t reads different tensors at different times. While `replaying`, it
    hands the functions stand-ins for those tensors. That makes each derivative a partial one, also where
    one tensor was computed from another, and keeps hooks from firing once per step.

    Attributes:
        draws: Whether the field draws random numbers at every call.
        drew: Whether it drew any.
        generators: The random state before its first call.
    """

    def __init__(self, args: Sequence[Any], device: torch.device, inspect: bool = True) -> None:
        self.args, self.device = args, device
        self.autocast = autocast_dtype(device)
        self.draws = self.drew = self.needs_autograd = self._is_paired = False
        self._inspections = 0 if inspect else _INSPECTED_CALLS
        self.generators: list[Tensor] | None = None
        self._visitor: Visitor | None = None
        self._seen: dict[int, weakref.ref[Tensor]] | None = None
        self._reads: list[Tensor | None] = []
        self._writes: list[Tensor] = []
        self._functions: list[Any] = []
        self._typical: tuple[Callable[..., Tree], Tensor, Callable[[], Tree], list[Tensor]] | None = None

    def call(self, function: Callable[..., Tree], t: Tensor, y: Tree) -> Tree:
        """`function(t, y, *args)`. `y` must be a copy, which the function is free to write into."""
        if self.autocast is None:
            return self._visited(function, t, y, self._visitor)
        # Cached casts of the weights would carry one pass's graph, or lack of one, into the next.
        with torch.autocast(self.device.type, self.autocast, cache_enabled=False):
            return self._visited(function, t, y, self._visitor)

    def arguments(self) -> Sequence[Any]:
        """`args` as a call gets them, for a caller whose function reads no other tensors."""
        return self._visitor.through(self.args) if self._visitor else self.args

    def _visited(self, function: Callable[..., Tree], t: Tensor, y: Tree, visitor: Visitor | None) -> Tree:
        if visitor is None:
            return function(t, y, *self.args)
        args = visitor.through(self.args)
        with visitor:
            result = function(t, y, *args)
        return visitor.through(result)

    def call_field(self, field: Callable[..., Tree], t: Tensor, copy_y: Callable[[], Tree]) -> Tree:
        """Like `call`, but learns the field's habits from its first calls, and caters to them."""
        if self._inspections < _INSPECTED_CALLS:
            return self._inspect(field, t, copy_y)
        return self._evaluate(field, t, copy_y)

    def _evaluate(self, field: Callable[..., Tree], t: Tensor, copy_y: Callable[[], Tree]) -> Tree:
        if not self.needs_autograd:
            return self.call(field, t, copy_y())
        with autograd_on():
            y = copy_y()
            y = rebuild(y, [leaf if leaf.requires_grad else leaf.requires_grad_() for leaf in leaves_of(y)])
            result = self.call(field, t, y)
        return result if torch.is_grad_enabled() else _detached(result)

    def _inspected(
        self, field: Callable[..., Tree], t: Tensor, copy_y: Callable[[], Tree]
    ) -> tuple[Tree, Inspection]:
        inspection = Inspection(self.needs_autograd or is_transformed())

        def looked_at(t: Tensor, y: Tree, *_: Any) -> Tree:
            return self._visited(field, t.clone(), y, inspection)

        try:
            return self._evaluate(looked_at, t, copy_y), inspection
        except NeedsAutograd:
            self.needs_autograd = True
            return self._inspected(field, t, copy_y)

    def _inspect(self, field: Callable[..., Tree], t: Tensor, copy_y: Callable[[], Tree]) -> Tree:
        self._inspections += 1
        before, recorded = random_state(self.device), torch.is_grad_enabled()
        self.generators = self.generators or before
        # Autograd is on while watching, so that a value which the field computes once and keeps has a graph.
        with torch.set_grad_enabled(recorded or self._seen is not None):
            result, inspection = self._inspected(field, t, copy_y)
        drew = any(
            (to_host(a) != to_host(b)).any() for a, b in zip(before, random_state(self.device), strict=True)
        )
        self.drew, self.draws = self.drew or drew, drew and self._inspections > 1
        if self._seen is not None:
            self._find_hidden(result, self._seen)
            result = result if recorded else _detached(result)
            kept = _detached(copy_y())
            self._typical = (field, t.detach(), lambda: _detached(kept), leaves_of(_detached(result)))
            self._reads, self._writes = inspection.reads(), inspection.writes()
            self._functions = inspection.functions
        return result

    @staticmethod
    def _find_hidden(result: Tree, seen: dict[int, "weakref.ref[Tensor]"]) -> None:
        """Adds the leaves that TorchScript or a C++ extension read, which no torch function mode sees."""
        outputs = [leaf for leaf in leaves_of(result) if isinstance(leaf, Tensor)]
        known = [tensor for tensor in survivors(seen.values()) if all(tensor is not leaf for leaf in outputs)]
        for node in upstream(outputs, {tensor.grad_fn for tensor in known}):
            if (leaf := getattr(node, "variable", None)) is not None:
                seen[id(leaf)] = weakref.ref(leaf)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what the calls inside reach."""
        self._visitor = watcher = Watcher()
        self._seen = watcher.seen
        try:
            yield
        finally:
            self._visitor = None

    def reached(self) -> list[Tensor]:
        """The outside tensors that require a gradient, of all the calls watched so far."""
        buffers = {id(tensor) for tensor in self._writes if not tensor.is_leaf}
        return [tensor for tensor in survivors((self._seen or {}).values()) if id(tensor) not in buffers]

    @contextmanager
    def replaying(self, reached: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> Iterator[None]:
        """Makes calls see the field as it was when watched, and leaves its state and the generators alone."""
        saved = [(tensor, tensor.detach().clone()) for tensor in self._writes]
        generators = random_state(self.device)
        self._inspections = _INSPECTED_CALLS
        try:
            reassigned = self._reassigned()
            swapper = Swapper(reached, stand_ins, reassigned)
            if reassigned or not self._can_stand_for_themselves(reached, stand_ins):
                self._visitor = swapper
            self._verify()
            yield
            if swapper.missed_some():
                raise field_changed()
        finally:
            self._visitor = None
            set_random_state(self.device, generators)
            for tensor, value in saved:
                tensor.data.copy_(value)

    def _can_stand_for_themselves(self, reached: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> bool:
        """Whether the costly swap can be skipped: plain parameters, all known to be still in place."""
        checked = {id(tensor) for tensor in self._reads}
        return self._is_paired and all(
            tensor.is_leaf and stand_in.is_leaf and id(tensor) in checked and not has_hooks(tensor)
            for tensor, stand_in in zip(reached, stand_ins, strict=True)
        )

    def _reassigned(self) -> dict[int, Tensor]:
        """By id, the tensors that the field reads now where it read another during the solve.

        This undoes a reassigned attribute, and the end of a `torch.func.functional_call`.
        """
        if self._typical is None:
            return {}
        with torch.enable_grad():  # As in the first look, since a field may branch on the mode.
            inspection = self._inspected(*self._typical[:3])[1]
        reads = inspection.reads()
        self._is_paired = inspection.functions == self._functions and len(reads) == len(self._reads)
        if not self._is_paired:
            return {}
        pairs: dict[int, Tensor] = {}
        for now, then in zip(reads, self._reads, strict=True):
            comparable = now is not None and then is not None and not any(then is w for w in self._writes)
            if comparable and then is not None and pairs.setdefault(id(now), then) is not then:
                raise field_changed()
        return {now: then for now, then in pairs.items() if now != id(then)}

    def _verify(self) -> None:
        if self._typical is None or self.drew:
            return
        *call, expected = self._typical
        with torch.no_grad():
            results = leaves_of(self._evaluate(*call))  # type: ignore[arg-type]
        for result, value in zip(results, expected, strict=True):
            if value.is_floating_point() or value.is_complex():
                slack = (
                    torch.finfo(self.autocast or value.dtype).eps ** 0.6 * value.abs().nan_to_num(0, 0).sum()
                )
                if result.shape != value.shape or (result - value).abs().nan_to_num(0, 0).sum() > slack:
                    raise field_changed()


def _detached(tree: Tree) -> Tree:
    """A copy of `tree` without a graph."""
    return rebuild(
        tree, [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(tree)]
    )
