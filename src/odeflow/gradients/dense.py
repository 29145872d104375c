"""The gradient of a dense output that a kernel has recorded.

Within a step the path is a polynomial, so its gradient is that of a few states of that step. A second solve
has those as outputs, and takes the same steps. Such a polynomial is only as good as its step, so the steps
are first tried on a loss without a pattern, as in rehearsal.py.
"""

from copy import copy

import torch

from odeflow.backends.protocol import Backend, Cotangents, Keep, PiecewisePath, Residuals
from odeflow.gradients.base import attach
from odeflow.gradients.outputs import taken, with_more_outputs
from odeflow.gradients.refinement import irregular, refined_reverse
from odeflow.gradients.rehearsal import solve_rehearsed
from odeflow.integrate.options import Options
from odeflow.problem.errors import BackendError, GradientError
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome


def solve_dense(problem: Problem, options: Options, backend: Backend, keep: Keep) -> Outcome:
    """With a gradient. Where no kernel takes it, that is plain autograd's, which keeps every step."""
    try:
        outcome = _from_nodes(problem, options, backend, keep, options.checks_gradient)
    except GradientError:  # It is raised again if the outcome is differentiated.
        outcome = None
    except BackendError as error:
        if backend.name != "auto":
            raise
        return _solve_plainly(problem, options, backend)._replace(reason=str(error))
    return outcome or _solve_plainly(problem, options, backend)


def _from_nodes(
    problem: Problem, options: Options, backend: Backend, keep: Keep, rehearses: bool
) -> Outcome | None:
    recorded = backend.compiled(problem, options)
    if recorded is None or not isinstance(recorded.path, PiecewisePath):
        return None
    plain = problem.with_schedule(dense=False, may_part=False)
    posed, places = with_more_outputs(plain, recorded.path.nodes())
    outcome, residuals = backend.forward(posed, options, keep)
    finer = _rehearsed(residuals) if residuals and rehearses else None
    if finer:
        return _from_nodes(problem, finer, backend, keep, rehearses=False)
    outcome = attach(outcome, residuals)
    count = len(problem.schedule.times)
    ys = [taken(leaf, places[:count]) for leaf in outcome.ys]
    at_nodes = [taken(leaf, places[count:]) for leaf in outcome.ys]
    path = recorded.path.differentiable(at_nodes, [leaf[-1].clone() for leaf in ys])
    return outcome._replace(ys=ys, path=path)


@torch.no_grad()
def _rehearsed(residuals: Residuals) -> Options | None:
    """The finer options that its gradient needs, if any. The solve's statistics show nothing of this."""
    twin = copy(residuals)
    twin.outcome = outcome = residuals.outcome._replace(stats=copy(residuals.outcome.stats))
    event_t = None if outcome.event_t is None else irregular(outcome.event_t)
    return refined_reverse(twin, Cotangents([irregular(y) for y in outcome.ys], event_t)).finer


def _solve_plainly(problem: Problem, options: Options, backend: Backend) -> Outcome:
    if options.checks_gradient:
        return solve_rehearsed(problem, options, backend)
    return attach(*backend.forward(problem, options, Keep(everything=True)))
