"""One real call of a field, and its signature: every torch call that it made, and on what.

Two calls with equal signatures compute the same function of their inputs. So a kernel is found by making a
call, and can never be stale, whatever Python code led to those operations.
"""

import zlib
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from sys import gettrace, settrace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from odeflow.field.tracing import idioms
from odeflow.field.tracing.frames import PAUSES_HOOK, script_of
from odeflow.field.tracing.graph import find
from odeflow.field.tracing.kinds import Kind, kind_of
from odeflow.field.tracing.numbers import Number
from odeflow.field.tracing.recorder import Recorder, changes_own_tensor
from odeflow.field.tracing.refusal import Line, Refusal, user_frame, user_line
from odeflow.field.watch import NeedsAutograd
from odeflow.torch_private.dispatch import (
    DispatchMode,
    in_power_iteration,
    is_wrapped,
    storage_of,
    undispatched,
    with_memory,
    writes,
)
from odeflow.torch_private.transforms import unobserved

_LITERALS = (str, range, complex, torch.dtype, torch.device, torch.layout, torch.memory_format)
_LARGEST_DENSIFIED = 2**18
"""Entries. A sparse matrix up to this size is multiplied as a dense one."""

_NO_KEYWORDS: dict[str, Any] = {}
_METADATA = Kind.METADATA
_PLAIN = Kind.PLAIN


class Retry(Exception):
    """The call is to be made again, now that more is known of the field."""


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


