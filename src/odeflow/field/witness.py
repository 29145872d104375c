"""Watches calls of the field whose autograd graphs are to be kept."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from odeflow.field.watch import Visitor, Watcher
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import has_hooks

_CONTAINERS = frozenset({tuple, list, dict})


class Witness(Visitor):
    """Vouches that calls read nothing from outside but the `known` tensors, which a backward pass checks.

    Any other is passed on to the solve's `watcher`. It runs on every operation, so it goes by `id`, and holds
    a call's tensors until the call is over.

    Attributes:
        stand_ins: For each parameter that has hooks or a graph, the leaf that the field gets in its place.
    """

    def __init__(self, known: Iterable[Tensor], watcher: Watcher) -> None:
        super().__init__()
        self.known = list(known)
        self.has_met_a_stranger = False
        self.stand_ins = {x: x.detach().requires_grad_() for x in self.known if _needs_a_stand_in(x)}
        self._watcher = watcher
        self._swaps = {id(tensor): stand_in for tensor, stand_in in self.stand_ins.items()}
        self._outside = {id(x): x for x in (self.stand_ins.get(tensor, tensor) for tensor in self.known)}
        self._familiar = self._outside.copy()

    def expect(self, t: Tensor, y: Any) -> None:
        self.forget()
        self._familiar[id(t)] = t
        for leaf in leaves_of(y):
            self._familiar[id(leaf)] = leaf

    def forget(self) -> None:
        """Lets go of the last call's tensors."""
        self._familiar = self._outside.copy()

    def visit(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._familiar:
            return tensor
        if id(tensor) in self._swaps:
            return self._swaps[id(tensor)]
        self.has_met_a_stranger = True
        return self._watcher.visit(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        familiar = self._familiar
        for arg in args:
            if id(arg) not in familiar and (type(arg) in _CONTAINERS or isinstance(arg, Tensor)):
                args = self.through(args)
                break
        result = func(*args, **self.through(kwargs)) if kwargs else func(*args)
        if isinstance(result, tuple | list):
            familiar.update(zip(map(id, result), result, strict=True))
        else:
            familiar[id(result)] = result
        return result


def _needs_a_stand_in(tensor: Tensor) -> bool:
    return tensor.requires_grad and (not tensor.is_leaf or has_hooks(tensor))
