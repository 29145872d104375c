"""The field's derivatives at a point, and the linear systems that implicit methods solve with them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from odeflow.field.system import System
from odeflow.linalg.jacobian import jacobian, recording, times
from odeflow.problem.layout import shared_rows
from odeflow.problem.tree import leaves_of

_SMALL = 16  # Up to this size, products with a batch of inverses are far quicker than triangular solves.
_EXITS = {"item", "tolist", "numpy", "__array__", "__float__"}


class Blocks:
    """Regroups a packed state into a row per sample.

    A running cost of another shape, such as one number for the batch, would tie all rows together. Nothing
    depends on it, so it is set aside as the *tail*, and found by substitution.
    """

    def __init__(self, system: System) -> None:
        problem = system.problem
        self.layout = system.layout
        has_cost = problem.terms.has_cost
        leaves = leaves_of(problem.y0[0] if has_cost else problem.y0)
        is_whole = problem.terms.mass is not None and leaves[0].ndim == 1 and not problem.schedule.per_sample
        self.rows = 1 if is_whole else shared_rows(leaves) or 1
        self.has_tail = has_cost and self.rows != self.layout.rows
        self._widths = [width * self.layout.rows // self.rows for width in self.layout.widths]
        self._widths = self._widths[:-1] if self.has_tail else self._widths
        self.mass = None if problem.terms.mass is None else self._spread(problem.terms.mass)

    def _spread(self, mass: Tensor) -> Tensor:
        """`[rows, width, width]`: M along each row's last dimension, and the identity on its cost."""
        mass = mass.to(self.layout.dtype).expand(self.rows, *mass.shape[-2:])
        repeats = self._widths[0] // mass.shape[-1]
        if repeats > 1:
            mass = block_diagonal(mass[:, None].expand(-1, repeats, -1, -1))
        extra = sum(self._widths[1:])
        if extra:
            ones = pad(mass.new_ones(extra), (self._widths[0], 0))
            mass = pad(mass, (0, extra, 0, extra)) + ones.diag()
        return mass

    def split(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """`[..., rows, width]` and the flat tail, from a packed state."""
        lead = x.shape[:-2]
        if not self.has_tail:
            return x.reshape(*lead, self.rows, -1), None
        *parts, tail = x.split(self.layout.widths, -1)
        return torch.cat([part.reshape(*lead, self.rows, -1) for part in parts], -1), tail.flatten(-2)

    def join(self, main: Tensor, tail: Tensor | None = None) -> Tensor:
        """The inverse of `split`. A missing tail is zero."""
        shape = (*main.shape[:-2], self.layout.rows, -1)
        if not self.has_tail:
            return main.reshape(shape)
        parts = main.reshape(*shape[:-2], self.rows, -1).split(self._widths, -1)
        if tail is None:
            tail = main.new_zeros(*shape[:-1], self.layout.widths[-1])
        return torch.cat([part.reshape(shape) for part in [*parts, tail]], -1)

    def times_mass(self, x: Tensor) -> Tensor:
        """M·x."""
        if self.mass is None:
            return x
        main, tail = self.split(x)
        return self.join(times(self.mass, main), tail)

    def algebraic(self) -> Tensor:
        """Marks the equations whose row of M is zero, in a packed state."""
        assert self.mass is not None
        return self.join((self.mass == 0).all(-1))


def block_diagonal(blocks: Tensor) -> Tensor:
    """`[..., k·n, k·n]` from `[..., k, n, n]`."""
    count = blocks.shape[-3]
    spread = blocks[..., None, :] * torch.eye(count).to(blocks)[:, None, :, None]
    return spread.flatten(-4, -3).flatten(-2)


class Linearization(NamedTuple):
    """f + J·δy + rate·δt, around one point.

    Attributes:
        matrix: J without the tail, `[groups, n, n]`.
        tail: The tail's rows of J.
        rate: ∂f/∂t, if it was asked for and t is used.
        is_opaque: Whether the field took numbers out of autograd's sight, as `math.sin(t)` does.
    """

    blocks: Blocks
    value: Tensor
    matrix: Tensor
    tail: Tensor | None
    rate: Tensor | None
    is_opaque: bool

    def solver(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Solves (M - weight·J) x = b, for a column of weights per clock.

        Where the weight is zero, algebraic equations get -1 in its place. That is the matrix of Newton's
        method for them, with the rest of the state held, and it is regular if the index is 1.
        """
        blocks = self.blocks
        matrix = self.matrix
        weights = weight[..., None]
        mass = blocks.mass
        if mass is None:
            mass = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
        else:
            mass = self.mass()
            weights = weights.where((weights != 0) | (mass != 0).any(-1, keepdim=True), -1)
        solve = _factorized(mass - weights * matrix)

        def solved(b: Tensor) -> Tensor:
            main, tail = blocks.split(b)
            x = solve(main)
            if tail is not None and self.tail is not None:
                tail = tail + weight[0] * (self.tail @ x.flatten())
            return blocks.join(x, tail)

        return solved

    def mass(self) -> Tensor:
        """M, grouped as J is."""
        mass = self.blocks.mass
        assert mass is not None
        return mass if len(mass) == len(self.matrix) else block_diagonal(mass)[None]

    def velocity(self, slope: Tensor) -> Tensor:
        """y′, from M·y′ = slope and the derivative of the algebraic equations."""
        if self.blocks.mass is None:
            return slope
        drift = torch.zeros_like(slope) if self.rate is None else -self.rate
        return self.solver(slope.new_zeros(1, 1))(drift.where(self.blocks.algebraic(), slope))


def _factorized(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """Solves with `matrix`. A singular one gives NaN or infinity, for which the step is rejected."""
    if matrix.shape[-1] <= _SMALL:
        inverse = torch.linalg.inv_ex(matrix).inverse
        return lambda b: times(inverse, b)
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    return lambda b: torch.linalg.lu_solve(factors, pivots, b.reshape(len(matrix), -1, 1))[..., 0]


class _Exits(TorchFunctionMode):
    """Lets a field turn its t into a Python or NumPy number although it is being recorded, and notes that."""

    taken = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _EXITS and args[0].requires_grad:
            self.taken = True
            args = (args[0].detach(), *args[1:])
        return func(*args, **(kwargs or {}))


def linearize(
    system: System,
    blocks: Blocks,
    t: Tensor,
    y: Tensor,
    connected: bool,
    timed: bool,
    field: Callable[[Tensor], Tensor] | None = None,
) -> Linearization:
    """One evaluation of the field, and a backward pass for each entry of a sample's state.

    Args:
        connected: Whether the result will be differentiated.
        timed: Whether to find ∂f/∂t too.
        field: A function of the state to take in place of the field at `t`.
    """
    exits = _Exits()

    def recorded(y: Tensor, now: Tensor = t) -> Tensor:
        with exits:
            return field(y) if field else system(system.binding.signals.same_time(now, t), y)

    # An empty sum puts t after y in the graph. Each backward pass would otherwise search all earlier steps.
    inputs = [y, t + y[:0].sum().to(t.dtype) if connected else t] if timed else [y]
    with recording(recorded, inputs, connected) as call:
        main, tail = blocks.split(call.value.detach())

        def pull(cotangents: Tensor) -> Tensor:
            return blocks.split(call.pull(blocks.join(cotangents)))[0]

        matrix = jacobian(pull, main, bool(system.problem.schedule.per_sample), connected)
        if tail is not None:
            units = blocks.join(main.new_zeros(len(tail), *main.shape), torch.eye(len(tail)).to(tail))
            tail = _finite(blocks.split(call.pull(units))[0].flatten(1))
        rate = call.rate() if timed else None
        rate = None if rate is None else _finite(rate)
        return Linearization(blocks, call.kept(call.value), _finite(matrix), tail, rate, exits.taken)


def _finite(derivative: Tensor) -> Tensor:
    """Zero in place of an infinite derivative, as that of √y at 0. Error control then shortens that step."""
    return derivative.nan_to_num(0, 0, 0)