class Probe(TorchFunctionMode):
    """Watches one call.

    Attributes:
        numbers: The plain numbers in its arithmetic. They are not part of the signature.
        data: A checksum of each tensor that it made from Python's or NumPy's numbers.
        decisions: The outcome of each branch on t or y.
        counts: The tensors of its own that it adds a number to, with that number. The addition is left out.
        iterated: The singular vectors that a spectral norm has updated, with their values before.
        branch: The line of the latest of those.
        refusal: The first one, in case the field has caught it.
    """

    def __init__(self, inputs: Inputs, recording: Recording | None, expects_autograd: bool) -> None:
        self.inputs = inputs
        self.signature: list[Any] = []
        self.numbers: list[float] = []
        self.data: list[int] = []
        self.decisions: list[Any] = []
        self.branch: Line | None = None
        self.counts: list[tuple[Tensor, float, Line | None]] = []
        self.iterated: list[tuple[Tensor, Tensor]] = []
        self.refusal: Exception | None = None
        self.read: list[Tensor] = []
        self.made: list[Tensor] = []
        self.varying: set[int] = set()
        self._recording = recording
        self._expects_autograd = expects_autograd
        self._slots: dict[int, int] = {}
        self._varies = self._has_number = self.is_inside = False

    def begin(self, t: Tensor, leaves: Sequence[Tensor]) -> None:
        self._varies = True
        self._bind([t, *leaves])
        if self._recording:
            self._recording.recorder.begin(t, leaves)

    def end(self, outputs: Sequence[Tensor]) -> None:
        self.signature.append(self._describe(outputs))
        if self._recording:
            self._recording.recorder.end(outputs)

    def refuse(self, cause: str, remedy: str) -> NoReturn:
        self.give_up(Refusal(cause, remedy))

    def give_up(self, error: Exception) -> NoReturn:
        if isinstance(error, Refusal):
            error.line = error.line or user_line()
        self.refusal = self.refusal or error
        raise error

    def number(self, tensor: Tensor) -> Number | None:
        if id(tensor) not in self.varying or tensor.numel() != 1:
            return None
        return Number(tensor.detach().reshape(()).double(), not tensor.is_floating_point())

    def lose(self) -> NoReturn:
        self._retry_with_substitutes()
        self.refuse(
            "hands a Python number that depends on t or y to code that cannot be traced",
            "Use torch's functions on the tensor, or those of math",
        )

    def _retry_with_substitutes(self) -> None:
        frame = user_frame()
        script = frame and script_of(frame)
        if script and not script.converts:
            script.converts = True
            self.give_up(Retry())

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
            self.refuse("draws from a generator of its own", "Draw the numbers before the solve")
        if not isinstance(x, _LITERALS):
            self.refuse(f"passes a {kind.__name__} to PyTorch", "Pass tensors and numbers")
        return (x,)

    def _outside(self, x: Tensor) -> Any:
        is_dense = x.layout is torch.strided
        is_plain = type(x) is Tensor or type(x) is nn.Parameter
        if not is_plain or not (is_dense or (x.numel() <= _LARGEST_DENSIFIED and not x.requires_grad)):
            remedy = "Use plain dense tensors; for a graph, an index of its edges and index_add"
            self.refuse("reads a subclass of Tensor, or a sparse one that is large or learned", remedy)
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
            self._refuse_reading(name)

    def _note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._varies = self._has_number = False
        keywords = (tuple(kwargs), *map(self._describe, kwargs.values())) if kwargs else None
        self.signature += func, torch.is_grad_enabled(), keywords, *map(self._describe, args), None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, name = kind_of(func)
        kwargs = kwargs or _NO_KEYWORDS
        if kind is _METADATA:
            return func(*args, **kwargs)
        hook = gettrace() if PAUSES_HOOK else None
        try:
            if hook:
                settrace(None)
            if is_wrapped(args):  # The tripwire sees the tensors inside, so it takes the notes.
                return self._escape(func, name, args, kwargs) if kind is Kind.READ else func(*args, **kwargs)
            self.is_inside = True
            if kind is _PLAIN and not (self._recording or "out" in kwargs):
                return self._plain_call(func, name, args, kwargs)
            return self._call(func, kind, name, args, kwargs)
        except Refusal as refusal:
            self.give_up(refusal)
        finally:
            self.is_inside = False
            if hook:
                settrace(hook)

    def _plain_call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """What `_call` comes to for most. Every warm solve spends its time here."""
        if len(args) == 2 and type(args[1]) in (float, int) and not kwargs and name in idioms.BINARY:
            self.numbers.append(args[1])
            self._note(func, (args[0], type(args[1])), kwargs)
        else:
            self._note_call(func, name, args, kwargs)
        with undispatched():
            result = (
                idioms.with_tensors(func, name, args, kwargs) if self._has_number else func(*args, **kwargs)
            )
        self._bind(result, name)
        return result

    def _call(self, func: Any, kind: Kind, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if kind is not Kind.PLAIN or kwargs:
            if kind is Kind.READ:
                return self._read(func, name, args, kwargs)
            if kind is Kind.FROM_DATA and not any(True for _ in find(args[-1:], Tensor | Number)):
                return self._from_data(func, args, kwargs)
            self._check(kind, name, args, kwargs)
        target = kwargs.get("out", args[0] if kind is Kind.WRITE else None)
        if target is not None and self._is_outside(target):
            return self._write_outside(func, name, target, args, kwargs)
        args, kwargs = self._note_call(func, name, args, kwargs)
        if kind is Kind.LIKE:  # Only its first argument gives it any values, and perhaps none does.
            valued = args[:1] if name.endswith(("_as", "to")) else [*args[1:], *kwargs.values()]
            self._varies = self._has_number or any(id(x) in self.varying for x in find(valued, Tensor))
        result = self._run(func, name, args, kwargs)
        self._bind(result, name)
        if self._varies and target is not None:
            self._spread(target)
        return result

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

    def _run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._recording:
            dense = [self._as_dense(x) for x in args]
            return idioms.with_tensors(func, name, dense, kwargs)
        is_rewritten = self._has_number or name in idioms.FROM_DATA
        with undispatched():
            return idioms.with_tensors(func, name, args, kwargs) if is_rewritten else func(*args, **kwargs)

    def _as_dense(self, x: Any) -> Any:
        is_sparse = isinstance(x, Tensor) and x.layout is not torch.strided and id(x) in self.inputs.places
        return self.inputs.tensors[self.inputs.places[id(x)]] if is_sparse else x

    def _check(self, kind: Kind, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if kind is Kind.REFUSED:
            self.refuse(f"calls {name}, which cannot be traced", "Leave it out, or use plain operations")
        if kind is Kind.NORM and any(x is not None for x in args[1:3]):
            if kwargs.get("training", kwargs.get("use_input_stats", len(args) > 5 and args[5])):
                raise changes_own_tensor(name)
        elif kind is Kind.GRADIENT and not self._expects_autograd:
            if not all(tensor.requires_grad for tensor in find(args[:2], Tensor)):
                self.give_up(NeedsAutograd())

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

    def _write_outside(self, func: Any, name: str, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_count = name in ("add_", "__iadd__") and type(args[-1]) in (int, float) and not kwargs
        if is_count and id(target) not in self._slots and not target.requires_grad:
            self.counts.append((target, args[-1], user_line()))
            return target
        if not in_power_iteration():
            raise changes_own_tensor(name)
        with undispatched():
            self.iterated.append((target, target.clone()))
            return func(*args, **kwargs)

    def _from_data(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """The tensor is an input, so that other numbers need no other graph. An index is a constant."""
        with undispatched():
            tensor = func(*args, **kwargs)
        if not tensor.is_floating_point():
            self._note(func, args, kwargs)
            self._varies = False
            self._bind(tensor)
            return tensor
        self.note_data(tensor)
        return self._call(torch.clone, Kind.PLAIN, "clone", (tensor,), _NO_KEYWORDS)

    def note_data(self, tensor: Tensor) -> None:
        with undispatched():
            self.data.append(zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy()))

    def _read(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that takes a tensor's values to Python."""
        self._note(func, args, kwargs)
        if not self._varies:
            return self._escape(func, name, args, kwargs)
        tensor = args[0]
        if name == "__float__":
            self.lose()
        if name not in ("item", "__bool__", "is_nonzero", "__int__", "__index__") or tensor.numel() != 1:
            self._refuse_reading(name)
        if name == "__int__":
            self._retry_with_substitutes()
        with nullcontext() if self._recording else undispatched():
            if name == "item" and tensor.dtype != torch.bool:
                number = self.number(tensor)
                assert number is not None
                self._bind(number.tensor)
                return number
            return self._decide(func, tensor.detach())

    def _decide(self, func: Any, tensor: Tensor) -> Any:
        with undispatched():
            outcome = func(tensor)
        self.decisions.append(outcome)
        self.branch = user_line()
        self.signature.append((outcome,))
        if self._recording and isinstance(outcome, bool):
            self._recording.recorder.guard(tensor.bool(), outcome)
        elif self._recording:
            whole = tensor.trunc() if tensor.is_floating_point() else tensor
            self._recording.recorder.guard(whole == outcome, True)
        return outcome

    def _escape(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_wrapped(args):
            self._refuse_reading(name)
        with undispatched():
            return func(*args, **kwargs)

    def _refuse_reading(self, name: str) -> NoReturn:
        ways = {"__array__": "NumPy", "__repr__": "text", "__format__": "text"}
        self.refuse(
            f"takes values that depend on t or y out of PyTorch ({ways.get(name, name)})",
            "Use torch's functions on them, such as torch.searchsorted for a lookup",
        )

    def dispatched(self, func: Any, args: Any, kwargs: dict[str, Any], is_part: bool) -> Any:
        """An ATen call: a part of a torch function, or else one from TorchScript, C++ or a transform."""
        func = with_memory(func)
        run: Callable[[], Any] = lambda: func(*args, **kwargs)  # noqa: E731
        if self._recording:
            recorder = self._recording.recorder
            run = lambda: recorder.__torch_dispatch__(func, (), args, kwargs)  # noqa: E731
        if is_part:
            return run()
        if func is torch.ops.aten.lift_fresh.default:
            self.note_data(args[0])
        targets = [args[at] for at in writes(func) if at < len(args)]
        if self._is_outside(targets):
            raise changes_own_tensor(func.__name__)
        self._note(func, args, kwargs)
        result = run()
        self._bind(result, func.__name__)
        if self._varies:
            self._spread(targets)
        return result

    def entries(self) -> int:
        """How many it has computed from t and y."""
        return sum(tensor.numel() for tensor in self.made if id(tensor) in self.varying)

    def reads(self, identities: Container[int]) -> bool:
        """Whether it took one of the tensors of those ids from outside."""
        return any(id(tensor) in identities for tensor in self.read)


class Tripwire(DispatchMode):
    """Sees the operations that no torch function shows."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_inside = self.probe.is_inside
        self.probe.is_inside = True
        try:
            with unobserved():
                return self.probe.dispatched(func, args, kwargs or _NO_KEYWORDS, was_inside)
        except Refusal as refusal:
            self.probe.give_up(refusal)
        finally:
            self.probe.is_inside = was_inside
