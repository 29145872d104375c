"""Double precision beside a state whose device may have none, as Apple's GPUs do not."""

import torch
from torch import Tensor

from odeflow.problem.errors import InputError

HOST = torch.device("cpu")


def has_float64(device: torch.device) -> bool:
    """Whether `device` can hold a float64 tensor."""
    if device.type == "cpu":
        return True
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def widest_float(device: torch.device) -> torch.dtype:
    """The most precise real type on `device`."""
    return torch.float64 if has_float64(device) else torch.float32


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64 for tensors on `device`: there, or else on the host."""
    return device if has_float64(device) else HOST


def time_device(dtype: torch.dtype, device: torch.device, per_sample: bool) -> torch.device:
    """Where the field's `t` is kept. One number on the host can meet a tensor on any device."""
    if dtype != torch.float64 or has_float64(device):
        return device
    if per_sample:
        raise InputError(
            f"The times lie too far from zero for float32, and {device} has no float64 for a clock per "
            "sample. Subtract the first time, to count time from the start."
        )
    return HOST


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`tensor.to(device, dtype)`, with the change of type made on the host's side, in both passes."""
    return tensor.to(dtype).to(device) if tensor.is_cpu else tensor.to(device).to(dtype)


def in_float64(tensor: Tensor) -> Tensor:
    """`tensor` as float64, on the host if its own device has no such type."""
    return moved(tensor, float64_device(tensor.device), torch.float64)
