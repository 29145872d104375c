"""A neural CDE's training step, beside torchcde and jitted diffrax; and the time of long signals.

    python -m benchmarks.cde_speed [--cases spirals vowels irregular] [--steps N]

Each model is first trained a little. Every library gets the same weights and the same cubic path; errors are
against a float64 solve. A step is the loss and its gradient. The peers' coefficients are computed beforehand,
and odeflow's in every step. Each library is timed in all its modes, and for each level of error the fastest
mode that reaches it, in the outputs and in the gradient, stands for that library.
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
import torchcde
from torch import Tensor
from torch.nn.functional import one_hot

import odeflow
from benchmarks.timing import figures, in_turns, measure
from odeflow.nn import NeuralCDE

LEVELS = (1e-2, 1e-3, 1e-4)
TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
STEPS_PER_PIECE = (1, 2, 4, 8)
Step = Callable[[], tuple[Any, Any]]
"""Gives the outputs, and the gradients of their squared error."""


class Case(NamedTuple):
    model: NeuralCDE
    times: Tensor
    values: Tensor
    labels: Tensor


def _walks(length: int, batch: int, channels: int, classes: int) -> tuple[Tensor, Tensor]:
    """Noisy waves whose frequency is the label."""
    labels = torch.randint(classes, (batch,))
    angles = torch.linspace(0, 2, length)[:, None, None] * (1 + labels[:, None]) + 6 * torch.rand(
        batch, channels
    )
    return angles.sin() + 0.1 * torch.randn(length, batch, channels), labels


def spirals() -> Case:
    """The sizes of torchcde's own example: which way does a spiral turn?"""
    times = torch.linspace(0, 4 * math.pi, 100)
    labels = torch.arange(32) % 2
    angles = times[:, None] * (1 - 2 * labels) + 2 * math.pi * torch.rand(32)
    values = torch.stack([angles.cos(), angles.sin()], 2) / (1 + 0.5 * times[:, None, None])
    return Case(NeuralCDE(2, 8, 2, width=128), times, values + 0.01 * torch.randn_like(values), labels)


def vowels() -> Case:
    """The sizes of examples/vowels.py."""
    return Case(NeuralCDE(12, 32, 9, width=32), torch.arange(29) / 10, *_walks(29, 32, 12, 9))


def irregular() -> Case:
    """Uneven times, and a wider network."""
    times = (0.01 + 0.08 * torch.rand(50)).cumsum(0)
    return Case(NeuralCDE(5, 32, 4, width=128), times, *_walks(50, 128, 5, 4))


CASES = {case.__name__: case for case in (spirals, vowels, irregular)}


def _loss(outputs: Any, targets: Any) -> Any:
    """No cross-entropy, whose gradient is mostly rounding once it saturates."""
    return ((outputs - targets) ** 2).mean()


def _targets(case: Case) -> Tensor:
    return one_hot(case.labels, case.model.readout.out_features).float()


def _torch_step(case: Case, outputs: Callable[[], Tensor]) -> Step:
    targets = _targets(case)

    def step() -> tuple[Tensor, Any]:
        scores = outputs()
        return scores.detach(), torch.autograd.grad(_loss(scores, targets), list(case.model.parameters()))

    return step


def odeflow_step(case: Case, **options: Any) -> Step:
    model = copy.copy(case.model)
    model.options = options
    return _torch_step(case, lambda: model(case.times, case.values))


def _grid(times: Tensor, parts: int) -> Tensor:
    inner = times[:-1, None] + times.diff()[:, None] * torch.arange(parts) / parts
    return torch.cat([inner.flatten(), times[-1:]])


def odeflow_modes(case: Case) -> Iterator[tuple[str, Step]]:
    longest = case.times.diff().max().item()
    yield "default", odeflow_step(case)
    for tolerance in TOLERANCES:
        yield f"tsit5 at {tolerance:g}", odeflow_step(case, rtol=tolerance, atol=tolerance)
    for method in ("midpoint", "rk4", "tsit5"):
        for parts in STEPS_PER_PIECE:
            stops = _grid(case.times, parts) if parts > 1 else None
            yield (
                f"{method}, {parts} a piece",
                odeflow_step(case, method=method, step_size=longest, stops=stops),
            )


def torchcde_modes(case: Case) -> Iterator[tuple[str, Step]]:
    """By backpropagation, which is faster than its default, the adjoint. That is timed once."""
    model = case.model
    data = model.path(case.times, case.values).values.transpose(0, 1)
    coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(data, case.times)

    def field(t: Tensor, z: Tensor) -> Tensor:
        return model.field(z).view(*z.shape, -1)

    def outputs(**options: Any) -> Tensor:
        path = torchcde.CubicSpline(coefficients, case.times)
        z = torchcde.cdeint(path, field, model.initial(data[:, 0]), path.interval, **options)
        return model.readout(z[:, -1])

    def step(**options: Any) -> Step:
        return _torch_step(case, partial(outputs, **{"adjoint": False} | options))

    yield "default", step(adjoint=True, adjoint_params=list(model.field.parameters()))
    for tolerance in TOLERANCES:
        yield f"dopri5 at {tolerance:g}", step(rtol=tolerance, atol=tolerance, options={"step_t": case.times})
    for method in ("midpoint", "rk4"):
        for parts in STEPS_PER_PIECE:
            options = {"grid_constructor": lambda *_, parts=parts: _grid(case.times, parts)}
            yield f"{method}, {parts} a piece", step(method=method, options=options)


