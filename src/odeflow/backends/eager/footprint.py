"""How much memory the autograd graph of a step holds."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Number

import torch
from torch import Tensor
from torch.autograd.graph import Node, disable_saved_tensors_hooks, saved_tensors_hooks

from odeflow.field.recognition import changed_in_place
from odeflow.field.watch import upstream
from odeflow.torch_private.transforms import is_opaque, next_node_number, unobserved, version

_NODE_BYTES = 1024
"""About what a node takes by itself. For a small state, that is most of a graph."""

_MEASURE_EVERY = 16
"""Steps. Those with as many nodes have as many bytes, unless the field's shapes depend on y."""

_SMALL = Number | str | torch.Size | torch.dtype | None


def saving_is_hooked() -> bool:
    """Whether the caller decides what autograd saves, as inside `torch.utils.checkpoint`."""
    try:
        with disable_saved_tensors_hooks("The caller has hooks."):
            return False
    except RuntimeError:
        return True


class Footprints:
    """Weighs one step after another. Hooks are slow, so most are taken to be like the last that had them.

    Args:
        outside: Tensors that live on whether or not a graph holds them.
    """

    def __init__(self, outside: Iterable[Tensor]) -> None:
        self._shared = {_holder(tensor) for tensor in outside}
        self._saved: dict[object, int] = {}
        self._nodes = self._measured_nodes = self._unmeasured = 0
        self._bytes_per_node = 0.0
        self.settle()

    def begin(self) -> None:
        """Begins a step."""
        self._saved.clear()
        self._nodes = 0
        self.settle()

    def settle(self) -> None:
        """What has been made so far serves every attempt of the step."""
        self._settled = self._saved.copy(), self._nodes

    def retry(self) -> None:
        """Forgets the attempt before, if there was one."""
        saved, self._nodes = self._settled
        self._saved = saved.copy()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around each part of a step."""
        first = next_node_number()
        with nullcontext() if self._unmeasured else saved_tensors_hooks(self._packed, _unpacked):
            yield
        self._nodes += next_node_number() - first

    def total(self, outputs: Iterable[Tensor]) -> float:
        """The bytes of what has been made, which ends in `outputs`. Infinity if some may be hidden."""
        nodes = max(self._nodes, 1)
        if self._unmeasured:
            self._unmeasured = self._unmeasured - 1 if nodes <= self._measured_nodes else 0
        elif any(map(_may_hide_memory, upstream(outputs, ()))):
            return math.inf
        else:
            saved = sum(self._saved.values())
            self._bytes_per_node = _NODE_BYTES + saved / nodes
            self._measured_nodes = nodes
            self._unmeasured = _MEASURE_EVERY - 1
        self.begin()
        return self._bytes_per_node * nodes

    def _packed(self, tensor: Tensor) -> tuple[Tensor, int]:
        with unobserved():
            holder = _holder(tensor)
            if holder not in self._shared:
                self._saved[holder] = _sparse_bytes(holder) if isinstance(holder, Tensor) else holder.nbytes()
            return tensor.detach(), version(tensor)


def _holder(tensor: Tensor) -> Tensor | torch.UntypedStorage:
    """What its views share."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _unpacked(packed: tuple[Tensor, int]) -> Tensor:
    """Under hooks, autograd leaves this check to them."""
    tensor, then = packed
    if version(tensor) != then:
        raise changed_in_place(tensor)
    return tensor


def _may_hide_memory(node: Node) -> bool:
    """A custom function can keep anything, as a solve inside the field does."""
    attributes = getattr(node, "__dict__", {})
    return is_opaque(node) or not all(isinstance(value, _SMALL) for value in attributes.values())


def _sparse_bytes(tensor: Tensor) -> int:
    """At most: an index of 64 bits for each dimension of each value."""
    values = (tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()).values()
    return values.numel() * (values.element_size() + 8 * tensor.ndim)
