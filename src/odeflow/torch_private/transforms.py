"""What autograd and `torch.func` are doing around a solve."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import filterfalse
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.graph import Node

Member: TypeAlias = dict[int, int]
"""By the level of each `vmap`, an index into it. One that is not named is 0."""


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@contextmanager
def untransformed() -> Iterator[None]:
    """Sets every transform aside. The code inside must use only tensors that are `unwrapped`."""
    level = forward_ad._current_level
    forward_ad._current_level = -1
    try:
        with temporarily_clear_interpreter_stack():
            yield
    finally:
        forward_ad._current_level = level


def is_forward_mode() -> bool:
    """Whether tangents are being carried along, which `no_grad` does not stop."""
    return forward_ad._current_level >= 0


def unwrapped(tensor: Tensor, member: Member, has_tangents: bool) -> Tensor:
    """Under `untransformed`, the values that one member has inside every wrapper.

    The result is a leaf that requires a gradient if anything differentiates the tensor. One that has no
    wrapper and no tangent is returned as it is.

    Args:
        has_tangents: Whether forward mode is among the transforms. A wrapper no longer shows its own.
    """
    if not _functorch.is_functorch_wrapped_tensor(tensor) and not _has_tangent(tensor):
        return tensor
    wrappers, tensor, levels = _peeled(tensor)
    is_tracked = tensor.requires_grad or _has_tangent(tensor)
    for wrapper in filterfalse(_functorch.is_batchedtensor, wrappers):
        is_tracked |= wrapper.requires_grad or (has_tangents and wrapper.is_floating_point())
    own = tensor.detach()[tuple(member.get(level, 0) if level else slice(None) for level in levels)]
    return own.clone().requires_grad_(is_tracked)


def by_member(number: Tensor) -> list[tuple[Member, float]]:
    """The value that a 0-d tensor has in each member of the `vmap`s that map it."""
    with torch._C._DisableFuncTorch():
        _, plain, levels = _peeled(number)
        values = plain.numpy(force=True)
    return [(dict(zip(levels, at, strict=True)), float(value)) for at, value in np.ndenumerate(values)]


def _peeled(tensor: Tensor) -> tuple[list[Tensor], Tensor, list[int]]:
    """Its wrappers; what they wrap; and for each dimension of that, the level of its `vmap`, or 0."""
    wrappers = []
    levels = [0] * tensor.ndim
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            levels.insert(_functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor))
        wrappers.append(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return wrappers, tensor, levels


def _has_tangent(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and forward_ad.unpack_dual(tensor, level=0).tangent is not None


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a gradient may be asked for it, or it carries a tangent."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or (is_forward_mode() and _has_tangent(tensor))


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap`, or autograd's `is_grads_batched`, hides a batch dimension in `tensor`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return True
        tensor = _functorch.get_unwrapped(tensor)
    return _functorch.is_legacy_batchedtensor(tensor)


def to_host(tensor: Tensor) -> np.ndarray:
    """The values of `tensor`. Under `vmap`, the largest over the members, which then share their steps."""
    if not torch._C._are_functorch_transforms_active():
        return tensor.numpy(force=True)
    with torch._C._DisableFuncTorch():
        _, plain, levels = _peeled(tensor)
        values = plain.numpy(force=True)
    return np.asarray(values.max(tuple(np.flatnonzero(levels)))) if any(levels) else values


def address(tensor: Tensor) -> int:
    """That of its first entry, inside every wrapper."""
    return _peeled(tensor)[1].data_ptr()


def is_view(tensor: Tensor) -> bool:
    """Whether autograd takes it for a view of another."""
    return tensor._is_view()


def version(tensor: Tensor) -> int:
    """A count of the writes into `tensor`. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def checksum(tensor: Tensor) -> int:
    """Of a dense tensor's values. Unlike `version`, it sees writes by `.data` and fused optimizers."""
    if tensor.layout != torch.strided:
        return 0
    host = tensor.detach() if tensor.is_cpu else tensor.detach().cpu()
    if type(host) is not Tensor:
        return 0
    values = (host.float() if host.dtype == torch.bfloat16 else host).numpy(force=True)
    return zlib.crc32(np.ascontiguousarray(values).data)


def unobserved() -> AbstractContextManager[Any]:
    """Hides the calls inside from every torch function mode."""
    return torch._C.DisableTorchFunction()


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node | None) -> int:
    """Nodes are numbered in the order in which a thread makes them."""
    return -1 if node is None else node._sequence_nr()


def is_since(node: Node | None, number: int) -> bool:
    """Whether this thread has made it since the node of that number. Another's numbers may be far higher."""
    return number <= node_number(node) < next_node_number()


def predates(tensor: Tensor, number: int) -> bool:
    """Whether it, or what it is a view of, is a leaf or was computed before the node of that number."""
    return not is_since((tensor if tensor._base is None else tensor._base).grad_fn, number)


def is_opaque(node: Node) -> bool:
    """Whether an autograd node is that of a custom function in C++, or of an optimised script."""
    return type(node).__name__ == "CppFunction"


def is_reentrant(node: Node) -> bool:
    """Whether an autograd node is that of a reentrant checkpoint: PyTorch's, or a library's copy."""
    return type(node).__name__ == "CheckpointFunctionBackward"


def has_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` has put a function on its gradient."""
    return bool(tensor._backward_hooks)


def graph_is_retained() -> bool:
    """Inside a backward pass, whether it was asked to keep the graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def pulled_back(outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
    """`torch.autograd.grad` with its graph kept, but without the checks for which that imports SymPy."""
    run = torch.autograd.Variable._execution_engine.run_backward
    return run(tuple(outputs), tuple(cotangents), True, False, tuple(inputs), True, accumulate_grad=False)
