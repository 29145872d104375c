"""One call of a traced field, recorded as ATen operations on values that never change.

In-place operations become reads and writes of a flat copy of the storage. Whether a gradient flows through
each use of a value is taken from autograd itself, so `detach` and `no_grad` mean what they mean in eager.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeflow.backends.native.compiler.operations import FILLS, is_primitive
from odeflow.backends.native.compiler.rewrites import BORROWED, REWRITES
from odeflow.problem.errors import BackendError
from odeflow.torch_private.capture import TorchDispatchMode, arguments, decomposition, storage_of, writes


@dataclass(frozen=True)
class Use:
    """A value as an argument. A gradient flows back through it only if it is `live`."""

    value: int
    live: bool = True


@dataclass(eq=False)
class Call:
    """`function(*args, **kwargs)`, with a `Use` for each tensor. `origin` is the name that users know."""

    name: str
    origin: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[int] = field(default_factory=list)

    def uses(self) -> list[Use]:
        return list(_find([*self.args, *self.kwargs.values()], Use))

    def arguments(self) -> list[Any]:
        return arguments(self.function, self.args, self.kwargs)

    def apply(self, fetch: Callable[[Use], Tensor]) -> dict[int, Tensor]:
        """The results by their values, given a tensor for each use."""
        kwargs = {key: replace(value, Use, fetch) for key, value in self.kwargs.items()}
        result = self.function(*replace(self.args, Use, fetch), **kwargs)
        return dict(zip(self.results, _find(result, Tensor), strict=True))


@dataclass(eq=False)
class Value:
    """A tensor of the graph. It `varies` with t or y, is `pure` if it depends on no input, or is neither."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    call: Call | None
    varies: bool
    pure: bool


@dataclass(eq=False)
class AtenGraph:
    """The first values are the graph's inputs."""

    values: list[Value]
    outputs: list[Use]


