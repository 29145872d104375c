"""A residual block of continuous depth."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.nn.learned import map_learned
from odeflow.problem.errors import InputError
from odeflow.problem.solution import Stats
from odeflow.solve import solve


class ODEBlock(nn.Module):
    """Maps x to y(1), where y′ = field(t, y) and y(0) = x (Chen et al. 2018).

    Args:
        field: `field(t, y, *args)`; a module's parameters become the block's.
        augment: How many zeros to append to x along dimension 1, its features or channels. Paths cannot
            cross, so some maps need this room (Dupont, Doucet and Teh 2019). The output keeps them.
        t: The times at which to start and to end.
        options: Passed on to `solve`. The backend defaults to "auto". Parameters and modules among these, and
            in `t`, become the block's too.

    Attributes:
        stats: The work done by the latest call.
        backend: The backend that it ran on, and `backend_reason` why.

    Example:
        >>> block = ODEBlock(lambda t, y: -y, augment=1, backend="eager")
        >>> block(torch.ones(5, 2)).shape
        torch.Size([5, 3])
    """

    _learned: Mapping[nn.Parameter | nn.Module, str] = MappingProxyType({})
    """The name under which each was registered. Most blocks have none."""

    def __init__(
        self,
        field: Callable[..., Tensor],
        augment: int = 0,
        *,
        t: Tensor | Sequence[float | Tensor] = (0.0, 1.0),
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(augment, int) or augment < 0:
            raise InputError(f"augment is {augment!r}. Give the number of extra dimensions, 0 or more.")
        self.field = field
        self.augment = augment
        self.t = t
        self.options = {"backend": "auto", **options}
        self.stats: Stats | None = None
        self.backend = self.backend_reason = ""
        self._settings(self._register)

    def _settings(self, change: Callable[[str, Any], Any]) -> dict[str, Any]:
        settings = {"t": self.t, **self.options}
        return {name: map_learned(value, name, change) for name, value in settings.items()}

    def _register(self, name: str, part: nn.Parameter | nn.Module) -> Any:
        if not any(part is known for known in [*self.parameters(), *self.modules()]):
            setattr(self, name, part)
            self._learned = {**self._learned, part: name}
        return part

    def _current(self, _: str, part: nn.Parameter | nn.Module) -> Any:
        """What is registered may have been replaced, as by `torch.func.functional_call`."""
        return getattr(self, self._learned[part]) if part in self._learned else part

    def forward(self, x: Tensor, *args: Any) -> Tensor:
        """The state at the last time. `args`, if any, go to the field."""
        if self.augment:
            axis = min(1, x.ndim - 1)
            x = torch.cat([x, x.new_zeros(*x.shape[:axis], self.augment, *x.shape[axis + 1 :])], axis)
        settings = self._settings(self._current) if self._learned else {"t": self.t, **self.options}
        solution = solve(self.field, x, **(settings | {"args": args} if args else settings))
        self.stats = solution.stats
        self.backend = solution.backend
        self.backend_reason = solution.backend_reason
        return solution.ys[-1]
