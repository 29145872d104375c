"""Puts each call of a field under a torch function mode."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from odeflow.problem.tree import Tree, leaves_of
from odeflow.torch_private.switches import uncompiled


def under(
    mode_for: Callable[[Tensor, list[Tensor]], AbstractContextManager[Any]], field: Callable[..., Tree]
) -> Callable[..., Tree]:
    """The field inside a torch function mode, which is made for each call from its t and y."""

    def inside(t: Tensor, y: Tree, *args: Any) -> Tree:
        with uncompiled(), mode_for(t, leaves_of(y)):
            return field(t, y, *args)

    return inside
