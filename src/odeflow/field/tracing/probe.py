"""Watches one real call of a field: its torch functions, and the ATen operations that those do not show."""

from contextlib import nullcontext
from sys import gettrace, settrace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeflow.field.names import FIND_PIECE
from odeflow.field.tracing import idioms
from odeflow.field.tracing.frames import PAUSES_HOOK, script_of
from odeflow.field.tracing.graph import find
from odeflow.field.tracing.kinds import Kind, kind_of
from odeflow.field.tracing.numbers import Number
from odeflow.field.tracing.recorder import changes_own_tensor
from odeflow.field.tracing.refusal import Line, Refusal, user_frame, user_line
from odeflow.field.tracing.signature import Inputs, Recording, Signature, leaves_pytorch
from odeflow.field.tracing.spectral import SpectralNorms
from odeflow.field.watch import NeedsAutograd
from odeflow.torch_private.dispatch import (
    DispatchMode,
    depends_on_values,
    is_wrapped,
    is_wrapper,
    power_iteration,
    undispatched,
    with_memory,
    writes,
)
from odeflow.torch_private.transforms import unobserved, untransformed

_NO_KEYWORDS: dict[str, Any] = {}
_METADATA = Kind.METADATA
_PLAIN = Kind.PLAIN


class Retry(Exception):
    """The call is to be made again, now that more is known of the field."""


