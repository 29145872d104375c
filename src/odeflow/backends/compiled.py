"""What both compiled backends need: a traced field, a tableau and `solve`'s own control."""

import torch

from odeflow.control.controller import Controller
from odeflow.control.norm import ErrorNorm
from odeflow.integrate.options import Options
from odeflow.problem.problem import Problem
from odeflow.torch_private.transforms import is_transformed


def compiled_refusal(problem: Problem, options: Options, device: torch.device) -> str | None:
    """Why neither of them can run this."""
    if is_transformed():
        return "torch.func and forward-mode differentiation need the eager backend"
    if options.method.tableau is None:
        return f"the method {options.method.name!r} takes more than the explicit Tableau that compiles"
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    eager_only = {
        "dense output": problem.schedule.dense,
        "a controlled term": problem.terms.controlled,
        "an observer, such as a callback,": options.observer,
        "a custom norm": options.norm is not ErrorNorm,
        "a subclass of Controller": type(options.controller) is not Controller,
        "a grid that is uneven, perturbed or has a gradient": options.grid or options.perturb,
        "a forced min_step": options.forced_step,
    }
    return next((f"{what} needs the eager backend" for what, is_used in eager_only.items() if is_used), None)
