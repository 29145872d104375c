"""Follows t and y through a call of the field, to learn where it is not smooth."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeflow.field.names import READ_SIGNAL, SWITCHES, is_kink, name_of
from odeflow.field.roots import is_root
from odeflow.field.watch import WeakTensors
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import is_transformed

_READS = {"bool", "item", "float", "int", "index"}
_PLAIN = {"get", "to", "type_as", "view", "reshape", "expand", "repeat", "unsqueeze", "clone", "cat", "stack"}
_PLAIN |= {"mul", "rmul", "add", "radd", "sub", "rsub", "neg", "truediv", "double", "dim", "size", "setitem"}
_PLAIN |= {READ_SIGNAL}
"""These give t no shape that a step could miss."""


class Source(IntEnum):
    """The most that a tensor depends on."""

    NOTHING = 0
    TIME = 1
    LEARNED_TIME = 2  # on t, and on a tensor that needs a gradient
    STATE = 3


class Sources:
    """What each tensor of one call depends on."""

    def __init__(self, t: Tensor, leaves: Iterable[Tensor]) -> None:
        self._time = WeakTensors()
        self._learned = WeakTensors()
        self.state = WeakTensors()
        self._time.add(t)
        self.state.update(leaves)

    def follow(self, name: str, args: Any, kwargs: Any, result: Any) -> Source:
        """Takes in a torch call, and says what its result depends on."""
        # These take only a shape or a type from one of their arguments.
        is_like = name.endswith("_like") or name.startswith("new_")
        read = args[:1] if name == "to" or name.endswith("_as") else args[is_like:]
        tensors = [x for x in leaves_of([read, kwargs or {}]) if isinstance(x, Tensor)]
        made = args[:1] if name == "setitem" else result if isinstance(result, tuple | list) else [result]
        if any(x in self.state for x in tensors):
            self.state.update(made)
            return Source.STATE
        is_learned = any(x in self._learned or (x not in self._time and _may_be_learned(x)) for x in tensors)
        if is_learned:
            self._learned.update(made)
        if not any(x in self._time for x in tensors):
            return Source.NOTHING
        self._time.update(made)
        return Source.LEARNED_TIME if is_learned else Source.TIME


def _may_be_learned(tensor: Tensor) -> bool:
    return tensor.requires_grad or is_transformed()


class Survey(TorchFunctionMode):
    """What the first call shows. Where it branches on t or y, later ones may do anything.

    Attributes:
        branches: Whether Python reads a value that depends on t or y.
        has_kinks: Whether y passes through a function that is not smooth.
        has_roots: Whether a fractional power may be taken.
        switches: The most that the argument of a function that jumps may depend on.
        shapes_time: Whether t alone passes through anything that could make a switch or a bump of it.
        accumulators: What the call has added to in place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_kinks = self.has_roots = self.shapes_time = self.branches = False
        self.switches = Source.NOTHING
        self.accumulators = WeakTensors()

    def of(self, t: Tensor, leaves: Iterable[Tensor]) -> "Survey":
        """Ready for a call with those arguments."""
        self.sources = Sources(t, leaves)
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = name_of(func)
        source = self.sources.follow(name, args, kwargs, result)
        branches = bool(source) and name in _READS and not isinstance(result, Tensor)
        self.has_kinks |= source is Source.STATE and is_kink(name)
        self.branches |= branches
        self.has_roots |= branches or (bool(args) and is_root(name, args, kwargs))
        self.shapes_time |= source in (Source.TIME, Source.LEARNED_TIME) and name not in _PLAIN
        if branches or name in SWITCHES:
            self.switches = max(self.switches, Source.STATE if branches else source)
        if name in ("add", "iadd") and args and result is args[0]:
            self.accumulators.add(result)
        return result
