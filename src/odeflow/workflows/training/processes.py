"""The device that a run uses, and its place among the processes that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from odeflow.problem.errors import InputError


def rank_and_size() -> tuple[int, int]:
    """Returns this process's index in its group, and the group's size: (0, 1) when it works alone."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_main() -> bool:
    """Says whether this is the one process that prints and saves."""
    return rank_and_size()[0] == 0


def choose_device(name: str | torch.device) -> torch.device:
    """Returns the named device, having tried it. Under `torchrun`, "cuda" is this process's own GPU."""
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:100]
        raise InputError(f"the device '{name}' is not available ({reason}). Try --device cpu.") from error
    return device


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the group that `torchrun` describes in the environment, if there is one to join."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def sum_over_processes(values: Tensor) -> Tensor:
    """Replaces `values` by their sum over the group."""
    if rank_and_size()[1] > 1:
        dist.all_reduce(values)
    return values
