"""`torch.compile` for the graph backend's steps."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class CompilerFailure(Exception):
    """`torch.compile` failed. The message is the first line of its own."""


def compile_apart(function: Callable[..., list[Tensor]], compiler: str) -> Callable[..., list[Tensor]]:
    """A compiled copy of `function` with a cache of its own, so that no recompile limit is ever met.

    It uses no CUDA graphs. Those of `torch.compile` share one pool with the user's own, whose outputs each
    of our steps would free, whether or not it marked a new iteration.
    """
    from torch._dynamo.exc import TorchDynamoException
    from torch._functorch import config

    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    compiled = torch.compile(copy, backend=compiler, fullgraph=True, dynamic=False)

    def call(*args: Any) -> list[Tensor]:
        try:
            # The reverse pass retains its graphs, so their buffers cannot be given away.
            with config.patch(donated_buffer=False):
                return compiled(*args)
        except TorchDynamoException as error:
            raise CompilerFailure(str(error).strip().partition("\n")[0]) from error

    return call
