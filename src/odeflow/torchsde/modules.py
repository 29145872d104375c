"""An SDE as torchsde's users write it, and its functions as `solve` takes them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.problem.errors import InputError
from odeflow.problem.noise import CALCULI, KINDS

Function = Callable[[Tensor, Tensor], Tensor]

USUAL_NAMES = {"drift": "f", "diffusion": "g", "prior_drift": "h", "drift_and_diffusion": "f_and_g"}

_SMALLEST_DIFFUSION = 1e-7
"""As in torchsde, `logqp` divides by no less."""


class BaseSDE(nn.Module):
    """A module with the attributes `noise_type` and `sde_type`. Any other object that has them will do."""

    def __init__(self, noise_type: str, sde_type: str) -> None:
        super().__init__()
        self.noise_type = noise_type
        self.sde_type = sde_type
        check_types(self)


class SDEIto(BaseSDE):
    """One whose `sde_type` is "ito"."""

    def __init__(self, noise_type: str) -> None:
        super().__init__(noise_type, "ito")


class SDEStratonovich(BaseSDE):
    """One whose `sde_type` is "stratonovich"."""

    def __init__(self, noise_type: str) -> None:
        super().__init__(noise_type, "stratonovich")


def check_types(sde: Any) -> None:
    for name, choices in (("noise_type", KINDS), ("sde_type", CALCULI)):
        if getattr(sde, name, None) not in choices:
            found = f"{name} {getattr(sde, name)!r}" if hasattr(sde, name) else f"no attribute {name}"
            raise InputError(f"The sde has {found}. Set it to one of {', '.join(choices)}.")


class Part:
    """One result of `f_and_g`. A kernel computes only that one."""

    def __init__(self, both: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], place: int) -> None:
        self.both = self.__wrapped__ = both
        self.place = place

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self.both(t, y)[self.place]


class Column:
    """The diffusion of scalar noise, without torchsde's last dimension of one process."""

    def __init__(self, diffusion: Function) -> None:
        self.diffusion = diffusion

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        g = self.diffusion(t, y)
        if g.shape != (*y.shape, 1):
            raise InputError(f"The diffusion has shape {tuple(g.shape)}. Scalar noise needs {(*y.shape, 1)}.")
        return g[..., 0]


def function_for(sde: Any, names: Mapping[str, str], role: str) -> Function:
    """The method that plays that role."""
    name = names.get(role, USUAL_NAMES[role])
    both = getattr(sde, names.get("drift_and_diffusion", "f_and_g"), None)
    place = {"drift": 0, "diffusion": 1}.get(role)
    prefers_both = "drift_and_diffusion" in names or not hasattr(sde, name)
    if prefers_both and both and place is not None and role not in names:
        return Part(both, place)
    if not hasattr(sde, name):
        products = " Products with the noise, as in g_prod, are not supported." * (role != "prior_drift")
        raise InputError(f'The sde has no method {name}. Add it, or pass names={{"{role}": ...}}.{products}')
    return getattr(sde, name)


class DriftWithKL:
    """That of the state `(y, KL)`, where KL′ = ½|u|² and diffusion·u = drift − prior_drift."""

    def __init__(self, drift: Function, prior_drift: Function, diffusion: Function) -> None:
        self.drift = self.__wrapped__ = drift
        self.prior_drift = prior_drift
        self.diffusion = diffusion

    def __call__(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        y, _ = state
        drift = self.drift(t, y)
        gap = drift - self.prior_drift(t, y)
        g = self.diffusion(t, y)
        if g.ndim == 3:
            u = (torch.linalg.pinv(g) * gap[:, None]).sum(2)
        else:
            u = gap / torch.where(g.abs() > _SMALLEST_DIFFUSION, g, _SMALLEST_DIFFUSION)
        return drift, u.square().sum(1) / 2


class DiffusionWithKL:
    """The KL has no noise."""

    def __init__(self, diffusion: Function) -> None:
        self.diffusion = diffusion

    def __call__(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, float]:
        return self.diffusion(t, state[0]), 0.0
