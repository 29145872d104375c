"""What the compiled backends need of a problem and its options, before they look at its field."""

import torch
from torch import Tensor

from odeflow.control.controller import Controller
from odeflow.integrate.grid import inner_points
from odeflow.integrate.options import Options
from odeflow.problem.problem import Problem
from odeflow.torch_private.dispatch import is_observed
from odeflow.torch_private.transforms import is_transformed


def compiled_refusal(problem: Problem, options: Options, like: Tensor) -> str | None:
    """Why neither of them can run this, for a state that is where `like` is."""
    if is_transformed():
        return "torch.func and forward-mode differentiation need the eager backend"
    if options.method.scheme is None:
        return f"the method {options.method.name!r} does not compile. Explicit Runge-Kutta and rodas5 do"
    if torch.is_autocast_enabled("cpu" if like.is_cpu else like.device.type):
        return "autocast is on"
    if options.forced_step or type(options.controller) is not Controller:
        return "a forced min_step, and a subclass of Controller, need the eager backend"
    if is_observed() or type(like) not in (Tensor, torch.nn.Parameter):
        return "a mode, a subclass of Tensor or an outer solve is looking at each operation"
    return None


def kernel_refusal(options: Options) -> str | None:
    """Why, beyond that, no kernel can follow these options."""
    if getattr(options.norm, "row_allowance", None) is None:
        return "a custom norm needs the eager backend"
    if options.observer and getattr(options.observer, "duties", None) is None:
        return "callbacks need the eager backend"
    return None


def with_grid_as_stops(problem: Problem, options: Options) -> tuple[Problem, Options]:
    """The same solve, if it has a grid, as fixed steps so long that each lands on the next of its points."""
    if options.grid is None:
        return problem, options
    stops = inner_points(options.grid(problem))
    longest = 2 * abs(problem.schedule.times.item(-1) - problem.schedule.times.item(0))
    return problem.with_schedule(stops=stops, stops_are_grid=True), options._replace(
        grid=None, step_size=longest
    )
