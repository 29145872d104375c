"""Continuous normalizing flows."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from odeflow.nn.flows.dynamics import FlowDynamics
from odeflow.nn.flows.traces import draw_probe, has_closed_form
from odeflow.problem.errors import InputError, SolveError
from odeflow.problem.solution import Stats
from odeflow.solve import solve
from odeflow.torch_private.transforms import is_transformed

_TRACES = ("exact", "closed", "autodiff", "hutchinson")
_MOST_UNROLLED = 64  # Features beyond which the products of an autodiff trace are too many to compile.
_FEWEST_CLOCKS = 16  # Enough to fill the lanes of a vector register.


class Transport(NamedTuple):
    """Points carried along a flow.

    Attributes:
        points: Their positions, `[times, *batch, *features]`.
        log_det: log |det ∂z(t)/∂z(t₀)|, `[times, *batch]`. A log-density falls by this much.
        cost: The weighted regularisers along each path, `[*batch]`; zero unless asked for.
    """

    points: Tensor
    log_det: Tensor
    cost: Tensor


class CNF(nn.Module):
    """A density: `field` carries a standard normal at t = 0 to the data at t = 1.

    Along dz/dt = f(t, z), the log-density obeys d log p/dt = −tr ∂f/∂z (Chen et al. 2018).

    Args:
        field: `field(t, z)`, or `field(t, z, context)`, for `z` of `[rows, *features]`. Rows must not
            affect each other. If it has a method `with_trace` of the same arguments that returns the
            velocity and the trace, that is its closed form.
        features: The size of a point, or its shape, such as (channels, height, width).
        trace: "exact" is the "closed" form if there is one, else "autodiff". "hutchinson" is an estimate
            with one probe for each row and solve; after `eval()` it gives way to the exact trace.
        noise: The probe's distribution: "rademacher" or "gaussian".
        kinetic: The weight of ∫‖f‖² dt in the training losses (Finlay et al. 2020).
        jacobian: The weight of ∫‖∂f/∂z‖² dt, estimated with the probe.
        running_cost: A further regulariser, with the field's arguments and a value for each row.
        options: Passed on to `solve`. The backend defaults to "auto", and both tolerances to 1e-5.

    Attributes:
        stats: The work done by the latest solve.
        backend: The backend that it ran on, and `backend_reason` why.

    Example:
        >>> flow = CNF(lambda t, z: math.log(2) * z, 1, backend="eager")  # a normal of scale 2
        >>> round(flow.log_prob(torch.zeros(1)).item(), 3)
        -1.612
    """

    _origin: Tensor

    def __init__(
        self,
        field: Callable[..., Tensor],
        features: int | Sequence[int],
        trace: str = "exact",
        *,
        noise: str = "rademacher",
        kinetic: float = 0.0,
        jacobian: float = 0.0,
        running_cost: Callable[..., Tensor] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.event_shape = torch.Size(features if isinstance(features, Sequence) else [features])
        if not self.event_shape or min(self.event_shape) < 1:
            raise InputError(f"features is {features!r}. Give the size of one point, or its shape.")
        if noise not in ("rademacher", "gaussian"):
            raise InputError(f'noise is {noise!r}. Choose "rademacher" or "gaussian".')
        refused = {"args", "events", "jumps", "mass"} & set(options)
        if refused:
            raise InputError(f"A flow takes no {min(refused)}. Give what the field needs as its context.")
        self.field = field
        self.trace = trace
        self.noise = noise
        self.kinetic = kinetic
        self.jacobian = jacobian
        self.running_cost = running_cost
        self.options = {"backend": "auto", "rtol": 1e-5, "atol": 1e-5, **options}
        self.stats: Stats | None = None
        self.backend = self.backend_reason = ""
        self.register_buffer("_origin", torch.zeros(()), persistent=False)
        self._resolve(trace)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The same as `log_prob`."""
        return self.log_prob(x, context)

    def log_prob(self, x: Tensor, context: Tensor | None = None, *, trace: str | None = None) -> Tensor:
        """The log-density at `x`, `[*batch, *features]`. A context, `[*batch, size]`, broadcasts with it."""
        path = self.transport(x, (1.0, 0.0), context, trace=trace)
        return self.noise_log_prob(path.points[-1]) + path.log_det[-1]

    def sample(self, n: int | Sequence[int] = (), context: Tensor | None = None) -> Tensor:
        """Draws `[n, *features]`, or `[n, *batch, *features]` for a batch of contexts. No gradients."""
        with torch.no_grad():
            return self.rsample(n, context)

    def rsample(self, n: int | Sequence[int] = (), context: Tensor | None = None) -> Tensor:
        """Like `sample`, but differentiable."""
        return self.to_data(self.sample_noise(n, context), context)

    def rsample_and_log_prob(
        self, n: int | Sequence[int] = (), context: Tensor | None = None, *, trace: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """Differentiable samples and their log-densities, from one solve."""
        z = self.sample_noise(n, context)
        path = self.transport(z, (0.0, 1.0), context, trace=trace)
        return path.points[-1], self.noise_log_prob(z) - path.log_det[-1]

    def to_data(self, z: Tensor, context: Tensor | None = None) -> Tensor:
        """Carries noise at t = 0 to t = 1, with no trace."""
        return self._carry(z, (0.0, 1.0), context, None, False).points[-1]

    def to_noise(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The inverse of `to_data`."""
        return self._carry(x, (1.0, 0.0), context, None, False).points[-1]

    def transport(
        self,
        z: Tensor,
        t: Tensor | Sequence[float],
        context: Tensor | None = None,
        *,
        trace: str | None = None,
        regularize: bool = False,
    ) -> Transport:
        """Carries `z` from `t[0]` through the other times. `regularize` integrates the regularisers too."""
        if trace is None:
            trace = "exact" if self.trace == "hutchinson" and not self.training else self.trace
        return self._carry(z, t, context, self._resolve(trace), regularize)

    def distribution(self, context: Tensor | None = None) -> torch.distributions.Distribution:
        """A view of this flow, given `context`, as a `Distribution`. It shares the flow's parameters."""
        return FlowDistribution(self, context)

    def sample_noise(self, n: int | Sequence[int] = (), context: Tensor | None = None) -> Tensor:
        """Standard normal points, shaped as `sample`'s are, in the flow's dtype and on its device."""
        like = next(x for x in chain(self.parameters(), [self._origin]) if x.is_floating_point())
        batch = () if context is None else context.shape[:-1]
        shape = (*(n if isinstance(n, Sequence) else [n]), *batch, *self.event_shape)
        return torch.randn(shape, dtype=like.dtype, device=like.device)

    def noise_log_prob(self, z: Tensor) -> Tensor:
        """The log-density at t = 0."""
        squares = z.square().flatten(-len(self.event_shape)).sum(-1)
        return -0.5 * (squares + self.event_shape.numel() * math.log(2 * math.pi))

    def rows(self, x: Tensor, context: Tensor | None) -> tuple[torch.Size, list[Tensor]]:
        """The batch shape; and `x` and the context, if any, broadcast and with one batch dimension."""
        rank = len(self.event_shape)
        if not isinstance(x, Tensor) or x.shape[-rank:] != self.event_shape:
            found = f"have shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"are a {type(x).__name__}"
            raise InputError(f"The points {found}. Give a tensor that ends in {tuple(self.event_shape)}.")
        batch = x.shape[:-rank]
        parts = [(x, self.event_shape)]
        if context is not None:
            try:
                batch = torch.broadcast_shapes(batch, context[..., 0].shape)
            except (RuntimeError, IndexError, TypeError) as error:
                raise InputError(
                    f"The context must be a tensor [..., size] that broadcasts with the batch {tuple(batch)}."
                ) from error
            parts.append((context, context.shape[-1:]))
        return batch, [part.expand(*batch, *end).reshape(-1, *end) for part, end in parts]

    def _resolve(self, trace: str) -> str:
        if trace not in _TRACES:
            raise InputError(f"Unknown trace {trace!r}. Choose one of {', '.join(_TRACES)}.")
        closed = has_closed_form(self.field)
        if trace == "closed" and not closed:
            raise InputError('The field\'s class defines no with_trace method. Use trace="exact".')
        return ("closed" if closed else "autodiff") if trace == "exact" else trace

    def _carry(self, z: Tensor, t: Any, context: Tensor | None, trace: str | None, costs: bool) -> Transport:
        if torch.is_inference_mode_enabled():  # A trace needs autograd, which cannot use inference tensors.
            with torch.inference_mode(False), torch.no_grad():
                return self._carry(_copy(z), _copy(t), _copy(context), trace, costs)
        batch, (z, *args) = self.rows(z, context)
        z = z if z.is_floating_point() else z.to(self.sample_noise(0).dtype)
        group = self._group(len(z))
        try:
            points, log_det, cost = self._solve(z, t, args, trace, costs, group)
        except SolveError:
            if group == 1:
                raise
            points, log_det, cost = self._solve(z, t, args, trace, costs, 1)  # This names the row at fault.
        points = points.reshape(len(points), *batch, *self.event_shape)
        return Transport(points, log_det.reshape(len(points), *batch), cost.reshape(batch))

    def _group(self, rows: int) -> int:
        """How many rows share a clock."""
        group = getattr(self.field, "rows_per_clock", 1) if has_closed_form(self.field) else 1
        while group > 4 and rows < group * _FEWEST_CLOCKS:
            group //= 2
        plain = all(isinstance(self.options[name], float) for name in ("rtol", "atol"))
        plain = plain and not {"per_sample", "on_failure", "stops"} & set(self.options)
        return group if plain and self.running_cost is None and rows >= group * _FEWEST_CLOCKS else 1

    def _solve(
        self, z: Tensor, t: Any, args: list[Tensor], trace: str | None, costs: bool, group: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = len(z)
        options = self.options.copy()
        weights = (self.kinetic, self.jacobian) if costs else (0.0, 0.0)
        dynamics = FlowDynamics(self.field, trace, weights, self.running_cost if costs else None, group > 1)
        state = [z, z.new_zeros(rows)] if trace else [z]
        args = [draw_probe(z, self.noise), *args] if dynamics.probed else args
        if group > 1:
            state, args = ([_fold(x, group) for x in tensors] for tensors in (state, args))
            # A clock's error is a root mean square, in which one row's counts for 1/√group.
            options |= {name: _tightened(options[name], group, z) for name in ("rtol", "atol")}
        if any(weights) or dynamics.extra_cost is not None:
            options["running_cost"] = dynamics.cost
        reason = ""
        if trace == "autodiff" and self.event_shape.numel() > _MOST_UNROLLED and options["backend"] == "auto":
            options["backend"] = "eager"
            reason = "the trace has too many terms to compile"
        solution = solve(dynamics, tuple(state), t, args=args, **options)
        # Tensors made under torch.func would keep the module from being copied.
        self.stats = None if is_transformed() else solution.stats
        self.backend = solution.backend
        self.backend_reason = reason or solution.backend_reason
        ys = [y.flatten(1, 2)[:, :rows] if group > 1 else y for y in solution.ys]
        cost = z.new_zeros(rows)
        if solution.cost is not None:
            direction = (solution.ts[-1] - solution.ts[0]).detach().sign().to(z)
            cost = solution.cost.flatten()[:rows] * direction
        return ys[0], ys[1] if trace else z.new_zeros(ys[0].shape[:2]), cost


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _fold(x: Tensor, group: int) -> Tensor:
    """`[rows, ...]` as `[clocks, group, ...]`, padded with copies of the last row."""
    spare = -len(x) % group
    if spare:
        x = torch.cat([x, x[-1:].expand(spare, *x.shape[1:])])
    return x.reshape(-1, group, *x.shape[1:])


def _tightened(tolerance: float, group: int, like: Tensor) -> float:
    """`tolerance` / √group, but no closer to the rounding error than it was."""
    return min(tolerance, max(tolerance / math.sqrt(group), 16 * torch.finfo(like.dtype).eps))


class FlowDistribution(Distribution):
    """A flow as a `Distribution`. Its batch shape is that of the context."""

    has_rsample = True

    def __init__(self, flow: CNF, context: Tensor | None, batch_shape: Sequence[int] = ()) -> None:
        if context is not None:
            batch_shape = torch.broadcast_shapes(batch_shape, context.shape[:-1])
        self.flow = flow
        self.context = context
        super().__init__(torch.Size(batch_shape), flow.event_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> "FlowDistribution":
        return FlowDistribution(self.flow, self.context, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.flow.to_data(self.flow.sample_noise((*sample_shape, *self.batch_shape)), self.context)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.flow.log_prob(value, self.context)
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))
