"""The dispatcher: its modes, its schemas, and what PyTorch's own Python code does around it."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

CUSTOM_FUNCTION = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
"""The code that runs whenever a custom autograd function is called, or a module has a backward hook."""

undispatched = torch._C._DisableTorchDispatch
"""A context that hides the calls inside from every dispatch mode."""

is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor


class DispatchMode(TorchDispatchMode):
    """A mode that is quick to enter, and whose first use does not import the compiler."""

    def __init__(self) -> None:
        pass

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def is_wrapped(args: Sequence[Any]) -> bool:
    """Whether a `torch.func` transform is under way, or a call is on tensors that one has left."""
    if torch._C._are_functorch_transforms_active():
        return True
    first = args[0] if args else None
    first = first[0] if type(first) in (tuple, list) and first else first
    return isinstance(first, Tensor) and is_wrapper(first)


def with_memory(operator: Any) -> Any:
    """Forward mode's zero tangent has none, which operations that are called from a mode would read."""
    return (
        torch.ops.aten.zeros.default if operator is torch.ops.aten._efficientzerotensor.default else operator
    )


def is_observed() -> bool:
    """Whether a mode or the JIT tracer is looking at each operation. A default device does not count."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    depth = torch._C._len_torch_function_stack()
    return not all(isinstance(torch._C._get_function_stack_at(at), DeviceContext) for at in range(depth))


class PowerIteration(NamedTuple):
    """A spectral norm's weight as a matrix, and its estimates of the first singular vectors."""

    matrix: Tensor
    u: Tensor
    v: Tensor


def power_iteration() -> PowerIteration | None:
    """That from whose update the caller was reached, in either of PyTorch's spectral norms."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function == ("torch.nn.utils.spectral_norm", "compute_weight"):
            return PowerIteration(*(frame.f_locals[name] for name in ("weight_mat", "u", "v")))
        if function == ("torch.nn.utils.parametrizations", "_power_method"):
            norm = frame.f_locals["self"]
            return PowerIteration(frame.f_locals["weight_mat"], norm._u, norm._v)
        frame = frame.f_back
    return None


def arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of an ATen call in the order of its schema, with the defaults filled in."""
    rest = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def writes(operator: Any) -> list[int]:
    """The positions of the arguments that an ATen operator writes into."""
    aliases = [argument.alias_info for argument in operator._schema.arguments]
    return [position for position, alias in enumerate(aliases) if alias is not None and alias.is_write]


def draws(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an ATen call draws random numbers. A GPU's attention is tagged so even without dropout."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    pairs = zip(operator._schema.arguments, arguments(operator, args, kwargs), strict=True)
    return not any(argument.name == "dropout_p" and value == 0 for argument, value in pairs)


def depends_on_values(operator: Any, args: Sequence[Any]) -> bool:
    """Whether an ATen call gives a Python number, or a shape, that depends on values; or only checks them."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return not operator._schema.returns or any(tag in operator.tags for tag in tags)


def returns_several(function: Any) -> bool:
    """Whether it is an ATen operator whose result is a tuple or a list."""
    returns = function._schema.returns if isinstance(function, torch._ops.OpOverload) else []
    return len(returns) > 1 or any(isinstance(result.type, torch.ListType) for result in returns)


def decomposition(operator: Any, borrowed: bool) -> Callable[..., Any] | None:
    """PyTorch's own definition of an operator in terms of simpler ones, if it has one.

    Args:
        borrowed: Whether to take one that PyTorch wrote for its compiler, and never differentiates.
    """
    from torch._decomp import decomposition_table

    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose
    return decomposition_table.get(operator) if borrowed else None


def storage_of(tensor: Tensor) -> int:
    """A key that a tensor shares with its views."""
    return tensor.untyped_storage()._cdata


def extension_path() -> str:
    """The shared library through which PyTorch's own dependencies, such as OpenMP, can be found."""
    return str(torch._C.__file__)
