"""PyTorch's global state around a solve: random numbers, autocast, autograd and the compiler."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from odeflow.field.watch import Mapper
from odeflow.problem.errors import BackendError
from odeflow.torch_private.switches import FULL_FLOAT32, OnThisThread, break_graph, uncompiled
from odeflow.torch_private.transforms import is_transformed

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_NO_GRAPH = (
    "A solve chooses its steps as it runs, so odeflow does not work with torch.export or with "
    "fullgraph=True. Use torch.compile without that option, or export the field alone."
)


def outside_compile(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, without the import of the compiler that it costs; and on one thread."""

    def apart(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with OnThisThread():
            return function(*args, **kwargs)

    @functools.wraps(function)
    def called(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not torch.compiler.is_compiling():
            with OnThisThread():  # Not by `apart`, as warnings count the frames up to the user's.
                return function(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            raise BackendError(_NO_GRAPH)
        break_graph(_NO_GRAPH)
        return torch.compiler.disable(apart)(*args, **kwargs)

    return called


def random_state(device: torch.device) -> list[Tensor]:
    """The state of the generators that a field on `device` draws from."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def set_random_state(device: torch.device, states: list[Tensor]) -> None:
    """The inverse of `random_state`."""
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The type to which autocast lowers on `device`, if it is on."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def outside_checkpoints() -> AbstractContextManager[Any]:
    """For what odeflow computes inside a field, which a checkpoint there will not repeat with the rest."""
    if is_transformed():  # It allows neither checkpoints nor these hooks.
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Keeps the solver's own sums in the state's precision."""
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


@contextmanager
def solver_arithmetic(device: torch.device, has_tolerance: bool) -> Iterator[None]:
    """No autocast; and under a tolerance no TF32, whose rounding looks like error that no step reduces."""
    with without_autocast(device), FULL_FLOAT32 if has_tolerance else nullcontext():
        yield


@contextmanager
def autograd_on() -> Iterator[None]:
    """Turns autograd on, also under `inference_mode`, whose tensors are then copied as they are read."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(Mapper(lambda tensor: tensor.clone() if tensor.is_inference() else tensor))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(uncompiled())  # Compiled code has only one backward pass, and no second order.
        yield
