"""Kværnø's (2004) stiffly accurate ESDIRK method of order 5."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.linalg.linearization import Blocks, Linearization, linearize
from odeflow.linalg.newton import Function, SolverAt, through_root
from odeflow.methods.base import Interpolant, Point, Step, Trial
from odeflow.methods.explicit.runge_kutta import Weights, nonzero, weighted_sum
from odeflow.methods.implicit.stiff import StiffMethod, needs_graph
from odeflow.methods.order import conditions
from odeflow.torch_private.transforms import to_host

_GAMMA = 0.26
# The coefficients below the diagonal, as diffrax lists them.
# fmt: off
_BELOW = [
    [_GAMMA],
    [0.13, 0.84033320996790809],
    [0.22371961478320505, 0.47675532319799699, -0.06470895363112615],
    [0.16648564323248321, 0.10450018841591720, 0.03631482272098715, -0.13090704451073998],
    [0.13855640231268224, 0, -0.04245337201752043, 0.02446657898003141, 0.61943039072480676],
    [0.13659751177640291, 0, -0.05496908796538376, -0.04118626728321046, 0.62993304899016403,
     0.06962479448202728],
]
# fmt: on
A = np.array([[0] * 7, *([*row, _GAMMA, *[0] * (6 - len(row))] for row in _BELOW)])
_NODES = A.sum(1).round(15)
_INSIDE = (1 - np.cos(np.pi * np.arange(5) / 4)) / 2

_NEWTON_TOLERANCE = 0.03  # Of the step's tolerance.
_CHORD_ITERATIONS = 7
_FULL_ITERATIONS = 30


def _lagrange(nodes: np.ndarray, at: float) -> np.ndarray:
    """The weights that give a polynomial's value from those at the nodes."""
    orders = np.arange(len(nodes))
    return np.linalg.solve(nodes ** orders[:, None], at**orders)


def _predictor(stage: int) -> Weights:
    """A guess at a stage's slope from the three nearest before it. The last must repeat the sixth's state."""
    if stage == 6:
        return nonzero((A[5, :6] - A[6, :6]) / _GAMMA)
    nearest = np.argsort(np.abs(_NODES[:stage] - _NODES[stage]))[:3]
    return list(zip(nearest.tolist(), _lagrange(_NODES[nearest], _NODES[stage]).tolist(), strict=True))


def _interpolant() -> np.ndarray:
    """Weights of order 4 that combine the stages' states. Unlike slopes, those stay bounded when stiff."""
    rows, targets = zip(*(conditions(A, order) for order in range(1, 5)), strict=True)
    wanted = np.concatenate([np.outer(target, np.eye(4)[k]) for k, target in enumerate(targets)])
    lower = A[1:].T @ np.linalg.lstsq(np.concatenate(rows) @ A[1:].T, wanted[:, :-1], rcond=1e-10)[0]
    return np.column_stack([lower, A[-1] - lower.sum(1)])


_STAGES = [(nonzero(A[stage, :stage]), _predictor(stage)) for stage in range(1, 7)]
_WEIGHTS = _interpolant()
_ERROR = nonzero(A[6] - A[5])


class Kvaerno5(StiffMethod):
    """Six implicit stages M·kᵢ = f(t + cᵢh, y + h Σⱼ aᵢⱼkⱼ), with aᵢᵢ = γ, after an explicit first one.

    Newton's method solves them without autograd. Gradients go through the converged stages, by the implicit
    function theorem, and need only first derivatives of the field.
    """

    name = "kvaerno5"
    gamma = _GAMMA

    def attempt(self, step: Step, start: Point) -> Trial:
        assert start.slope is not None
        t, *later = step.times(_NODES)
        blocks = Blocks(step.system)
        linear = linearize(step.system, blocks, t, start.y, False, True)
        stages = _Stages(step, start, linear)
        slopes = [linear.velocity(start.slope if blocks.mass is None else start.slope.nan_to_num(0))]
        for node, t, (row, predictor) in zip(_NODES[1:], later, _STAGES, strict=True):
            known = torch.addcmul(start.y, step.h, weighted_sum(row, slopes))
            slopes.append(stages.slope(node, t, known, weighted_sum(predictor, slopes)))
        y = torch.addcmul(known, stages.weight, slopes[-1])
        if not stages.is_adaptive:
            y = y.where(~stages.failed, torch.nan)
        # An error of a hundred tolerances cuts the step to about a third.
        penalty = 100 * step.norm.scale(start.y, y).detach()
        deviation = (step.h * weighted_sum(_ERROR, slopes)).where(~stages.failed, penalty)
        end = Point(y, blocks.times_mass(slopes[-1]))
        path = Interpolant(slopes, _WEIGHTS)
        return self.trial(step, start, end, path, deviation, blocks, stages.solve)


