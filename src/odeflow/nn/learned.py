"""The parameters and modules among a layer's settings, such as an end time inside `t`."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from torch import nn

from odeflow.problem.noise import Noise
from odeflow.problem.schedule import Event, Jumps


def map_learned(value: Any, name: str, change: Callable[[str, nn.Parameter | nn.Module], Any]) -> Any:
    """`value` with each parameter or module in it changed. Each is named by its path, as in "t_1"."""

    def inner(key: Any, part: Any) -> Any:
        return map_learned(part, f"{name}_{key}".replace(".", "_"), change)

    if isinstance(value, nn.Parameter | nn.Module):
        return change(name, value)
    if type(value) in (tuple, list):
        return type(value)(inner(index, part) for index, part in enumerate(value))
    if type(value) is dict:
        return {key: inner(key, part) for key, part in value.items()}
    if isinstance(value, Event | Jumps | Noise):
        parts = {key.name: inner(key.name, getattr(value, key.name)) for key in fields(value)}
        return replace(value, **parts)
    return value
