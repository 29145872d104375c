"""What the stiff methods share: consistent starts, and control of the error between a step's ends."""

import numpy as np
import torch
from torch import Tensor

from odeflow.control.defect import CHECKED_AT, NEGLIGIBLE, SLACK
from odeflow.field.system import System
from odeflow.linalg.jacobian import equilibrated
from odeflow.linalg.linearization import Blocks, Linearization, linearize
from odeflow.linalg.newton import EXACT_ORDERS, Function, damped_newton, through_root
from odeflow.methods.base import ErrorEstimate, Interpolant, Method, Point, Step, Trial
from odeflow.methods.explicit.runge_kutta import nonzero, weighted_sum
from odeflow.problem.errors import InputError
from odeflow.torch_private.transforms import is_transformed, to_host

_ERROR_ORDER = 4


class StiffMethod(Method):
    """A method for M·y′ = f whose stages all solve with M - γhJ (Hairer and Wanner II, chapter VI)."""

    is_stiff = True
    order = 5
    error_order = _ERROR_ORDER
    gamma: float

    def start(self, system: System, t: Tensor, y: Tensor, is_adaptive: bool) -> Point:
        # The binding learns what the field reads from its first two calls, so neither may be a Jacobian's.
        system(t, y)
        point = super().start(system, t, y, is_adaptive)
        point = point if system.problem.terms.mass is None else _consistent(system, t, y)
        return point._replace(memory=(y.new_zeros(2, system.clocks, 1),))

    def trial(
        self,
        step: Step,
        start: Point,
        end: Point,
        path: Interpolant,
        deviation: Tensor,
        blocks: Blocks,
        solve: Function,
    ) -> Trial:
        """The trial whose error is `deviation`, or that of its interpolant if this is larger.

        A stiff component lands on its slow path however long the step, so the ends say nothing of what lies
        between. There the defect d = f(u) - M·u′ of the interpolant u is measured: γh (M - γhJ)⁻¹ d tends to
        the error of u as the stiffness grows. It costs one evaluation.
        """
        assert start.slope is not None
        if blocks.mass is not None:  # A start that could not be made consistent has a slope of NaN.
            end = end._replace(y=end.y + 0 * start.slope.detach())
        error = step.norm(deviation, start.y, end.y).detach()[:, None]
        worst = error if step.system.clocks > 1 else error.amax(0, keepdim=True)
        now = torch.stack([worst.clamp_min(NEGLIGIBLE), step.h.detach().abs()])

        def estimate() -> ErrorEstimate:
            orders = np.arange(path.weights.shape[1])
            mean = weighted_sum(nonzero(path.weights @ CHECKED_AT ** (orders + 1)), path.slopes)
            speed = weighted_sum(nonzero(path.weights @ ((orders + 1) * CHECKED_AT**orders)), path.slopes)
            (t,) = step.times(np.array([CHECKED_AT]))
            defect = step.system(t, torch.addcmul(start.y, step.h, mean)) - blocks.times_mass(speed)
            between = step.norm(self.gamma / SLACK * step.h * solve(defect), start.y, end.y)
            expected = error * _trend(start.memory[0], now, _ERROR_ORDER)
            order = torch.full_like(between, _ERROR_ORDER)
            return ErrorEstimate(error[:, 0].maximum(between), expected[:, 0].maximum(between), order)

        return Trial(end._replace(memory=(now,)), lambda: path, estimate, lambda: deviation)


def _trend(before: Tensor, now: Tensor, order: int) -> Tensor:
    """By how much the error's coefficient grew between two steps, each given as its error and its size.

    Expecting as much again spares the rejections on the way into a sharp turn (Gustafsson's controller).
    """
    growth = now[0] / before[0] * (before[1] / now[1]) ** (order + 1)
    return growth.where(now[0] > NEGLIGIBLE, 1).nan_to_num(1, 1).clamp_min(1)


def needs_graph(step: Step, start: Point) -> bool:
    """Whether derivatives can be taken through the start of this step."""
    tensors = [start.y, start.slope, step.h, step.system.problem.terms.mass]
    is_recorded = is_transformed() or any(x is not None and x.requires_grad for x in tensors)
    return step.derivatives > 0 and is_recorded


def _consistent(system: System, t: Tensor, given: Tensor) -> Point:
    """The point that satisfies the algebraic equations, and has the same M·y as the given one."""
    blocks = Blocks(system)
    algebraic = blocks.algebraic()
    zero = given.new_zeros(1, 1)

    def residual(y: Tensor) -> Tensor:
        return system(t, y).where(algebraic, blocks.times_mass(y - given))

    def solver_at(y: Tensor) -> Function:
        return linearize(system, blocks, t, y, False, False).solver(zero)

    floor = given.new_tensor(torch.finfo(given.dtype).tiny ** 0.25)
    y, found = damped_newton(residual, solver_at, given, floor, system.clocks)
    linear = linearize(system, blocks, t, y, False, True)
    found = found & _is_regular(linear).reshape(system.clocks, -1).all(1, keepdim=True)
    if torch.is_grad_enabled() or is_transformed():
        # Failed clocks get M = I and no residual, so that they put no NaN into the gradients of the others.
        with torch.no_grad():
            safe = _without_failures(linear, found)
            solve = safe.solver(zero)
            velocity = safe.velocity(linear.value.where(found, 0)).detach()

        def exact(y: Tensor) -> Tensor:
            """A zero row of M has a gradient too, through its term of M·y′."""
            return (residual(y) - blocks.times_mass(velocity).where(algebraic, 0)).where(found, 0)

        y = through_root(y, exact, solve, EXACT_ORDERS)
    return Point(y, system(t, y).where(found, torch.nan))


def _is_regular(linear: Linearization) -> Tensor:
    """Per group, whether the algebraic equations determine their unknowns. Raises if they do in none."""
    mass = linear.mass().detach()
    matrix = mass.where((mass != 0).any(-1, keepdim=True), linear.matrix)
    values = torch.linalg.svdvals(equilibrated(matrix)[0])
    regular = values[:, -1] > 4 * torch.finfo(mass.dtype).eps * values[:, 0]
    if not to_host(regular.any() | ~linear.value.isfinite().all()):
        raise InputError(
            "The algebraic equations do not determine the algebraic variables: the index is higher than 1, "
            "or their Jacobian is singular at this state. Differentiate the constraints until those "
            "variables appear in them, or start from another guess (y0; for solve_implicit, ydot0 too)."
        )
    return regular


def _without_failures(linear: Linearization, found: Tensor) -> Linearization:
    """The linearization, with a regular matrix for the clocks that have no consistent state."""
    mass = linear.mass().detach()
    null = torch.linalg.svd(mass).Vh
    # Singular vectors come in falling order, so the k-th zero row takes the k-th vector from the end.
    rank_from_end = (mass == 0).all(-1).cumsum(-1).clamp_min(1)
    stand_in = null.gather(-2, (mass.shape[-1] - rank_from_end)[..., None].expand_as(null))
    return linear._replace(matrix=linear.matrix.where(found[..., None], stand_in))
