"""Records calls of a field as an `AtenGraph`.

In-place operations become reads and writes of a flat copy of the storage. Whether a gradient flows through
each use of a value is taken from autograd itself, so `detach` and `no_grad` mean what they mean in eager.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from odeflow.field.tracing.graph import AtenGraph, Call, Guard, Path, Use, Value, find, replace
from odeflow.field.tracing.refusal import Line, Refusal, user_line
from odeflow.torch_private.dispatch import DispatchMode, draws, storage_of, with_memory, writes

Simplifier: TypeAlias = Callable[[Any, str], Callable[..., Any] | None]
"""From an operator and its name to a function that computes it from simpler ones, if it is to be replaced."""

FILLS = {"scalar_tensor", "empty_strided", "new_empty_strided"} | {
    form.format(level) for level in ("zeros", "ones", "full", "empty") for form in ("{}", "{}_like", "new_{}")
}


@dataclass(eq=False)
class _Storage:
    owner: Use
    geometry: tuple[Any, ...]
    is_input: bool
    content: int | None = None


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _read(geometry: tuple[Any, ...], content: Tensor) -> Tensor:
    return content.as_strided(*geometry)


def _write(geometry: tuple[Any, ...], content: Tensor, new: Tensor) -> Tensor:
    content = content.clone()
    content.as_strided(*geometry).copy_(new)
    return content


def changes_own_tensor(name: str) -> Refusal:
    return Refusal(
        f"changes a tensor of its own in place ({name})",
        "Write into a new tensor, or make the change outside the solve; for BatchNorm, call eval()",
    )


def draws_random_numbers(line: Line | None = None) -> Refusal:
    return Refusal(
        "draws random numbers at every call",
        "Draw them once, before the solve or in its first call; for dropout, call eval()",
        line,
    )


class Recorder(DispatchMode):
    """Adds a path to its `graph` for each call between `begin` and `end`."""

    def __init__(self, simplifier: Simplifier | None) -> None:
        self.simplifier = simplifier
        self.graph = AtenGraph()
        self.values = self.graph.values
        self.places: dict[int, int] = {}
        self.origin: str | None = None
        self.open: list[Any] = []

    def begin(self, t: Tensor, leaves: Sequence[Tensor]) -> None:
        # For each tensor: its value, and its storage's content at that time.
        self.seen: dict[Tensor, tuple[int, int | None]] = {}
        self.storages: dict[int, _Storage] = {}
        # Tensors through which a gradient flows although they have no node of autograd's.
        self.inner: set[Tensor] = set()
        self.tracked: set[Tensor] = set()
        self.guards: list[Guard] = []
        for index, tensor in enumerate([t, *leaves]):
            if index == len(self.values):
                self.values.append(Value(tuple(tensor.shape), tensor.dtype, varies=True))
            self._bind(tensor, index)

    def end(self, outputs: Sequence[Tensor]) -> None:
        self.graph.paths.append(Path(self.guards, [self.use(output) for output in outputs]))

    def declare(self, tensor: Tensor, place: int, is_number: bool = False) -> None:
        """Makes a tensor from outside the input at that place."""
        is_active = tensor.requires_grad
        if place not in self.places:
            self.places[place] = len(self.values)
            details: dict[str, Any] = {"place": place, "is_active": is_active, "is_number": is_number}
            self.values.append(Value(tuple(tensor.shape), tensor.dtype, **details))
        self._bind(tensor, self.places[place], is_input=True)
        self.tracked.update([tensor] * is_active)

    def guard(self, condition: Tensor, outcome: bool) -> None:
        self.guards.append(Guard(Use(self.use(condition).value, False), outcome))

    def add_signal(self, name: str, function: Any, args: Sequence[Any], result: Tensor) -> None:
        """A call of signals/reading.py, as a whole."""
        (value,) = self._add(name, function, replace(args, Tensor, self.use), {}, [result])
        self._bind(result, value)

    def _bind(self, tensor: Tensor, value: int, is_input: bool = False) -> None:
        fresh = _Storage(Use(value), _geometry(tensor), is_input)
        self.seen[tensor] = value, self.storages.setdefault(storage_of(tensor), fresh).content

    def _add(self, name: str, function: Any, args: Any, kwargs: Any, results: Sequence[Tensor]) -> list[int]:
        call = Call(name, self.origin or name, function, args, kwargs, user_line())
        return self.graph.add(call, [(result.shape, result.dtype) for result in results])

    def use(self, tensor: Tensor) -> Use:
        if tensor not in self.seen:
            self._bind(tensor, self._add("constant", torch.clone, [tensor.clone()], {}, [tensor])[0])
        value, content = self.seen[tensor]
        current = self.storages[storage_of(tensor)].content
        if current is not None and content != current:
            (value,) = self._add("read", partial(_read, _geometry(tensor)), [Use(current)], {}, [tensor])
            self._bind(tensor, value)
        if tensor.grad_fn is not None:
            self._revive(value)
        return Use(value, tensor.grad_fn is not None or tensor in self.inner or tensor in self.tracked)

    def _revive(self, value: int) -> None:
        """Opens the way to a value that autograd tracks although it seemed to track none of its sources.

        They were then made inside one of PyTorch's kernels, as when forward mode adds a zero tangent.
        """
        call = self.values[value].call
        if call and not any(use.live for use in call.uses()):
            call.args = replace(call.args, Use, lambda use: Use(use.value))
            for use in call.uses():
                self._revive(use.value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = with_memory(func)
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if func.namespace != "aten":  # Another library's operator may have the same name and other arguments.
            name = f"{func.namespace}::{name}"
        if draws(func, args, kwargs):
            raise draws_random_numbers()
        if torch.Tag.data_dependent_output in func.tags:
            self._check_constant(args)
        if writes(func):
            return self._mutate(func, name, args, kwargs)
        return self._call(func, name, args, kwargs)

    def _check_constant(self, args: Any) -> None:
        """A number that PyTorch reads from these stays in the graph as it is now."""
        if not all(self.values[self.use(tensor).value].pure for tensor in find(args, Tensor)):
            raise Refusal(
                "passes a tensor where PyTorch takes a Python number",
                "Use an operation that takes a tensor there, or pass the number",
            )

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        uses = replace(args, Tensor, self.use)
        keywords = {key: replace(value, Tensor, self.use) for key, value in kwargs.items()}
        varies = any(self.values[use.value].varies for use in find([uses, [*keywords.values()]], Use))
        # PyTorch's `copy` has no derivative, so it cannot be hoisted out of the kernel either.
        if self.simplifier and (varies or name == "copy") and name not in FILLS and func not in self.open:
            result = self._decompose(func, name, args, kwargs)
            if result is not NotImplemented:
                # Autograd calls its mean and scale constants, and makes up for it in the second derivative.
                self.tracked.update(result[1:] if name in ("native_layer_norm", "native_batch_norm") else ())
                return result
        result = func(*args, **kwargs)
        tensors = list(find(result, Tensor))
        if name in FILLS:
            is_blank = "empty" in name or "zero" in name or not result.numel()
            level = 0 if is_blank else result.flatten()[0].item()
            func = partial(torch.full, result.shape, level, dtype=result.dtype, device=result.device)
            uses = []
            keywords = {}
        elif name == "detach":
            # Autograd also calls it to save a tensor. The uses say where gradients really stop.
            func = torch.ops.aten.alias.default
        tracked = self.origin and name != "detach" and any(use.live for use in find(uses, Use))
        for tensor, value in zip(tensors, self._add(name, func, uses, keywords, tensors), strict=True):
            self._bind(tensor, value)
            if tracked and not any(tensor is argument for argument in args):
                self.inner.add(tensor)
        return result

    def _decompose(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records the simpler operations that make up `func`. Autograd does not see them."""
        simpler = self.simplifier and self.simplifier(func, name)
        if simpler is None:
            return NotImplemented
        outer = self.origin
        self.origin = outer or name
        self.open.append(func)
        try:
            with self:
                return simpler(*args, **kwargs)
        finally:
            self.origin = outer
            self.open.pop()
            if outer is None:
                self.inner.clear()

    def _mutate(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
        functional = getattr(packet, func.__name__.partition(".")[2], None)
        if writes(func) != [0] or functional is None or writes(functional):
            raise Refusal(f"writes into a tensor with {name}", "Use the form that returns one")
        target = args[0]
        new = self._call(functional, name.removesuffix("_"), args, kwargs)
        value = self.seen[new][0]
        if torch.Tag.inplace_view in func.tags:
            self._bind(func(*args, **kwargs), value)
            return target
        self._store(target, Use(value, torch.is_grad_enabled()), name)
        return target.copy_(new)

    def _store(self, target: Tensor, new: Use, name: str) -> None:
        storage = self.storages[storage_of(target)]
        if storage.is_input:
            raise changes_own_tensor(name)
        tracked = target.requires_grad and new.live
        aliases = (tensor for tensor in self.seen if tensor.requires_grad)
        if not tracked and any(storage_of(alias) == storage_of(target) for alias in aliases):
            cause = f"changes a tensor in place ({name}) where autograd cannot see it"
            raise Refusal(cause, "Compute a new tensor instead")
        if self.origin:
            self.inner |= {x for x in self.seen if storage_of(x) == storage_of(target)}
        flat = target.new_empty(target.untyped_storage().nbytes() // target.element_size())
        if storage.content is None:
            blank = partial(torch.zeros, flat.shape, dtype=flat.dtype, device=flat.device)
            (zeros,) = self._add("zeros", blank, [], {}, [flat])
            write = partial(_write, storage.geometry)
            (storage.content,) = self._add("write", write, [Use(zeros), storage.owner], {}, [flat])
        write = partial(_write, _geometry(target))
        (storage.content,) = self._add("write", write, [Use(storage.content), new], {}, [flat])
