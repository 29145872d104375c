"""What autograd's graph of a field's first calls shows, and no torch function mode can."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from odeflow.field.watch import WeakTensors, upstream
from odeflow.problem.errors import GradientError
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.torch_private.transforms import node_number


class Carryover:
    """Finds the leaves that TorchScript or a C++ extension read, and what one call leaves to the next.

    Args:
        follows_y: Whether y0 needs a gradient, so that it matters if the field keeps a function of y.

    Attributes:
        keeps_a_value: Whether a call's result depends on a tensor that the call before it computed.
    """

    def __init__(self, follows_y: bool) -> None:
        self.keeps_a_value = self._keeps_y = False
        self._follows_y = follows_y
        self._first_y = WeakTensors()
        self._earlier_nodes = range(0)

    def marking(self, copy_y: Callable[[], Tree]) -> Callable[[], Tree]:
        """For the first call, gives a y that can be recognised in the graph of the next."""

        @torch.enable_grad()
        def marked() -> Tree:
            y = copy_y()
            leaves = [leaf.detach().requires_grad_() for leaf in leaves_of(y)]
            self._first_y.update(leaves)
            return rebuild(y, [leaf.clone() for leaf in leaves])

        return marked if self._follows_y else copy_y

    def follow(self, result: Tree, seen: WeakTensors, own_nodes: range, overwritten: set[Node]) -> None:
        """Adds to `seen` the leaves behind the result of a call.

        Args:
            own_nodes: The numbers of the nodes that the call made.
            overwritten: The past of the buffers that it reused, which stays in the graph but has no effect.
        """
        outputs = [leaf for leaf in leaves_of(result) if isinstance(leaf, Tensor)]
        recent = range((self._earlier_nodes or own_nodes).start, own_nodes.stop)
        outside = {tensor.grad_fn for tensor in seen.alive() if node_number(tensor.grad_fn) not in recent}
        for node in upstream(outputs, outside | overwritten):
            self.keeps_a_value |= node_number(node) in self._earlier_nodes and node not in overwritten
            leaf = getattr(node, "variable", None)
            if leaf is None:
                continue
            if leaf not in self._first_y:
                seen.add(leaf)
            elif self._earlier_nodes:
                self._keeps_y = True
        self._earlier_nodes = own_nodes

    @property
    def has_any(self) -> bool:
        """Whether one call leaves a tensor to the next."""
        return self.keeps_a_value or self._keeps_y

    def check(self) -> None:
        """Raises if a gradient would miss a path from one call into another."""
        if self._keeps_y:
            raise GradientError(
                "The field keeps a tensor that it computed from y, and uses it in later calls. Only plain "
                'autograd can follow that. Compute it before the solve, or use gradient="backprop".'
            )
