"""The likelihood and its gradient for a 2-D flow of width 64 at batch 512, beside torchdiffeq, zuko, diffrax.

    python -m benchmarks.flow_speed [--fields planar mlp] [--steps N]

Each field is first trained a little, so that it is as hard to solve as in practice. Every library gets the
same weights, points and exact trace; errors are against a float64 solve. A peer is timed at the tolerance of
1e-5 in each of its modes, and odeflow at the loosest tolerance that makes its own errors no larger than those
of that peer's fastest mode. The optimiser's update, the same for all, is left out.
"""

import argparse
import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchdiffeq
import zuko
from torch import Tensor, nn

from benchmarks.timing import measure
from odeflow.nn import CNF, PlanarField
from odeflow.nn.flows.traces import has_closed_form
from odeflow.paper.flows.targets import draw
from odeflow.workflows.training.loop import Plan, cosine, seeded, train

WIDTH, BATCH, TOLERANCE = 64, 512, 1e-5
LADDER = (1e-4, 5e-5, 2e-5, 1e-5, 5e-6, 2e-6, 1e-6)
Step = Callable[[], tuple[Any, Any]]
"""Gives each point's log-density, and the gradients of minus their mean."""


class Perceptron(nn.Module):
    """A field as a user would write it, with no closed form for its trace."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(3, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2)
        )

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.net(torch.cat([z, t.expand(len(z), 1)], 1))


def _normal(z: Any) -> Any:
    return -0.5 * (z * z).sum(-1) - math.log(2 * math.pi)


def _torch_step(field: nn.Module, log_prob: Callable[[], Tensor]) -> Step:
    def step() -> tuple[Tensor, Any]:
        value = log_prob()
        return value.detach(), torch.autograd.grad(-value.mean(), list(field.parameters()))

    return step


def odeflow_step(field: nn.Module, x: Tensor, tolerance: float, backend: str = "native") -> Step:
    flow = CNF(field, 2, rtol=tolerance, atol=tolerance, backend=backend)
    return _torch_step(field, lambda: flow.log_prob(x))


def _with_trace(field: Any, t: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    if has_closed_form(field):
        return field.with_trace(t, z)
    with torch.enable_grad():
        z = z if z.requires_grad else z.detach().requires_grad_()
        velocity = field(t, z)
        rows = [torch.autograd.grad(velocity[:, i].sum(), z, create_graph=True)[0] for i in range(2)]
    return velocity, rows[0][:, 0] + rows[1][:, 1]


def torch_peers(field: nn.Module, x: Tensor) -> Iterator[tuple[str, str, Step]]:
    tolerances, parameters = {"rtol": TOLERANCE, "atol": TOLERANCE}, list(field.parameters())
    start = (x, torch.zeros(len(x)))

    def by_torchdiffeq(odeint: Callable[..., Any]) -> Tensor:
        times = torch.tensor([1.0, 0.0])
        z, log_det = odeint(lambda t, state: _with_trace(field, t, state[0]), start, times, **tolerances)
        return _normal(z[-1]) + log_det[-1]

    def by_zuko() -> Tensor:
        rates = lambda t, z, _: _with_trace(field, t, z)  # noqa: E731
        z, log_det = zuko.utils.odeint(rates, start, 1.0, 0.0, parameters, **tolerances)
        return _normal(z) + log_det

    adjoint = partial(
        torchdiffeq.odeint_adjoint, adjoint_params=parameters, adjoint_options={"norm": "seminorm"}
    )
    yield "torchdiffeq", "backprop", _torch_step(field, partial(by_torchdiffeq, torchdiffeq.odeint))
    yield "torchdiffeq", "adjoint", _torch_step(field, partial(by_torchdiffeq, adjoint))
    yield "zuko", "adjoint", _torch_step(field, by_zuko)


def _jax_network(weights: list[Any], x: Any) -> Any:
    w1, b1, w2, b2, w3, b3 = weights
    return jnp.tanh(jnp.tanh(x @ w1.T + b1) @ w2.T + b2) @ w3.T + b3


def _jax_planar(t: Any, state: Any, weights: list[Any]) -> Any:
    w, b, u, gate = jnp.split(_jax_network(weights, (2 * t - 1)[None]).reshape(6, WIDTH), [2, 3, 5])
    u, units = u * jax.nn.sigmoid(gate) / WIDTH**0.5, jnp.tanh(state[0] @ w + b[0])
    return units @ u.T, (1 - units**2) @ (u * w).sum(0)


def _jax_perceptron(t: Any, state: Any, weights: list[Any]) -> Any:
    z = state[0]
    clock = jnp.broadcast_to(t, (*z.shape[:-1], 1))
    velocity, push = jax.linearize(lambda z: _jax_network(weights, jnp.concatenate([z, clock], -1)), z)
    return velocity, sum(push(jnp.broadcast_to(jnp.eye(2)[i], z.shape))[..., i] for i in range(2))


def diffrax_peers(field: nn.Module, x: Tensor) -> Iterator[tuple[str, str, Step]]:
    weights, points = [jnp.asarray(p.detach().numpy()) for p in field.parameters()], jnp.asarray(x.numpy())
    term = diffrax.ODETerm(_jax_planar if isinstance(field, PlanarField) else _jax_perceptron)
    control = diffrax.PIDController(rtol=TOLERANCE, atol=TOLERANCE)

    def log_prob(weights: list[Any], x: Any) -> Any:
        start = (x, jnp.zeros(x.shape[:-1]))
        z, log_det = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 1.0, 0.0, None, start, weights, stepsize_controller=control, max_steps=256
        ).ys
        return _normal(z[-1]) + log_det[-1]

    def jitted(function: Callable[..., Any]) -> Step:
        def loss(weights: list[Any], x: Any) -> Any:
            value = function(weights, x)
            return -value.mean(), value

        gradient = jax.jit(jax.grad(loss, has_aux=True))
        return lambda: jax.block_until_ready(gradient(weights, points))[::-1]

    yield "diffrax", "one clock", jitted(log_prob)
    yield "diffrax", "vmapped", jitted(jax.vmap(log_prob, (None, 0)))


class Result(NamedTuple):
    seconds: float
    value_error: float
    gradient_error: float


def _flat(step: Step) -> tuple[np.ndarray, np.ndarray]:
    value, gradients = step()
    return np.asarray(value), np.concatenate([np.asarray(g).ravel() for g in gradients])


def _report(name: str, step: Step, truth: tuple[np.ndarray, np.ndarray]) -> Result:
    timing, (value, gradient) = measure(step), _flat(step)
    error = np.linalg.norm(gradient - truth[1]) / np.linalg.norm(truth[1])
    result = Result(timing.median, float(np.abs(value - truth[0]).max()), float(error))
    print(f"  {name:<26}{1e3 * timing.median:9.1f}{result.value_error:16.1e}{error:16.1e}", flush=True)
    return result


def compare(name: str, steps: int) -> None:
    with seeded(0):
        field = PlanarField(2, WIDTH) if name == "planar" else Perceptron()
        x = draw("two moons", torch.rand(BATCH), torch.randn(BATCH, 2))
    flow = CNF(field, 2)
    plan = Plan(steps, 128, schedule=cosine(steps), clip=5.0, label=None)
    train(flow, lambda batch: -flow.log_prob(draw("two moons", batch.rand(), batch.randn(2))), 128, plan)
    truth = _flat(odeflow_step(copy.deepcopy(field).double(), x.double(), 1e-9, "eager"))
    print(f"{name:<28}{'ms':>9}{'worst log_prob':>16}{'gradient':>16}")
    ours = [_report(f"odeflow at {tol:g}", odeflow_step(field, x, tol), truth) for tol in LADDER]
    peers: dict[str, list[Result]] = {}
    for peer, mode, step in (*torch_peers(field, x), *diffrax_peers(field, x)):
        peers.setdefault(peer, []).append(_report(f"{peer}, {mode}", step, truth))
    for peer, results in peers.items():
        best = min(results)
        fair = [
            r for r in ours if r.value_error <= best.value_error and r.gradient_error <= best.gradient_error
        ]
        same = best.seconds / ours[LADDER.index(TOLERANCE)].seconds
        equal = f"{best.seconds / fair[0].seconds:.1f}" if fair else "not reached"
        print(f"  {peer} / odeflow: {same:.1f} at 1e-5, {equal} at equal error")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fields", nargs="+", choices=["planar", "mlp"], default=["planar", "mlp"])
    parser.add_argument("--steps", type=int, default=300, help="training steps before the timing")
    arguments = parser.parse_args()
    for name in arguments.fields:
        compare(name, arguments.steps)


if __name__ == "__main__":
    main()
