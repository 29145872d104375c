"""Views of the tensors that a field reads, at which a pass through its graph can stop."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.field.watch import Visitor
from odeflow.torch_private.transforms import has_hooks, is_since, next_node_number


def view_of(tensor: Tensor) -> Tensor:
    """The same values, with an autograd node of their own if they need a gradient."""
    if not tensor.requires_grad:
        return tensor
    with torch.enable_grad():
        return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()


class Views(Visitor):
    """Hands the field one view of each parameter, and of each tensor that was computed before the solve.

    Any other leaf is left as it is, since the field may have made it in order to differentiate by it.

    Args:
        earlier: Tensors that are known to be from before. A GPU's backward pass repeats a solve on a thread
            of its own, where their nodes' numbers say nothing.
    """

    def __init__(self, earlier: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._earlier = {id(tensor): tensor for tensor in earlier}
        self.of: dict[Tensor, Tensor] = {}
        self._by_id: dict[int, Tensor] = {}  # A tensor's own hash is a call into Python.
        self._first_node = next_node_number()
        self._call = 0
        self._only_call: dict[Tensor, int | None] = {}

    def __enter__(self) -> "Views":
        self._call += 1
        return super().__enter__()

    def visit(self, tensor: Tensor) -> Tensor:
        view = self._by_id.get(id(tensor))
        if view is not None:
            return view
        if not tensor.requires_grad:
            return tensor
        node = tensor.grad_fn
        if node is None and not (isinstance(tensor, nn.Parameter) or has_hooks(tensor)):
            if self._only_call.setdefault(tensor, self._call) != self._call:
                self._only_call[tensor] = None
        elif id(tensor) in self._earlier or not is_since(node, self._first_node):
            self.of[tensor] = self._by_id[id(tensor)] = view_of(tensor)
            return self.of[tensor]
        return tensor

    def is_local(self, leaf: Tensor) -> bool:
        """Whether only one call has read it."""
        return self._only_call.get(leaf) is not None


@contextmanager
def blocking(nodes: Iterable[Any]) -> Iterator[None]:
    """The backward passes inside let no gradient through those nodes."""
    with ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node.register_prehook(lambda gradients: (None,) * len(gradients)))
        yield
