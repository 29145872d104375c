"""The field at one point, with its switches."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.field.switches import Switch, differ
from odeflow.field.system import System
from odeflow.torch_private.transforms import to_host


class Reading(NamedTuple):
    t: Tensor
    y: Tensor
    slope: Tensor
    switches: list[Switch]

    def beside(self, other: "Reading") -> Iterator[tuple[Switch, Switch]]:
        """The switches that both have, up to where their paths part."""
        theirs = {switch.key[0]: switch for switch in other.switches}
        for switch in self.switches:
            twin = theirs.get(switch.key[0])
            if twin is not None and twin.key != switch.key:
                return
            if twin is not None:
                yield switch, twin


def read(system: System, t: Tensor, y: Tensor, forced: Mapping[Any, Tensor] | None = None) -> Reading:
    """One call, in which some switches may be `forced` to other sides."""
    log = system.binding.switches
    log.forced = forced or {}
    try:
        slope = system(t, y.view_as(y) if forced else y)  # It must not pass for the latest call at y.
    finally:
        log.forced = {}
    return Reading(t, y, slope, log.latest)


def by_clock(system: System, values: Tensor) -> Tensor:
    """`[clocks, entries]`, or a single row if the values belong to no clock in particular."""
    return values.reshape(1 if values.numel() % system.clocks else system.clocks, -1)


def flips(system: System, before: Tensor, after: Tensor, moving: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Where two tensors of sides differ on the `moving` clocks, `by_clock`; and on which clocks they do."""
    changed = by_clock(system, differ(before, after))
    if len(changed) == system.clocks:
        changed = changed & system.column(moving)
    return changed, moving & to_host(changed.any(1))


def first_of(changed: Tensor) -> Tensor:
    """Only the first entry that is true in each row."""
    return changed & (changed.cumsum(1) == 1)


def flipped(side: Tensor, other: Tensor, picked: Tensor) -> Tensor:
    """The sides, with the `other` ones at the entries picked."""
    return torch.where(picked.reshape(side.shape), other, side)
