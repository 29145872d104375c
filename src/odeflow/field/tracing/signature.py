"""The signature of one call of a field: every torch call that it made, and on what.

Two calls with equal signatures compute the same function of their inputs. So a kernel is found by making a
call, and can never be stale, whatever Python code led to those operations.
"""

import zlib
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.field.tracing import idioms
from odeflow.field.tracing.graph import find
from odeflow.field.tracing.numbers import Number
from odeflow.field.tracing.recorder import Recorder
from odeflow.field.tracing.refusal import Refusal
from odeflow.torch_private.dispatch import storage_of, undispatched

_LITERALS = (str, range, complex, torch.dtype, torch.device, torch.layout, torch.memory_format)
_LARGEST_DENSIFIED = 2**18
"""Entries. A sparse matrix up to this size is multiplied as a dense one."""


class Inputs:
    """The tensors from outside that the calls of one trace have read, each at a place of its own."""

    def __init__(self, others: "Inputs | None" = None) -> None:
        self.tensors: list[Tensor] = list(others.tensors) if others else []
        self.places: dict[int, int] = dict(others.places) if others else {}


def _densified(sparse: Tensor) -> Tensor:
    with undispatched():
        return sparse.to_dense()


class Recording(NamedTuple):
    """Where a call goes as a graph, and the places of the inputs that stand for some of its `numbers`."""

    recorder: Recorder
    number_places: dict[int, int]


def leaves_pytorch(name: str) -> Refusal:
    ways = {"__array__": "NumPy", "__repr__": "text", "__format__": "text"}
    return Refusal(
        f"takes values that depend on t or y out of PyTorch ({ways.get(name, name)})",
        "Use torch's functions on them, such as torch.searchsorted for a lookup",
    )