class Probe(Signature, TorchFunctionMode):
    """The mode under which the field runs, together with its `Tripwire`.

    Attributes:
        decisions: The outcome of each branch on t or y, and `branch` the line of the latest.
        counts: The tensors of its own that it adds a number to, with that number. The addition is left out.
        refusal: The first one, in case the field has caught it.
        is_inside: Whether a torch call is under way.
        reads_values: Whether a tensor's values have reached Python, or decided a shape or an error. Only a
            recording sees all of those.
    """

    def __init__(
        self, inputs: Inputs, recording: Recording | None, expects_autograd: bool, norms: SpectralNorms
    ) -> None:
        super().__init__(inputs, recording)
        self.decisions: list[Any] = []
        self.branch: Line | None = None
        self.counts: list[tuple[Tensor, float, Line | None]] = []
        self.refusal: Exception | None = None
        self.is_inside = False
        self.reads_values = False
        self._expects_autograd = expects_autograd
        self._norms = norms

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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, name = kind_of(func)
        kwargs = kwargs or _NO_KEYWORDS
        if kind is _METADATA:
            return func(*args, **kwargs)
        hook = gettrace() if PAUSES_HOOK else None
        try:
            if hook:
                settrace(None)
            if kind is Kind.SIGNAL:
                return self._signal(func, name, args)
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

    def _signal(self, func: Any, name: str, args: Any) -> Tensor:
        """It is one call of the graph, also inside a transform, as long as that has no hold on it."""
        tensors = list(find(args, Tensor))
        if any(map(is_wrapper, tensors)):
            raise Refusal("reads a signal under a transform", "Read it first, and pass its value in")
        if any(id(x) in self.varying for x in (tensors[:1] if name == FIND_PIECE else tensors[1:])):
            raise Refusal("makes a signal of t or y", "Make it before the solve")
        self.is_inside = True
        with untransformed():
            self._note(func, args, _NO_KEYWORDS)
            with undispatched():
                result = func(*args)
            if self._recording:
                self._recording.recorder.add_signal(name, func, args, result)
            self._bind(result)
        return result

    def _plain_call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """What `_call` comes to for most. A watched solve spends its time here."""
        if len(args) == 2 and type(args[1]) in (float, int) and not kwargs and name in idioms.BINARY:
            self.numbers.append(args[1])
            self._note(func, (args[0], type(args[1])), kwargs)
        else:
            self._note_call(func, name, args, kwargs)
        with undispatched():
            if self._has_number:
                result = idioms.with_tensors(func, name, args, kwargs)
            else:
                result = func(*args, **kwargs)
        self._bind(result, name)
        return result

    def _call(self, func: Any, kind: Kind, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if kind is Kind.READ:
            return self._read(func, name, args, kwargs)
        if kind is Kind.FROM_DATA and not idioms.holds_tensors(
            [args[name == "new_tensor" :], *kwargs.values()]
        ):
            return self._from_data(func, args, kwargs)
        if kind is Kind.INDEX:
            args = args[0], self._fixed_index(name, args), *args[2:]
        self._check(kind, name, args, kwargs)
        target = kwargs.get("out", args[0] if kind is Kind.WRITE or name == "__setitem__" else None)
        if target is not None and self._is_outside(target):
            return self._write_outside(name, target, args, kwargs)
        args, kwargs = self._note_call(func, name, args, kwargs)
        if kind is Kind.LIKE:  # Only its first argument gives it any values, and perhaps none does.
            valued = args[:1] if name.endswith(("_as", "to")) else [*args[1:], *kwargs.values()]
            self._varies = self._has_number or any(id(x) in self.varying for x in find(valued, Tensor))
        result = self._run(func, name, args, kwargs)
        self._bind(result, name)
        if self._varies and target is not None:
            self._spread(target)
        return result

    def _run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._recording:
            dense = [self._as_dense(x) for x in args]
            return idioms.with_tensors(func, name, dense, kwargs)
        is_rewritten = self._has_number or name in idioms.FROM_DATA
        with undispatched():
            return idioms.with_tensors(func, name, args, kwargs) if is_rewritten else func(*args, **kwargs)

    def _check(self, kind: Kind, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if kind is Kind.REFUSED and (
            name != "tensor_split" or idioms.holds_tensors([args[1:], *kwargs.values()])
        ):
            raise Refusal(f"calls {name}, which cannot be traced", "Leave it out, or use plain operations")
        if kind is Kind.NORM and _updates_statistics(args, kwargs):
            raise changes_own_tensor(name)
        is_untracked = kind is Kind.GRADIENT and not all(x.requires_grad for x in find(args[:2], Tensor))
        if is_untracked and not self._expects_autograd:
            self.give_up(NeedsAutograd())

    def _fixed_index(self, name: str, args: Any) -> Any:
        """The index, with an array for each tensor that decides a shape or a layout."""

        def fixed(part: Any) -> Any:
            if not isinstance(part, Tensor) or not part.ndim or id(part) in self.varying:
                return part
            if part.dtype != torch.bool and name == "__getitem__":  # The kernel looks that up as it runs.
                return part
            self.signature.append(self._describe(part))
            self.reads_values = True
            with undispatched():
                return part.numpy(force=True)

        if name == "__setitem__" and idioms.is_masked_fill(*args[1:]):
            return args[1]
        return tuple(map(fixed, args[1])) if type(args[1]) is tuple else fixed(args[1])

    def _write_outside(self, name: str, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_count = name in ("add_", "__iadd__") and type(args[-1]) in (int, float) and not kwargs
        if is_count and id(target) not in self._slots and not target.requires_grad:
            self.counts.append((target, args[-1], user_line()))
            return target
        iteration = power_iteration()
        if iteration is None:
            raise changes_own_tensor(name)
        with undispatched():
            self._norms.converge(iteration)
        return target

    def _from_data(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """The tensor is an input, so that other numbers need no other graph. An index is a constant."""
        with undispatched():
            tensor = func(*args, **kwargs)
        if not tensor.is_floating_point():
            self._note(func, args, kwargs)
            self._varies = False
            self._bind(tensor)
            return tensor
        self._note_data(tensor)
        return self._call(torch.clone, Kind.PLAIN, "clone", (tensor,), _NO_KEYWORDS)

    def _read(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that takes a tensor's values to Python."""
        self.reads_values = True
        self._note(func, args, kwargs)
        if not self._varies:
            return self._escape(func, name, args, kwargs)
        tensor = args[0]
        if name == "__float__":
            self.lose()
        if name not in ("item", "__bool__", "is_nonzero", "__int__", "__index__") or tensor.numel() != 1:
            raise leaves_pytorch(name)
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
            raise leaves_pytorch(name)
        with undispatched():
            return func(*args, **kwargs)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._recording:
            self.reads_values |= depends_on_values(func, args)
            return self._recording.recorder.__torch_dispatch__(func, (), args, kwargs)
        return func(*args, **kwargs)

    def dispatched(self, func: Any, args: Any, kwargs: dict[str, Any], is_part: bool) -> Any:
        """An ATen call: a part of a torch function, or else one from TorchScript, C++ or a transform."""
        func = with_memory(func)
        if is_part:
            return self._dispatch(func, args, kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            self._note_data(args[0])
        targets = [args[at] for at in writes(func) if at < len(args)]
        if self._is_outside(targets):
            raise changes_own_tensor(func.__name__)
        self._note(func, args, kwargs)
        result = self._dispatch(func, args, kwargs)
        if (
            not isinstance(result, bool | int) or torch.Tag.data_dependent_output in func.tags
        ):  # It is no size.
            self._bind(result, func.__name__)
        if self._varies:
            self._spread(targets)
        return result


def _updates_statistics(args: Any, kwargs: dict[str, Any]) -> bool:
    """Of a call of `batch_norm` or `instance_norm`, in either of its forms."""
    has_statistics = any(x is not None for x in (*args[1:3], kwargs.get("running_mean")))
    return has_statistics and kwargs.get("training", kwargs.get("use_input_stats", len(args) > 5 and args[5]))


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
