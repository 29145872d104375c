"""PyTorch's process-wide switches: its compiler, its checkpoints, and the precision of float32 products."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

_FRAMES = "torch._dynamo.eval_frame"

_PRODUCTS = [(library, kind) for library in ("cuda", "mkldnn") for kind in ("matmul", "conv", "rnn")]


Undo: TypeAlias = Callable[[], None]


class Override:
    """A context that holds a change for as long as any thread is inside it.

    Saving and restoring per thread would leave the change in force whenever two threads overlap.

    Args:
        change: Makes the change, and returns a function that undoes it.
    """

    def __init__(self, change: Callable[[], Undo]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._depth = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._undo = self._change()
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._undo()


def _turn_compiler_off() -> Undo:
    frames = sys.modules[_FRAMES]
    undo = partial(setattr, frames, "_stance", frames._stance)
    frames._stance = frames.DynamoStance("force_eager")  # type: ignore[attr-defined]
    return undo


_UNCOMPILED = Override(_turn_compiler_off)


def uncompiled() -> AbstractContextManager[Any]:
    """Runs what `torch.compile` has wrapped as the plain Python that it was. It imports no compiler."""
    return _UNCOMPILED if _FRAMES in sys.modules else nullcontext()


def break_graph(reason: str) -> None:
    """Ends the graph that `torch.compile` is tracing. Where that is an error, it gives this reason."""
    torch._dynamo.graph_break(msg=reason)


def _end_reentry() -> Undo:
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
    return partial(delattr, CheckpointFunction, "apply")


WITHOUT_REENTRY = Override(_end_reentry)
"""Makes `checkpoint(..., use_reentrant=True)` the other kind, which any backward pass can contain."""


def _use_all_of_float32() -> Undo:
    """PyTorch has older switches beside the newer ones, and refuses to read those while they differ."""
    get = torch._C._get_fp32_precision_getter
    put = torch._C._set_fp32_precision_setter
    before = {product: get(*product) for product in _PRODUCTS}
    older: list[tuple[Any, Any, Any]] = [
        (torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, False),
        (torch._C._get_float32_matmul_precision, torch._C._set_float32_matmul_precision, "highest"),
    ]
    undos: list[Undo] = []
    for read, write, full in older:
        with suppress(RuntimeError):  # The program uses only the newer switch.
            value = read()
            if value != full:
                undos.append(partial(write, value))
                write(full)
    for product in _PRODUCTS:
        if get(*product) not in ("none", "ieee"):
            put(*product, "ieee")

    def undo() -> None:
        for undo_older in undos:
            undo_older()
        for product, precision in before.items():
            if get(*product) != precision:
                put(*product, precision)

    return undo


FULL_FLOAT32 = Override(_use_all_of_float32)
"""Keeps convolutions and matrix products from rounding float32 to TF32 or bfloat16."""


class OnThisThread:
    """Turns autograd's threads off, so that a backward pass inside runs here, as one on the CPU does.

    A GPU's would otherwise run on a thread that numbers its nodes apart, and has none of our local state.
    """

    def __enter__(self) -> None:
        self._before = torch._C._is_multithreading_enabled()
        torch._C._set_multithreading_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_multithreading_enabled(self._before)


class UnoptimizedScripts:
    """Runs TorchScript operation by operation. An optimised script hides its steps from autograd."""

    def __enter__(self) -> None:
        self._before = torch._C._get_graph_executor_optimize()
        torch._C._set_graph_executor_optimize(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_graph_executor_optimize(self._before)
