"""`Signal`: a sampled input of a field."""

from typing import Any

import torch
from torch import Tensor, nn

from odeflow.field.signals.checks import checked_observed, checked_tensors
from odeflow.field.signals.pieces import DEGREES, neighbours_of
from odeflow.field.signals.reading import evaluate
from odeflow.problem.errors import InputError


class Signal(nn.Module):
    """A function of time through measured values, for use inside a field.

    A solve finds the signals that its field reads, and lands on their times. Gradients reach `times` and
    `values`. Both are read anew in each solve, so either may be a parameter. Each channel goes through its
    own observed values, and keeps the first before them and the last after them.

    Args:
        times: Rising; `(K,)`, or `(K, B)` with a column per sample. Pad a short column with NaN.
        values: `(K, C)` for all rows, or `(K, B, C)`; `(K,)` is one channel. NaN is a missing value.
        kind: "hold" keeps each value until the next. "linear" joins them. "cubic" is the Hermite spline
            whose slope at each value is that of the line from the one before (Morrill, Kidger, Yang and
            Lyons 2021); its first piece is straight.

    Example:
        >>> import odeflow
        >>> pulse = Signal([0, 50, 50.05], [0, 20, 0], kind="hold")
        >>> round(odeflow.solve(lambda t, y: pulse(t), torch.zeros(1), [0, 100]).ys[-1].item(), 4)
        1.0
    """

    times: Tensor
    values: Tensor
    neighbours: Tensor

    def __init__(self, times: Any, values: Any, kind: str = "linear") -> None:
        super().__init__()
        if not isinstance(kind, str) or kind not in DEGREES:
            raise InputError(f"A Signal's kind is {kind!r}. Choose one of {', '.join(DEGREES)}.")
        self.kind = kind
        # Other numbers keep their precision, but come out in the default type, as from `torch.tensor`.
        self._has_dtype = isinstance(values, Tensor) and values.is_floating_point()
        times, values = checked_tensors(times, values)
        self._keep("times", times)
        self._keep("values", values)
        self._keep("neighbours", neighbours_of(checked_observed(times, values)))

    def _keep(self, name: str, tensor: Tensor) -> None:
        """Data move with the module, but are no part of its state."""
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, t: Tensor | float) -> Tensor:
        """The value: `(C,)`, or `(B, C)` if the signal or `t` has samples. `(N,)` times add a leading `N`."""
        return self._evaluate(t, 0)

    def derivative(self, t: Tensor | float) -> Tensor:
        """The slope, shaped like the value. It leaves out the jumps of "hold", and so is zero for that."""
        return self._evaluate(t, 1)

    def _evaluate(self, t: Tensor | float, order: int) -> Tensor:
        dtype = self.values.dtype if self._has_dtype else torch.get_default_dtype()
        return evaluate(t, self.times, self.values, self.neighbours, self.kind, order, dtype)

    def extra_repr(self) -> str:
        return f"times={tuple(self.times.shape)}, values={tuple(self.values.shape)}, kind={self.kind!r}"
