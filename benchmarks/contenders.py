"""Each library on each workload, behind one interface: a forward call and a gradient call."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import odeflow
import odeflow.torchdiffeq
from benchmarks import workloads
from odeflow.paper.mnist.models import ConvolutionalField


@dataclass
class Workload:
    """A problem, in PyTorch and in JAX.

    Attributes:
        jax_field: `field(t, y, weights)`, on the batch or on one row.
        flops: Per row, of one evaluation's matrix products.
    """

    field: nn.Module
    y0: Tensor
    t: Tensor
    tolerance: float
    jax_field: Callable[..., Any]
    jax_weights: Any
    flops: int


class Calls(NamedTuple):
    """`forward` gives the outputs; `gradient` differentiates their mean square by the weights."""

    forward: Callable[[], Any]
    gradient: Callable[[], Any]


def _jax_mlp(mlp: workloads.Mlp, t: Any, y: Any, layers: Any) -> Any:
    import jax
    import jax.numpy as jnp

    functions = {"gelu": partial(jax.nn.gelu, approximate=False)}
    if mlp.widths[0] > mlp.widths[-1]:
        y = jnp.concatenate([y, jnp.full_like(y[..., :1], jnp.sin(t))], -1)
    for (weight, bias), name in zip(layers, mlp.activations, strict=False):
        y = functions.get(name, getattr(jax.nn, name))(y @ weight.T + bias)
    return y @ layers[-1][0].T + layers[-1][1]


def _jax_lorenz(t: Any, state: Any, _: Any) -> Any:
    import jax.numpy as jnp

    x, y, z = state[..., 0], state[..., 1], state[..., 2]
    return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)


def _jax_convolutional(t: Any, y: Any, weights: Any) -> Any:
    import jax
    import jax.numpy as jnp

    def norm(x: Any, index: int) -> Any:
        groups = jax.nn.standardize(x.reshape(len(x), 32, -1), -1, epsilon=1e-5).reshape(x.shape)
        scale, shift = (weights[f"norms.{index}.{name}"][:, None, None] for name in ("weight", "bias"))
        return groups * scale + shift

    x = y.reshape(-1, *y.shape[-3:])
    for index in range(2):
        x = jnp.concatenate([jnp.full_like(x[:, :1], t), jax.nn.relu(norm(x, index))], 1)
        x = jax.lax.conv(x, weights[f"convs.{index}.weight"], (1, 1), "SAME")
        x = x + weights[f"convs.{index}.bias"][:, None, None]
    return norm(x, 2).reshape(y.shape)


def workload(name: str, device: str, batch: int | None = None) -> Workload:
    """The workload of that name: one of `workloads.MLPS`, "conv" or "lorenz"."""
    torch.manual_seed(0)
    if name == "conv":
        field = ConvolutionalField()
        weights = {key: value.numpy() for key, value in field.state_dict().items()}
        y0, t = torch.randn(batch or 128, 64, 6, 6), torch.tensor([0.0, 1.0])
        made = Workload(field, y0, t, 1e-3, _jax_convolutional, weights, 2 * 2 * 65 * 9 * 64 * 36)
    elif name == "lorenz":
        y0, t = 5 * torch.randn(batch or 100_000, 3) + torch.tensor([0, 0, 25]), torch.tensor([0.0, 1.0])
        made = Workload(workloads.Lorenz(), y0, t, 1e-5, _jax_lorenz, (), 0)
    else:
        mlp = workloads.MLPS[name]
        layers, start, times = workloads.drawn(mlp, batch)
        flops = sum(2 * weight.size for weight, _ in layers)
        y0, t = torch.from_numpy(start), torch.from_numpy(times)
        field = workloads.torch_field(mlp, layers)
        made = Workload(field, y0, t, mlp.tolerance, partial(_jax_mlp, mlp), layers, flops)
    made.field, made.y0, made.t = made.field.to(device), made.y0.to(device), made.t.to(device)
    return made


def _torch_calls(job: Workload, solve: Callable[[], Tensor]) -> Calls:
    weights = list(job.field.parameters())
    return Calls(torch.no_grad()(solve), lambda: torch.autograd.grad(solve().square().mean(), weights))


def ours(job: Workload, backend: str, tolerance: float, **options: Any) -> Calls:
    """The public call, with its defaults but for `options`."""
    options |= {"rtol": tolerance, "atol": tolerance, "backend": backend}
    return _torch_calls(job, lambda: odeflow.solve(job.field, job.y0, job.t, **options).ys)


def drop_in(job: Workload, backend: str, tolerance: float, function: str) -> Calls:
    """`odeint` or `odeint_adjoint` of odeflow.torchdiffeq."""
    call = partial(getattr(odeflow.torchdiffeq, function), options={"backend": backend})
    return _torch_calls(job, lambda: call(job.field, job.y0, job.t, rtol=tolerance, atol=tolerance))


def drop_in_adjoint(job: Workload, tolerance: float) -> Calls:
    """With the workload's tolerance forward, and this one backward."""
    options = {
        "rtol": job.tolerance,
        "atol": job.tolerance,
        "adjoint_rtol": tolerance,
        "adjoint_atol": tolerance,
    }
    return _torch_calls(job, lambda: odeflow.torchdiffeq.odeint_adjoint(job.field, job.y0, job.t, **options))