class Signature:
    """Takes notes on torch calls.

    Attributes:
        numbers: The plain numbers in the field's arithmetic. They are not part of `signature`.
        data: A checksum of each tensor that it made from Python's or NumPy's numbers.
        read: The tensors that it took from outside; `made`, all others.
        varying: The ids of those that depend on t or y.
    """

    def __init__(self, inputs: Inputs, recording: Recording | None) -> None:
        self.inputs = inputs
        self.signature: list[Any] = []
        self.numbers: list[float] = []
        self.data: list[int] = []
        self.read: list[Tensor] = []
        self.made: list[Tensor] = []
        self.varying: set[int] = set()
        self._recording = recording
        self._slots: dict[int, int] = {}
        # Of the arguments of the call that was noted last.
        self._varies = self._has_number = False

    @property
    def dtype(self) -> torch.dtype:
        """That of the state."""
        return self.made[1].dtype

    def begin(self, t: Tensor, leaves: Sequence[Tensor]) -> None:
        self._varies = True
        self._bind([t, *leaves])
        if self._recording:
            self._recording.recorder.begin(t, leaves)

    def end(self, outputs: Sequence[Tensor]) -> None:
        self.signature.append(self._describe(outputs))
        if self._recording:
            self._recording.recorder.end(outputs)

    def _describe(self, x: Any) -> Any:
        """An argument as a part of the signature. A tensor is its number among those of this call."""
        slot = self._slots.get(id(x))
        if slot is not None:
            self._varies |= id(x) in self.varying
            return slot
        kind = type(x)
        if kind is int or kind is type or kind is bool or x is None or x is ...:
            return (x,)
        if kind is nn.Parameter or isinstance(x, Tensor):
            return self._outside(x)
        if kind is Number:
            self._has_number = True
            return "number", x.is_int, self._describe(x.tensor)
        if isinstance(x, tuple | list):
            return (isinstance(x, tuple), *map(self._describe, x))
        if kind is slice:
            return slice, self._describe(x.start), self._describe(x.stop), self._describe(x.step)
        if isinstance(x, float | np.generic):
            return repr(x)
        if kind is np.ndarray:
            return x.dtype, x.shape, x.tobytes()
        if kind is torch.Generator:
            raise Refusal("draws from a generator of its own", "Draw the numbers before the solve")
        if not isinstance(x, _LITERALS):
            raise Refusal(f"passes a {kind.__name__} to PyTorch", "Pass tensors and numbers")
        return (x,)

    def _outside(self, x: Tensor) -> Any:
        is_dense = x.layout is torch.strided
        is_plain = type(x) is Tensor or type(x) is nn.Parameter
        if not is_plain or not (is_dense or (x.numel() <= _LARGEST_DENSIFIED and not x.requires_grad)):
            remedy = "Use plain dense tensors; for a graph, an index of its edges and index_add"
            raise Refusal("reads a subclass of Tensor, or a sparse one that is large or learned", remedy)
        place = self.inputs.places.setdefault(id(x), len(self.inputs.tensors))
        if place == len(self.inputs.tensors):
            self.inputs.tensors.append(x if is_dense else _densified(x))
        self.read.append(x)
        self._slots[id(x)] = ~place
        tensor = self.inputs.tensors[place]
        if self._recording:
            self._recording.recorder.declare(tensor, place)
        return place, x.shape, x.dtype, x.requires_grad, tensor.stride(), x.is_cpu

    def _bind(self, result: Any, name: str = "") -> None:
        if type(result) is Tensor or isinstance(result, Tensor):
            self.signature += result.shape, result.dtype
            identity = id(result)
            if identity not in self._slots:
                self._slots[identity] = len(self.made)
                self.made.append(result)
                if self._varies:
                    self.varying.add(identity)
        elif isinstance(result, tuple | list):
            for member in result:
                self._bind(member, name)
        elif self._varies and result is not None and result is not NotImplemented:
            raise leaves_pytorch(name)

    def _note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._varies = self._has_number = False
        keywords = (tuple(kwargs), *map(self._describe, kwargs.values())) if kwargs else None
        self.signature += func, torch.is_grad_enabled(), keywords, *map(self._describe, args), None

    def _note_call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Returns the arguments to use: in a recording, some numbers are inputs of the graph."""
        places = idioms.operands(name, args, kwargs) if name in idioms.ARITHMETIC else None
        if not places:
            self._note(func, args, kwargs)
            return args, kwargs
        shown: Any = list(args), dict(kwargs)
        used: Any = list(args), dict(kwargs)
        for place in places:
            part = isinstance(place, str)
            number = shown[part][place]
            shown[part][place] = type(number)
            if self._recording and len(self.numbers) in self._recording.number_places:
                used[part][place] = self._as_input(number, self._recording)
            self.numbers.append(number)
        self._note(func, *shown)
        return used

    def _as_input(self, number: float, recording: Recording) -> Number:
        with undispatched():
            tensor = torch.tensor(number, dtype=torch.float64, device="cpu")
        recording.recorder.declare(tensor, recording.number_places[len(self.numbers)], is_number=True)
        return Number(tensor, isinstance(number, int))

    def _as_dense(self, x: Any) -> Any:
        is_sparse = isinstance(x, Tensor) and x.layout is not torch.strided and id(x) in self.inputs.places
        return self.inputs.tensors[self.inputs.places[id(x)]] if is_sparse else x

    def _is_outside(self, target: Any) -> bool:
        """Whether it shares its memory with a tensor that the call did not make."""
        if not isinstance(target, Tensor):
            return any(map(self._is_outside, target))
        storage = storage_of(target)
        is_strided = (x for x in self.read if x.layout is torch.strided)
        return id(target) not in self._slots or any(storage_of(x) == storage for x in is_strided)

    def _spread(self, target: Any) -> None:
        """Every view of a tensor varies, once something that does is written into it."""
        storages = {storage_of(x) for x in find(target, Tensor) if id(x) not in self.varying}
        self.varying.update(id(x) for x in self.made if storages and storage_of(x) in storages)

    def _note_data(self, tensor: Tensor) -> None:
        with undispatched():
            self.data.append(zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data))

    def entries(self) -> int:
        """How many it has computed from t and y."""
        return sum(tensor.numel() for tensor in self.made if id(tensor) in self.varying)

    def reads(self, identities: Container[int]) -> bool:
        """Whether it took one of the tensors of those ids from outside."""
        return any(id(tensor) in identities for tensor in self.read)