def replace(nest: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Nested lists, with every member of that kind changed."""
    if isinstance(nest, list | tuple):
        return [replace(member, kind, change) for member in nest]
    return change(nest) if isinstance(nest, kind) else nest


def _find(nest: Any, kind: type) -> Iterator[Any]:
    if isinstance(nest, list | tuple):
        for member in nest:
            yield from _find(member, kind)
    elif isinstance(nest, kind):
        yield nest


def record(graph: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], varying: set[int]) -> AtenGraph:
    """Runs `graph` on copies of `inputs`, of which those at the positions `varying` are t and y."""
    differentiable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
        copies = [_copy(given, position in varying) for position, given in enumerate(inputs)]
        recorder = _Recorder(copies, varying)
        with recorder:
            outputs = graph(*copies)
        return AtenGraph(recorder.values, [recorder.use(output) for output in outputs])


def _copy(given: Any, varies: bool) -> Any:
    """No leaf, since autograd would refuse a write into one before the recorder could say why."""
    if not isinstance(given, Tensor):
        return given
    values = torch.ones_like(given) if varies else given.detach().clone()
    return values.requires_grad_(varies or given.requires_grad).clone()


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


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any], varying: set[int]) -> None:
        super().__init__()
        self.values: list[Value] = []
        # For each tensor: its value, and its storage's content at that time.
        self.seen: dict[Tensor, tuple[int, int | None]] = {}
        self.storages: dict[int, _Storage] = {}
        # Tensors through which a gradient flows although autograd does not track them.
        self.inner: set[Tensor] = set()
        self.statistics: set[Tensor] = set()
        self.origin: str | None = None
        self.open: list[Any] = []
        for position, given in enumerate(inputs):
            tensor = given if isinstance(given, Tensor) else torch.empty(0)  # A size keeps its place.
            self.values.append(Value(tuple(tensor.shape), tensor.dtype, None, position in varying, False))
            self._bind(tensor, position, is_input=True)

    def _bind(self, tensor: Tensor, value: int, is_input: bool = False) -> None:
        fresh = _Storage(Use(value), _geometry(tensor), is_input)
        self.seen[tensor] = value, self.storages.setdefault(storage_of(tensor), fresh).content

    def _add(self, name: str, function: Any, args: Any, kwargs: Any, results: Sequence[Tensor]) -> list[int]:
        call = Call(name, self.origin or name, function, args, kwargs)
        sources = [self.values[use.value] for use in call.uses()]
        varies = any(source.varies for source in sources)
        pure = all(source.pure for source in sources)
        for result in results:
            call.results.append(len(self.values))
            self.values.append(Value(tuple(result.shape), result.dtype, call, varies, pure))
        return call.results

    def use(self, tensor: Tensor) -> Use:
        if tensor not in self.seen:
            self._bind(tensor, self._add("constant", tensor.clone().clone, [], {}, [tensor])[0])
        value, content = self.seen[tensor]
        current = self.storages[storage_of(tensor)].content
        if current is not None and content != current:
            (value,) = self._add("read", partial(_read, _geometry(tensor)), [Use(current)], {}, [tensor])
            self._bind(tensor, value)
        if tensor.grad_fn is not None:
            self._revive(value)
        return Use(value, tensor.grad_fn is not None or tensor in self.inner or tensor in self.statistics)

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
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if func.namespace != "aten":  # Another library's operator may have the same name and other arguments.
            name = f"{func.namespace}::{name}"
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise BackendError(f"the field draws random numbers ({name}). Draw them once, outside the field")
        if name == "_local_scalar_dense" or torch.Tag.data_dependent_output in func.tags:
            raise BackendError("the field turns a tensor into a Python number. Keep it a tensor")
        if name == "_efficientzerotensor":  # It has no memory, which operations called from here would read.
            func = torch.ops.aten.zeros.default
            name = "zeros"
        if writes(func):
            return self._mutate(func, name, args, kwargs)
        return self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        uses = replace(args, Tensor, self.use)
        keywords = {key: replace(value, Tensor, self.use) for key, value in kwargs.items()}
        varies = any(self.values[use.value].varies for use in _find([uses, [*keywords.values()]], Use))
        # PyTorch's `copy` has no derivative, so it cannot be hoisted out of the kernel either.
        if (varies or name == "copy") and not (name in FILLS or is_primitive(func) or func in self.open):
            result = self._decompose(func, name, args, kwargs)
            if result is not NotImplemented:
                # Autograd calls its mean and scale constants, and makes up for it in the second derivative.
                self.statistics.update(result[1:] if name == "native_layer_norm" else ())
                return result
        result = func(*args, **kwargs)
        tensors = list(_find(result, Tensor))
        if name in FILLS:
            is_blank = "empty" in name or "zero" in name or not result.numel()
            level = 0 if is_blank else result.flatten()[0].item()
            func = partial(torch.full, result.shape, level, dtype=result.dtype, device=result.device)
            uses = []
            keywords = {}
        elif name == "detach":
            # Autograd also calls it to save a tensor. The uses say where gradients really stop.
            func = torch.ops.aten.alias.default
        tracked = self.origin and name != "detach" and any(use.live for use in _find(uses, Use))
        for tensor, value in zip(tensors, self._add(name, func, uses, keywords, tensors), strict=True):
            self._bind(tensor, value)
            if tracked and not any(tensor is argument for argument in args):
                self.inner.add(tensor)
        return result

    def _decompose(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records the simpler operations that make up `func`. Autograd does not see them."""
        outer = self.origin
        self.origin = outer or name
        self.open.append(func)
        try:
            with self:
                if name in REWRITES:
                    return REWRITES[name](*arguments(func, args, kwargs))
                simpler = decomposition(func, borrowed=name in BORROWED)
                return NotImplemented if simpler is None else simpler(*args, **kwargs)
        finally:
            self.origin = outer
            self.open.pop()
            if outer is None:
                self.inner.clear()

    def _mutate(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
        functional = getattr(packet, func.__name__.partition(".")[2], None)
        if writes(func) != [0] or functional is None or writes(functional):
            raise BackendError(f"the field writes into a tensor with {name}. Use the form that returns one")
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
            raise BackendError(
                f"the field changes y, or a tensor of its own, in place ({name}). "
                "Make it free of side effects; for BatchNorm, call eval()"
            )
        tracked = target.requires_grad and new.live
        aliases = (tensor for tensor in self.seen if tensor.requires_grad)
        if not tracked and any(storage_of(alias) == storage_of(target) for alias in aliases):
            raise BackendError(f"the field changes a tensor in place ({name}) where autograd cannot see it")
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
