"""torchsde's two functions, as calls of `solve`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeflow.problem.errors import InputError
from odeflow.problem.noise import Noise
from odeflow.solve import solve
from odeflow.torchsde.modules import (
    USUAL_NAMES,
    Column,
    DiffusionWithKL,
    DriftWithKL,
    check_types,
    function_for,
)

_UNSUPPORTED = {
    "bm": "It draws its own paths. To repeat them, call torch.manual_seed before it",
    "adaptive": "It takes fixed steps of dt",
    "adjoint_adaptive": "Its gradient is the exact one of its fixed steps",
    "extra": "Its methods start anew in each call",
    "extra_solver_state": "Its methods start anew in each call",
}

_MOST_STEPS = 2**31


def _refuse(unknown: Mapping[str, Any], **given: Any) -> None:
    if unknown:
        raise InputError(f"odeflow.torchsde has no argument {next(iter(unknown))}. Leave it out.")
    for name, value in given.items():
        if value is not None and value is not False:
            raise InputError(f"odeflow.torchsde does not support {name}. {_UNSUPPORTED[name]}. Leave it out.")


def _check_keys(name: str, given: Mapping[str, Any] | None, known: Sequence[str]) -> None:
    for key in given or ():
        if key not in known:
            raise InputError(
                f"odeflow.torchsde does not support {name}[{key!r}]. It takes {', '.join(known)}."
            )


def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Tensor | Sequence[float],
    bm: None = None,
    method: str | None = None,
    dt: float | Tensor = 1e-3,
    adaptive: bool = False,
    rtol: float = 1e-5,
    atol: float = 1e-4,
    dt_min: float = 1e-5,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: None = None,
    **unknown: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Solves dy = sde.f(t, y) dt + sde.g(t, y) dW from `y0` `(B, d)`, and returns `(T, B, d)` at `ts`.

    The paths come from torch's generator. `rtol`, `atol` and `dt_min` have no effect on fixed steps, as in
    torchsde. `bm`, `adaptive`, `extra` and `extra_solver_state` are errors.

    Args:
        sde: Has `f`, `g`, `noise_type` and `sde_type`. `f_and_g` may stand for the first two.
        method: One that suits the noise. "srk" is for additive noise only.
        dt: The step size.
        options: May name the "backend". "grad_free" has no effect: Milstein's method always is.
        names: Other names for the "drift", "diffusion", "prior_drift" or "drift_and_diffusion".
        logqp: Also return the path KL from the prior drift `h` over each interval of `ts`, `(T - 1, B)`.
    """
    _refuse(unknown, bm=bm, adaptive=adaptive, extra=extra, extra_solver_state=extra_solver_state)
    _check_keys("options", options, ("backend", "grad_free"))
    _check_keys("names", names, list(USUAL_NAMES))
    check_types(sde)
    if not isinstance(y0, Tensor) or y0.ndim != 2:
        raise InputError("y0 must be a tensor of shape (batch, channels). odeflow.solve takes other states.")
    drift = function_for(sde, names or {}, "drift")
    given = function_for(sde, names or {}, "diffusion")
    diffusion = Column(given) if sde.noise_type == "scalar" else given
    noise = partial(Noise, kind=sde.noise_type, calculus=sde.sde_type)
    solver = partial(
        solve,
        t=_checked_times(ts, dt),
        method="sra1" if (method, sde.noise_type) == ("srk", "additive") else method,
        step_size=float(dt),
        max_steps=_MOST_STEPS,
        backend=(options or {}).get("backend", "auto"),
    )
    if not logqp:
        return solver(drift, y0, noise=noise(diffusion)).ys
    with_kl = DriftWithKL(drift, function_for(sde, names or {}, "prior_drift"), given)
    ys, kl = solver(with_kl, (y0, y0.new_zeros(len(y0))), noise=noise(DiffusionWithKL(diffusion))).ys
    return ys, kl.diff(dim=0)


def _checked_times(ts: Tensor | Sequence[float], dt: float | Tensor) -> Tensor:
    times = ts if isinstance(ts, Tensor) else torch.tensor(ts, dtype=torch.float64)
    if times.ndim != 1 or not (times.diff() > 0).all():
        raise InputError("ts must be 1-D and strictly increasing. odeflow.solve takes other times.")
    if times.requires_grad or getattr(dt, "requires_grad", False):
        raise InputError("A path with noise has no derivative by time. Detach ts and dt.")
    return times


def sdeint_adjoint(
    sde: Any,
    y0: Tensor,
    ts: Tensor | Sequence[float],
    bm: None = None,
    method: str | None = None,
    adjoint_method: str | None = None,
    dt: float | Tensor = 1e-3,
    adaptive: bool = False,
    adjoint_adaptive: bool = False,
    rtol: float = 1e-5,
    adjoint_rtol: float = 1e-5,
    atol: float = 1e-4,
    adjoint_atol: float = 1e-4,
    dt_min: float = 1e-5,
    options: Mapping[str, Any] | None = None,
    adjoint_options: Mapping[str, Any] | None = None,
    adjoint_params: Sequence[Tensor] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: None = None,
    **unknown: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same as `sdeint`, whose gradient is already exact and in flat memory.

    So there is no backward solve to set up. `adjoint_adaptive` is an error, and the other `adjoint_`
    arguments have no effect: every tensor that the sde reads gets its gradient, in `adjoint_params` or not.
    """
    _refuse(unknown, adjoint_adaptive=adjoint_adaptive)
    given = options, names, logqp, extra, extra_solver_state
    return sdeint(sde, y0, ts, bm, method, dt, adaptive, rtol, atol, dt_min, *given)
