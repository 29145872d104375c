"""What both compiled backends need: a traced field, a tableau and `solve`'s own control."""

import torch
from torch import Tensor

from odeflow.control.controller import Controller
from odeflow.control.norm import ErrorNorm
from odeflow.integrate.options import Options
from odeflow.problem.problem import Problem
from odeflow.torch_private.transforms import is_transformed


def compiled_refusal(problem: Problem, options: Options, like: Tensor) -> str | None:
    """Why neither of them can run this, for a state that is where `like` is."""
    if is_transformed():
        return "torch.func and forward-mode differentiation need the eager backend"
    if options.method.tableau is None:
        return f"the method {options.method.name!r} takes more than the explicit Tableau that compiles"
    if torch.is_autocast_enabled("cpu" if like.is_cpu else like.device.type):
        return "autocast is on"
    if problem.schedule.dense or problem.terms.controlled:
        return "dense output and controlled terms need the eager backend"
    if options.observer or options.norm is not ErrorNorm or type(options.controller) is not Controller:
        return "callbacks, a custom norm and a subclass of Controller need the eager backend"
    if options.grid or options.perturb or options.forced_step:
        return "a forced min_step, and a grid that is uneven, perturbed or learned, need the eager backend"
    return None
