"""The paper's adjoint, as written and guarded, on a drug that is absorbed ever faster."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from odeflow.paper.plain_adjoint import plain_adjoint
from odeflow.problem.errors import DriftWarning
from odeflow.solve import solve
from odeflow.workflows.plots import BLUE, GREY, ORANGE, panels, png

RATES = (0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5)
SHOWN = 1
ELIMINATION = 0.1
DOSE = 1.0
_HOURS = torch.linspace(0, 24, 241, dtype=torch.float64)
_START = torch.tensor([DOSE, 0], dtype=torch.float64)


def exact_gradient(absorption: float) -> float:
    """The derivative of the last amount in the blood by the rate of elimination, from Bateman's function."""
    end = _HOURS[-1].item()
    gap = absorption - ELIMINATION
    slow = math.exp(-ELIMINATION * end)
    fast = math.exp(-absorption * end)
    return DOSE * absorption * ((slow - fast) / gap**2 - end * slow / gap)


def _model(absorption: float) -> tuple[Callable[[Tensor, Tensor], Tensor], Tensor]:
    """The field of the amounts in the gut and in the blood, and its rate of elimination."""
    rate = torch.tensor(ELIMINATION, dtype=torch.float64, requires_grad=True)
    return lambda t, z: torch.stack([-absorption * z[0], absorption * z[0] - rate * z[1]]), rate


def plain_gradient(absorption: float) -> tuple[float, Tensor, Tensor]:
    """By Algorithm 1. Returns the gradient, the path and the rebuilt path."""
    field, rate = _model(absorption)
    path = solve(field, _START, _HOURS).ys.detach()
    rebuilt, _, gradient = plain_adjoint(field, [rate], path[-1], _START.new_tensor([0, 1]), _HOURS).ys
    return gradient[-1].item(), path, rebuilt.flip(0)


def guarded_gradient(absorption: float) -> tuple[float, bool]:
    """By `gradient="adjoint"`. Returns the gradient, and whether it warned of drift."""
    field, rate = _model(absorption)
    ys = solve(field, _START, _HOURS[[0, -1]], gradient="adjoint").ys
    with warnings.catch_warnings(record=True, action="always", category=DriftWarning) as caught:
        (gradient,) = torch.autograd.grad(ys[-1, 1], rate)
    return gradient.item(), any(warning.category is DriftWarning for warning in caught)


def drift() -> tuple[dict[str, Any], bytes]:
    """Each gradient by the rate of absorption, per hour."""
    rows: dict[str, dict[float, float]] = {"exact": {}, "plain": {}, "guarded": {}, "warned": {}}
    for rate in RATES:
        rows["exact"][rate] = exact_gradient(rate)
        rows["plain"][rate] = plain_gradient(rate)[0]
        rows["guarded"][rate], rows["warned"][rate] = guarded_gradient(rate)
    return rows, _picture(rows, *plain_gradient(SHOWN)[1:])


def _picture(rows: dict[str, dict[float, float]], path: Tensor, rebuilt: Tensor) -> bytes:
    errors = {name: {r: abs(rows[name][r] / rows["exact"][r] - 1) for r in RATES} for name in rows}
    warned = [rate for rate in RATES if rows["warned"][rate]]
    with panels(1, 2, (3.8, 2.8)) as (figure, axes):
        blood, error = axes[0]
        blood.plot(_HOURS, path[:, 1], color=GREY, linewidth=3, label="solved forward")
        blood.plot(_HOURS, rebuilt[:, 1], color=ORANGE, label="rebuilt backward")
        blood.set(title=f"absorption {SHOWN} per hour", xlabel="hours", ylabel="in the blood", ylim=(-1, 1.5))
        blood.legend()
        error.semilogy(RATES, list(errors["plain"].values()), "o-", color=ORANGE, label="plain adjoint")
        error.semilogy(RATES, list(errors["guarded"].values()), ".-", color=BLUE, label="guarded")
        ring = {"markersize": 9, "fillstyle": "none", "color": BLUE, "label": "guarded, with a warning"}
        error.semilogy(warned, [errors["guarded"][rate] for rate in warned], "o", **ring)
        error.set(xlabel="absorption, per hour", ylabel="relative error of the gradient")
        error.legend(loc="upper left")
        return png(figure)
