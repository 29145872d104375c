"""`torch.compile` for the graph backend's steps."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from odeflow.core.errors import BackendError


def compile_apart(
    function: Callable[..., list[Tensor]], compiler: str, device: torch.device
) -> Callable[..., list[Tensor]]:
    """A compiled copy of `function` with a cache of its own, so that no recompile limit is ever met."""
    from torch._dynamo.exc import TorchDynamoException
    from torch._functorch import config

    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    captures = device.type == "cuda" and compiler == "inductor"
    mode = "reduce-overhead" if captures else None
    compiled = torch.compile(copy, backend=compiler, mode=mode, fullgraph=True, dynamic=False)

    def call(*args: Any) -> list[Tensor]:
        if captures:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            # The reverse pass retains its graphs, so their buffers cannot be given away.
            with config.patch(donated_buffer=False):
                outputs = compiled(*args)
        except TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            raise BackendError(f'torch.compile failed on a step ({cause}). Use backend="eager".') from error
        # The next replay of a CUDA graph overwrites its outputs.
        return [output.clone() for output in outputs] if captures else outputs

    return call
