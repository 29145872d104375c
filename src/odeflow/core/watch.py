"""Torch function modes that see, or swap, the tensors that a user's function reads."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from odeflow.core.torch_private.transforms import version
from odeflow.core.tree import leaves_of


class Visitor(TorchFunctionMode):
    """Passes each tensor through `visit` on its way into a torch function."""

    def __init__(self, visit: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.visit = visit

    def through(self, value: Any) -> Any:
        """`value` with each tensor in it visited."""
        if isinstance(value, Tensor):
            return self.visit(value)
        if type(value) in (tuple, list):
            return type(value)([self.through(item) for item in value])
        if type(value) is dict:
            return {key: self.through(item) for key, item in value.items()}
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*[self.through(arg) for arg in args], **(self.through(kwargs) if kwargs else {}))


class Watcher(Visitor):
    """Notes, by id, the tensors that require a gradient. It runs on every operation, so it copies nothing."""

    def __init__(self) -> None:
        super().__init__(self._note)
        self.seen: dict[int, weakref.ref[Tensor]] = {}

    def _note(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            self.seen[id(tensor)] = weakref.ref(tensor)
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for arg in args:
            if not isinstance(arg, Tensor):
                self.through(arg)
            elif arg.requires_grad:
                self.seen[id(arg)] = weakref.ref(arg)
        return func(*args, **self.through(kwargs)) if kwargs else func(*args)


class Swapper(Visitor):
    """Hands over a stand-in for each of `originals`.

    Args:
        reassigned: By id, tensors to treat as the ones whose place they have taken.
    """

    def __init__(
        self, originals: Sequence[Tensor], stand_ins: Sequence[Tensor], reassigned: Mapping[int, Tensor]
    ) -> None:
        super().__init__(self._swap)
        self._swaps = {id(tensor): stand_in for tensor, stand_in in zip(originals, stand_ins, strict=True)}
        self._swaps |= {now: self._swaps.get(id(then), then) for now, then in reassigned.items()}
        self._unused, self._met_a_stranger = {id(stand_in) for stand_in in stand_ins}, False

    def _swap(self, tensor: Tensor) -> Tensor:
        stand_in = self._swaps.get(id(tensor))
        if stand_in is None:
            self._met_a_stranger |= isinstance(tensor, nn.Parameter) and tensor.requires_grad
            return tensor
        self._unused.discard(id(stand_in))
        return stand_in

    def missed_some(self) -> bool:
        """Whether an unknown parameter was read while an original was not, as if in its place."""
        return self._met_a_stranger and bool(self._unused)


class NeedsAutograd(Exception):
    """The function differentiates inside, and counts on its caller to have autograd on."""


class Inspection(Visitor):
    """A close look at one call: what it reads, in order, and what it writes into.

    References are weak. The call's own temporaries die with it, so whatever is left came from outside.
    """

    def __init__(self, autograd_is_on: bool) -> None:
        super().__init__(self._note)
        self._autograd_is_on = autograd_is_on
        self._reads: list[tuple[weakref.ref[Tensor], int]] = []
        self.functions: list[Any] = []
        self._statistics: list[weakref.ref[Tensor]] = []

    def _note(self, tensor: Tensor) -> Tensor:
        self._reads.append((weakref.ref(tensor), version(tensor)))
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        self.functions.append(func)
        if func is torch.autograd.grad and not self._autograd_is_on:
            if not all(tensor.requires_grad for tensor in leaves_of(args[:2]) if isinstance(tensor, Tensor)):
                raise NeedsAutograd
        elif getattr(func, "__name__", "") in ("batch_norm", "instance_norm"):
            # These update running statistics without counting a write.
            tensors = [value for value in leaves_of(arguments) if isinstance(value, Tensor)]
            self._statistics += [weakref.ref(tensor) for tensor in tensors[1:] if not tensor.requires_grad]
        return super().__torch_function__(func, types, args, kwargs)

    def reads(self) -> list[Tensor | None]:
        """Each tensor read, in order; None for a temporary."""
        return [reference() for reference, _ in self._reads]

    def writes(self) -> list[Tensor]:
        """The outside tensors that the call changed."""
        alive = ((reference(), before) for reference, before in self._reads)
        changed = [tensor for tensor, before in alive if tensor is not None and version(tensor) != before]
        return [*changed, *survivors(self._statistics)]


def survivors(references: Iterable["weakref.ref[Tensor]"]) -> list[Tensor]:
    """The tensors that are still alive."""
    return [tensor for reference in references if (tensor := reference()) is not None]


def upstream(tensors: Iterable[Tensor], stop: Container[Node | None]) -> Iterator[Node]:
    """The nodes of the autograd graph behind `tensors`, up to and including those in `stop`."""
    pending = [tensor.grad_fn for tensor in tensors]
    visited = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            yield node
            if node not in stop:
                pending += [parent for parent, _ in node.next_functions]