def torchdiffeq(job: Workload, function: str = "odeint") -> Calls:
    """Dormand-Prince. Backpropagation is faster than its adjoint on all of these."""
    call = getattr(importlib.import_module("torchdiffeq"), function)
    return _torch_calls(job, lambda: call(job.field, job.y0, job.t, rtol=job.tolerance, atol=job.tolerance))


def torchode(job: Workload) -> Calls:
    """Tsitouras 5 with backpropagation."""
    import torchode as to

    term = to.ODETerm(job.field)
    controller = to.IntegralController(atol=job.tolerance, rtol=job.tolerance, term=term)
    solver = to.AutoDiffAdjoint(to.Tsit5(term=term), controller).to(job.y0.device)
    problem = to.InitialValueProblem(y0=job.y0, t_eval=job.t.expand(len(job.y0), -1))
    return _torch_calls(job, lambda: solver.solve(problem).ys.transpose(0, 1))


def diffrax(job: Workload, mapped: bool) -> Calls:
    """Tsitouras 5, jitted, on the batch as one system or vmapped over its rows."""
    import diffrax as dx
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")
    weights, y0, t = jax.tree.map(jnp.asarray, (job.jax_weights, job.y0.cpu().numpy(), job.t.cpu().numpy()))
    controller = dx.PIDController(rtol=job.tolerance, atol=job.tolerance)

    def solve(weights: Any, y: Any) -> Any:
        options = {"saveat": dx.SaveAt(ts=t), "stepsize_controller": controller, "max_steps": 256}
        return dx.diffeqsolve(
            dx.ODETerm(job.jax_field), dx.Tsit5(), t[0], t[-1], None, y, weights, **options
        ).ys

    run = jax.vmap(solve, (None, 0), 1) if mapped else solve
    forward, gradient = jax.jit(run), jax.jit(jax.grad(lambda weights, y: jnp.mean(run(weights, y) ** 2)))
    return Calls(
        lambda: jax.block_until_ready(forward(weights, y0)),
        lambda: jax.block_until_ready(gradient(weights, y0)),
    )


def flat(values: Any) -> np.ndarray:
    """Outputs or gradients of either framework as one float64 vector."""
    if isinstance(values, dict):
        values = [
            values[key] for key in sorted(values, key=lambda key: (key[0] != "n", key[:7], key[-1] != "t"))
        ]
    if isinstance(values, tuple | list):
        return np.concatenate([flat(value) for value in values])
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values, dtype=float).ravel()
