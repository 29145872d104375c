"""A problem as a stepper sees it: a function from one real matrix to another."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.field.binding import Binding
from odeflow.problem.devices import moved, time_device
from odeflow.problem.layout import Layout
from odeflow.problem.problem import Problem
from odeflow.problem.tree import Tree, leaves_of


class System:
    """The field on packed states `[rows, width]`, under one clock or a clock per row.

    Attributes:
        clocks: 1 or `layout.rows`, so that a column `[clocks, 1]` broadcasts against the state.
        nfe: The number of evaluations so far.
        latest: Gives the state of the last one, if that is still alive.
    """

    def __init__(self, problem: Problem, binding: Binding | None = None) -> None:
        per_sample = bool(problem.schedule.per_sample)
        self.problem = problem
        self.layout = layout = Layout(problem.y0)
        self.binding = binding or Binding(problem.terms.args, layout.device)
        self.binding.signals.known = problem.schedule.signals
        self.clocks = layout.rows if per_sample else 1
        self.time_shape = (layout.rows, *[1] * (len(layout.shapes[0]) - 1)) if per_sample else ()
        self.nfe = self.binding.earlier_calls
        self.binding.earlier_calls = 0
        self.latest: Callable[[], Tensor | None] = lambda: None
        self._time_device = time_device(problem.schedule.time_dtype, layout.device, per_sample)
        self._constants: dict[bytes, Tensor] = {}

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        """The field's value. The copies let a field write into its input, or reuse its output."""
        self.nfe += 1
        self.latest = weakref.ref(y)
        result = self.binding.call_field(self.problem.terms.field, t, lambda: self.layout.tree(y.clone()))
        return self.layout.flat(result, "The field's output").clone()

    def without_copies(self, t: Tensor, y: Tensor) -> Tensor:
        """The same, for a caller that has no more use for `y`, and copies the value before the next call."""
        if not self.binding.calls_plainly:
            return self(t, y)
        self.nfe += 1
        self.latest = weakref.ref(y)
        result = self.binding.call_field(self.problem.terms.field, t, lambda: self.layout.tree(y))
        return self.layout.flat(result, "The field's output")

    def diffusion(self, t: Tensor, y: Tensor) -> list[Tensor]:
        """That of the problem's noise, for each leaf that has one."""
        noise = self.problem.terms.noise
        assert noise is not None
        result = self.binding.call_field(noise.diffusion, t, lambda: self.layout.tree(y.clone()))
        return [leaf.clone() for leaf in result]

    def initial(self) -> tuple[Tensor, Tensor]:
        """The first time, as the field takes it, and the packed `y0`."""
        (t,) = self.times(self.problem.schedule.times[:1] + np.zeros(self.clocks))
        return t, self.layout.pack(leaves_of(self.problem.y0))

    def call(self, function: Callable[..., Tree], t: Tensor, y: Tensor) -> Tree:
        """Another of the user's functions, such as an event's condition, at a packed state."""
        return self.binding.call(function, t, self.layout.tree(y.clone()))

    def tensor(self, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        """Host values on the state's device; floating ones in its type, unless `dtype` says otherwise."""
        tensor = torch.from_numpy(values)
        if dtype is None:
            dtype = self.layout.dtype if tensor.is_floating_point() else tensor.dtype
        return moved(tensor, self.layout.device, dtype)

    def constant(self, values: np.ndarray) -> Tensor:
        """`tensor`, for a table that every step reads: it goes to the device once."""
        key = values.tobytes()
        if key not in self._constants:
            self._constants[key] = self.tensor(values)
        return self._constants[key]

    def time_tensor(self, values: np.ndarray) -> Tensor:
        """Host times in the type, and on the device, in which the field gets them."""
        return moved(torch.from_numpy(values), self._time_device, self.problem.schedule.time_dtype)

    def times(
        self, values: np.ndarray, variation: Tensor | None = None, exact: np.ndarray | None = None
    ) -> Sequence[Tensor]:
        """The `t` of a call for each row of times `[n, clocks]`, carrying the gradient of `variation`.

        Args:
            exact: The times at which signals are to be read, if those differ.
        """
        if self.binding.quarantine:
            values = self.binding.quarantine.times(values)
        times = self.time_tensor(values)
        if variation is not None:
            times = times + moved(variation, times.device, times.dtype)
        each = times.reshape(len(values), *self.time_shape).unbind()
        signals = self.problem.schedule.signals
        return list(map(signals.note_exact, each, values if exact is None else exact)) if signals else each

    def column(self, values: np.ndarray) -> Tensor:
        """A host value per clock, as `[clocks, 1]`."""
        return self.tensor(values[:, None])

    def per_clock(self, values: np.ndarray) -> np.ndarray:
        """The largest of each clock's rows, along the last axis."""
        return values if values.shape[-1] == self.clocks else values.max(-1, keepdims=True)
