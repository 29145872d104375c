"""What a field changes as it is called: the random generators, and tensors of its own."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from odeflow.field.ambient import random_state, set_random_state
from odeflow.torch_private.transforms import to_host


class Snapshot(NamedTuple):
    """The generators, if they matter, and a copy of each tensor that the field writes into."""

    generators: list[Tensor] | None
    values: dict[Tensor, Tensor]


class FieldState:
    """Saves and restores the field's state, so that a repeated call finds what the first one did.

    Attributes:
        drew: Whether the field has drawn random numbers.
        initial: The state before its first call. The tensors that it writes are added as they are found.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.drew = False
        self.initial = Snapshot(None, {})

    def learn(self, generators: list[Tensor], written: Mapping[Tensor, Tensor]) -> bool:
        """Takes in a call, from the generators and the tensors' values before it. Says whether it drew."""
        pairs = zip(generators, random_state(self.device), strict=True)
        draws = any((to_host(before) != to_host(after)).any() for before, after in pairs)
        self.drew |= draws
        for tensor, value in written.items():
            self.initial.values.setdefault(tensor, value)
        return draws

    def begin(self) -> Snapshot:
        """The initial state, to be taken before the first call."""
        if self.initial.generators is None:
            self.initial = self.initial._replace(generators=random_state(self.device))
        return self.initial

    def snapshot(self, always: bool = False) -> Snapshot | None:
        """The present state; None if the field is known to have none, unless `always`."""
        if not (always or self.drew or self.initial.values):
            return None
        generators = random_state(self.device) if always or self.drew else None
        return Snapshot(generators, {tensor: tensor.detach().clone() for tensor in self.initial.values})

    def restore(self, snapshot: Snapshot | None) -> None:
        """Goes back to a snapshot. Autograd sees no write, since its graphs may hold these tensors."""
        if snapshot is None:
            return
        if snapshot.generators is not None:
            set_random_state(self.device, snapshot.generators)
        for tensor, value in (self.initial.values | snapshot.values).items():
            if tensor.shape == value.shape:
                tensor.data.copy_(value)
            else:
                tensor.data = value.clone()
