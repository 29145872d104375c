"""Torch function modes that see, or swap, the tensors that a user's function reads.

Sets and dicts here hold the tensors themselves, which hash by identity. An `id` outlives its tensor, and is
soon given to another.
"""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import is_transformed, unobserved, version

_LARGEST_COPY = 2**20
"""Entries. A larger tensor may be a table of which a solve reads little, dearer to copy than the solve."""


class Visitor(TorchFunctionMode):
    """Passes each tensor through `visit` on its way into a torch function."""

    def visit(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def expect(self, t: Tensor, y: Any) -> None:
        """Is told the arguments of the call that comes next."""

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
        args = [self.visit(arg) if isinstance(arg, Tensor) else self.through(arg) for arg in args]
        return func(*args, **self.through(kwargs)) if kwargs else func(*args)


class Mapper(Visitor):
    """Visits by a function."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def visit(self, tensor: Tensor) -> Tensor:
        return self._function(tensor)


class WeakTensors:
    """A set of tensors that keeps none alive, and takes no new tensor for a dead one whose id it has."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Tensor]] = {}

    def add(self, tensor: Tensor) -> None:
        self._references[id(tensor)] = weakref.ref(tensor)

    def update(self, values: Iterable[Any]) -> None:
        """Adds those that are tensors."""
        for value in values:
            if isinstance(value, Tensor):
                self.add(value)

    def __contains__(self, tensor: Tensor) -> bool:
        reference = self._references.get(id(tensor))
        return reference is not None and reference() is tensor

    def alive(self) -> list[Tensor]:
        tensors = (reference() for reference in self._references.values())
        return [tensor for tensor in tensors if tensor is not None]


class Watcher(Visitor):
    """Notes the outside tensors that require a gradient. It runs on every operation, so it copies nothing.

    A tensor that a call makes is no outside one, even if the field keeps it as an attribute.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen = WeakTensors()
        self._made = WeakTensors()

    def __enter__(self) -> "Watcher":
        self._made = WeakTensors()
        return super().__enter__()

    def visit(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and tensor not in self._made:
            self.seen.add(tensor)
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for arg in args:
            if not isinstance(arg, Tensor):
                self.through(arg)
            elif arg.requires_grad:
                self.visit(arg)
        result = func(*args, **self.through(kwargs)) if kwargs else func(*args)
        if isinstance(result, Tensor):
            if result.requires_grad:
                self._made.add(result)
        elif isinstance(result, tuple | list):
            self._made.update(result)
        return result


class Swapper(Visitor):
    """Hands over a stand-in for each of `originals`.

    Args:
        former: For a tensor that the field reads now, what it read in that place during the solve.
    """

    def __init__(
        self, originals: Sequence[Tensor], stand_ins: Sequence[Tensor], former: Mapping[Tensor, Tensor]
    ) -> None:
        super().__init__()
        self._swaps = dict(zip(originals, stand_ins, strict=True))
        self._swaps |= {now: self._swaps.get(then, then) for now, then in former.items()}
        self._unused = set(stand_ins)
        self._met_a_stranger = False

    def visit(self, tensor: Tensor) -> Tensor:
        stand_in = self._swaps.get(tensor)
        if stand_in is None:
            self._met_a_stranger |= isinstance(tensor, nn.Parameter) and tensor.requires_grad
            return tensor
        self._unused.discard(stand_in)
        return stand_in

    def missed_some(self) -> bool:
        """Whether an unknown parameter was read while an original was not, as if in its place."""
        return self._met_a_stranger and bool(self._unused)


class NeedsAutograd(Exception):
    """The function differentiates inside, and counts on its caller to have autograd on."""


class Inspection(Visitor):
    """A close look at one call: what it reads from outside, in order, and what it writes into.

    References are weak until `settle`, so that temporaries which no torch function made die with the call.

    Args:
        copies: Whether to keep the value that each outside tensor without a gradient had before the call.

    Attributes:
        reads: Each tensor read, in order; None for one that the call made, or was given as t or y.
        versions: Of each outside tensor, before the call; and `values`, those copies.
    """

    def __init__(self, autograd_is_on: bool, copies: bool) -> None:
        super().__init__()
        self._autograd_is_on = autograd_is_on
        self._is_inferring = torch.is_inference_mode_enabled() and not autograd_is_on
        self._copies = copies
        self.made = WeakTensors()
        self._outside = WeakTensors()
        self._statistics = WeakTensors()
        self._reads: list[weakref.ref[Tensor] | None] = []
        self._before: list[tuple[weakref.ref[Tensor], int, Tensor | None]] = []
        self._nodes: list[tuple[weakref.ref[Tensor], Node]] = []
        self.functions: list[Any] = []
        self.reads: list[Tensor | None] = []
        self.versions: dict[Tensor, int] = {}
        self.values: dict[Tensor, Tensor] = {}

    def visit(self, tensor: Tensor) -> Tensor:
        is_known = tensor in self._outside
        if not is_known and tensor in self.made:
            self._reads.append(None)
            return tensor
        reference = weakref.ref(tensor)
        self._reads.append(reference)
        if not is_known:
            self._outside.add(tensor)
            with unobserved():
                copy = tensor.clone() if self._copies and _is_worth_a_copy(tensor) else None
                self._before.append((reference, version(tensor), copy))
                self._nodes += [(reference, tensor.grad_fn)] if tensor.grad_fn else []
        return tensor

    def overwritten(self) -> set[Node]:
        """The autograd nodes that outside tensors had before the call wrote into them."""
        return {node for reference, node in self._nodes if getattr(reference(), "grad_fn", node) is not node}

    def settle(self) -> None:
        """Fills in the attributes, once the call's result has let go of its graph."""
        self.reads = [None if reference is None else reference() for reference in self._reads]
        for reference, count, copy in self._before:
            tensor = reference()
            if tensor is not None:
                self.versions[tensor] = count
                if copy is not None:
                    self.values[tensor] = copy
        self._before = []
        self._nodes = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.functions.append(func)
        if func is torch.autograd.grad and not self._autograd_is_on:
            if not all(tensor.requires_grad for tensor in leaves_of(args[:2]) if isinstance(tensor, Tensor)):
                raise NeedsAutograd
        elif self._is_inferring and is_transformed():  # There, torch.func.grad gives zeros in PyTorch 2.11.
            raise NeedsAutograd
        elif getattr(func, "__name__", "") in ("batch_norm", "instance_norm"):
            # These update running statistics without counting a write, if not always to other values.
            tensors = [value for value in leaves_of((args, kwargs or {})) if isinstance(value, Tensor)]
            self._statistics.update(tensor for tensor in tensors[1:] if not tensor.requires_grad)
        result = super().__torch_function__(func, types, args, kwargs)
        self.made.update(result if isinstance(result, tuple | list) else [result])
        return result

    def writes(self) -> dict[Tensor, Tensor]:
        """The outside tensors that the call changed, each with its value before, as far as that is known."""
        return {
            tensor: self.values[tensor] if tensor in self.values else tensor.detach().clone()
            for tensor, before in self.versions.items()
            if version(tensor) != before or tensor in self._statistics or self.has_changed(tensor)
        }

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether it differs from its copy. A write through `.data` shows in no other way."""
        value = self.values.get(tensor)
        if value is None or value.equal(tensor):
            return False
        return value.shape != tensor.shape or not value.isclose(tensor.to(value), 0, 0, equal_nan=True).all()


def _is_worth_a_copy(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.requires_grad and not is_transformed()
    return is_plain and tensor.numel() <= _LARGEST_COPY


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