class _Stages:
    """Solves the stages of one step. A clock's result does not depend on how long the others iterate.

    Attributes:
        failed: `[clocks, 1]`, where an iteration did not converge.
    """

    def __init__(self, step: Step, start: Point, linear: Linearization) -> None:
        self.step = step
        self.system = step.system
        self.blocks = linear.blocks
        self.is_adaptive = step.controller is not None
        self.uses_time = linear.rate is not None or linear.is_opaque
        self.has_graph = needs_graph(step, start)
        self.y = start.y.detach()
        self.weight = _GAMMA * step.h
        with torch.no_grad():
            self.solve = linear.solver(self.weight)
        self.failed = torch.zeros_like(step.h, dtype=torch.bool)

    def slope(self, node: float, t: Tensor, known: Tensor, guess: Tensor) -> Tensor:
        """The k with M·k = f(t, known + γh·k)."""
        field = self._field_beyond(node, t) if node > 1 and self.uses_time else lambda y: self.system(t, y)

        def residual(k: Tensor) -> Tensor:
            return self.blocks.times_mass(k) - field(torch.addcmul(known, self.weight, k))

        @torch.no_grad()
        def solver_at(k: Tensor) -> Function:
            y = torch.addcmul(known, self.weight, k)
            return linearize(self.system, self.blocks, t, y, False, False, field).solver(self.weight.detach())

        k = self._iterate(residual, solver_at, known.detach(), guess.detach())
        # A field that branches on t may read a parameter at this stage that it did not read at the start.
        if not self.has_graph and not (self.step.derivatives and residual(k).requires_grad):
            return k
        return through_root(k, residual, solver_at(k), self.step.derivatives)

    @torch.no_grad()
    def _iterate(self, residual: Function, solver_at: SolverAt, known: Tensor, k: Tensor) -> Tensor:
        """Adaptive steps keep the first Jacobian, and can retreat. Fixed ones renew it at each iteration."""
        weight = self.weight.detach()
        active = ~self.failed
        last = None
        goal = _NEWTON_TOLERANCE if self.is_adaptive else _NEWTON_TOLERANCE**2
        for _ in range(_CHORD_ITERATIONS if self.is_adaptive else _FULL_ITERATIONS):
            delta = (self.solve if self.is_adaptive else solver_at(k))(residual(k)).detach()
            size = self._size(weight * delta, torch.addcmul(known, weight, k))
            left = size
            stalled = ~size.isfinite()
            if last is not None:
                # The corrections to come sum to θ/(1 - θ) of this one, if each is θ times the last.
                left = size.where(size >= last / 2, size * size / (last - size))
                stalled = stalled | ((size >= last) & ((size <= 1) | self.is_adaptive))
            k = k - delta.where(active & ~stalled, 0)
            # A stall within the tolerance is rounding.
            self.failed = self.failed | (active & stalled & ~(size <= 1))
            active = active & ~stalled & (left > goal)
            last = size
            if not to_host(active.any()):
                return k
        self.failed = self.failed | active
        return k

    def _size(self, change: Tensor, y: Tensor) -> Tensor:
        sizes = self.step.norm(change, self.y, y)[:, None]
        return sizes if self.system.clocks > 1 else sizes.amax(0, keepdim=True)

    def _field_beyond(self, node: float, t: Tensor) -> Function:
        """The field at the third stage, which lies past the step's end.

        It may not be called past a stop or the last time, so there it is extrapolated from inside the step.
        """
        inside: Sequence[Tensor] = self.step.times(_INSIDE)
        ahead, span = ((x - inside[0]).detach().abs().reshape(-1, 1) for x in (t, inside[-1]))
        held = ahead < node * span - 8 * torch.finfo(t.dtype).eps * (t.detach().abs().reshape(-1, 1) + span)
        if not to_host(held.any()):
            return lambda y: self.system(t, y)
        terms = nonzero(_lagrange(_INSIDE, node))
        return lambda y: weighted_sum(terms, [self.system(s, y) for s in inside]).where(
            held, self.system(t, y)
        )