def diffrax_modes(case: Case) -> Iterator[tuple[str, Step]]:
    weights = [jnp.asarray(x.detach().numpy()) for x in case.model.parameters()]
    data = jnp.asarray(case.model.path(case.times, case.values).values.numpy())
    times = jnp.asarray(case.times.numpy())
    targets = jnp.asarray(_targets(case).numpy())
    coefficients = diffrax.backward_hermite_coefficients(times, data)

    def rates(t: Any, z: Any, arguments: Any) -> Any:
        (w1, b1, w2, b2), path = arguments
        matrix = jnp.tanh(jax.nn.silu(z @ w1.T + b1) @ w2.T + b2).reshape(*z.shape, -1)
        return (matrix * path.derivative(t)[:, None]).sum(2)

    def step(solver: Any, control: Any, most_steps: int) -> Step:
        def loss(weights: list[Any], coefficients: Any) -> Any:
            path = diffrax.CubicInterpolation(times, coefficients)
            z0 = data[0] @ weights[0].T + weights[1]
            z = diffrax.diffeqsolve(
                diffrax.ODETerm(rates),
                solver,
                times[0],
                times[-1],
                None,
                z0,
                (weights[2:6], path),
                stepsize_controller=control,
                max_steps=most_steps,
                adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=most_steps),
            ).ys[-1]
            scores = z @ weights[6].T + weights[7]
            return _loss(scores, targets), scores

        gradient = jax.jit(jax.grad(loss, has_aux=True))
        return lambda: jax.block_until_ready(gradient(weights, coefficients))[::-1]

    for tolerance in TOLERANCES:
        control = diffrax.PIDController(rtol=tolerance, atol=tolerance, step_ts=times)
        yield f"tsit5 at {tolerance:g}", step(diffrax.Tsit5(), control, 16 * len(times))
    for solver in (diffrax.Midpoint(), diffrax.Bosh3(), diffrax.Tsit5()):
        for parts in STEPS_PER_PIECE[:3]:
            grid = jnp.asarray(_grid(case.times, parts).numpy())
            name = f"{type(solver).__name__.lower()}, {parts} a piece"
            yield name, step(solver, diffrax.StepTo(grid), len(grid) - 1)


class Result(NamedTuple):
    seconds: float
    error: float
    mode: str
    step: Step


def _flat(step: Step) -> list[np.ndarray]:
    outputs, gradients = step()
    return [np.asarray(outputs).ravel(), np.concatenate([np.asarray(x).ravel() for x in gradients])]


def _results(name: str, modes: Iterator[tuple[str, Step]], truth: list[np.ndarray]) -> list[Result]:
    results = []
    for mode, step in modes:
        errors = [
            np.linalg.norm(x - true) / np.linalg.norm(true)
            for x, true in zip(_flat(step), truth, strict=True)
        ]
        results.append(Result(measure(step, 0.3).median, max(errors), mode, step))
        print(
            f"  {name:<10}{mode:<22}{1e3 * results[-1].seconds:9.1f}{errors[0]:10.1e}{errors[1]:10.1e}",
            flush=True,
        )
    return results


def _train(model: NeuralCDE, draw: Callable[[], Case], steps: int) -> None:
    """On other batches than the one that is timed, whose gradient would otherwise all but vanish."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        batch = draw()
        optimizer.zero_grad()
        _loss(model(batch.times, batch.values), _targets(batch)).backward()
        optimizer.step()


def compare(name: str, steps: int) -> None:
    torch.manual_seed(0)
    case = CASES[name]()
    _train(case.model, CASES[name], steps)
    exact = case._replace(model=copy.deepcopy(case.model).double(), times=case.times.double())
    truth = _flat(odeflow_step(exact, rtol=1e-9, atol=1e-11))
    print(f"{name:<34}{'ms':>9}{'outputs':>10}{'gradient':>10}")
    libraries = {"odeflow": odeflow_modes, "torchcde": torchcde_modes, "diffrax": diffrax_modes}
    results = {library: _results(library, modes(case), truth) for library, modes in libraries.items()}
    for level in LEVELS:
        fair = {library: [x for x in own if x.error <= level] for library, own in results.items()}
        best = {library: min(own, key=lambda x: x.seconds) for library, own in fair.items() if own}
        seconds = in_turns([result.step for result in best.values()])
        for (library, result), own in zip(best.items(), seconds, strict=True):
            ratio = own / seconds[0]
            print(f"  within {level:g}: {library:<10}{result.mode:<22}{1e3 * own:9.1f} ms{ratio:7.1f}")


def _long_solve(times: Tensor, values: Tensor) -> Tensor:
    u = odeflow.Signal(times, values)
    return odeflow.solve(lambda t, y: u(t) - y, torch.zeros(8, 2), [0, len(times)]).ys[-1]


def long_signals() -> None:
    """Eight rows of y′ = u(t) - y in float32, each with uneven times of its own and two channels of noise."""
    print("samples: µs for each, forward / with the gradient of the values")
    for count in (1000, 10_000, 100_000):
        torch.manual_seed(0)
        times = torch.arange(count)[:, None] + 0.8 * torch.rand(count, 8)
        values = torch.randn(count, 8, 2, requires_grad=True)
        solve = partial(_long_solve, times, values)
        calls = torch.no_grad()(solve), lambda solve=solve: solve().sum().backward()
        print(f"  {count:>7}: {figures([1e6 * measure(call).median / count for call in calls])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="*", choices=list(CASES), default=list(CASES))
    parser.add_argument("--steps", type=int, default=100, help="training steps before the timing")
    arguments = parser.parse_args()
    for name in arguments.cases:
        compare(name, arguments.steps)
    long_signals()


if __name__ == "__main__":
    main()
