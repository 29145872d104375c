"""A neural SDE by 200 Euler steps, beside a jitted JAX scan and torchsde.

    python -m benchmarks.sde_speed [--cases small ...] [--device cuda]

All get the same weights, take the same steps, and draw their noise in the timed call. Each peer is timed in
all its modes, and the fastest stands for it. Their paths differ from odeflow's, so each is also run once on
odeflow's increments, and its outputs and gradient are compared. For one core, use `taskset -c 0`.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchsde
from torch import Tensor, nn

import odeflow
from benchmarks.memory import peak_and_time
from benchmarks.timing import figures, in_turns, measure

STEPS = 200


class Case(NamedTuple):
    """The widths of the drift and the diffusion. If the latter's last is the larger, the noise is general."""

    drift: list[int]
    diffusion: list[int]
    batch: int
    outputs: int = 11


CASES = {
    "small": Case([4, 32, 4], [4, 32, 4], 1024),
    "deep": Case([4, 32, 32, 4], [4, 32, 4], 1024),
    "eight": Case([8, 32, 8], [8, 32, 8], 1024),
    "general": Case([6, 48, 6], [6, 24, 18], 500),
    "every": Case([4, 32, 4], [4, 32, 4], 1024, STEPS + 1),
    "single": Case([4, 32, 4], [4, 32, 4], 1),
    "wide": Case([32, 128, 128, 32], [32, 128, 32], 256),
}


def _network(widths: list[int]) -> nn.Sequential:
    parts = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*parts[:-1])


class Sde(nn.Module):
    """As a user of torchsde writes it."""

    sde_type = "ito"

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.drift = _network(case.drift)
        self.diffusion = _network(case.diffusion)
        self.noise_type = "diagonal" if case.diffusion[-1] == case.drift[-1] else "general"

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.drift(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        g = self.diffusion(y).sigmoid()
        return g if self.noise_type == "diagonal" else g.view(*y.shape, -1)


class Mode(NamedTuple):
    """One way to run a library: for the outputs alone, and for the gradient of their mean square."""

    name: str
    forward: Callable[[], Any]
    gradient: Callable[[], Any]


def _torch_mode(name: str, sde: Sde, solve: Callable[[], Tensor]) -> Mode:
    weights = list(sde.parameters())
    return Mode(name, torch.no_grad()(solve), lambda: torch.autograd.grad(solve().square().mean(), weights))


def odeflow_mode(sde: Sde, y0: Tensor, t: Tensor, seed: int | None = None, **options: Any) -> Mode:
    noise = odeflow.Noise(sde.g, sde.noise_type, seed=seed)
    options = {"method": "euler", "step_size": 1 / STEPS} | options
    return _torch_mode("", sde, lambda: odeflow.solve(sde.f, y0, t, noise=noise, **options).ys)


class _Given(torchsde.BaseBrownian):
    """A path that is known at the ends of the steps."""

    levy_area_approximation = "none"

    def __init__(self, path: Tensor) -> None:
        self.path = path

    shape = property(lambda self: self.path.shape[1:])
    dtype = property(lambda self: self.path.dtype)
    device = property(lambda self: self.path.device)

    def __call__(self, start: Tensor, end: Tensor) -> Tensor:
        return self.path[round(float(end) * STEPS)] - self.path[round(float(start) * STEPS)]

    def __repr__(self) -> str:
        return "Given"


def torchsde_modes(sde: Sde, y0: Tensor, t: Tensor, processes: int) -> Iterator[Mode]:
    """By backpropagation, which is faster than its adjoint."""

    def solve(**hint: float) -> Tensor:
        path = torchsde.BrownianInterval(0.0, 1.0, (len(y0), processes), device=y0.device, **hint)
        return torchsde.sdeint(sde, y0, t, path, "euler", 1 / STEPS)

    yield _torch_mode("default", sde, solve)
    yield _torch_mode("told its step", sde, lambda: solve(dt=1 / STEPS))


def _jax_network(layers: list[Any], x: Any) -> Any:
    for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
        x = jnp.tanh(x @ weight.T + bias)
    return x @ layers[-2].T + layers[-1]


def jax_mode(sde: Sde, y0: Tensor, t: Tensor, processes: int, name: str, path: Tensor | None = None) -> Mode:
    """The noise is drawn `"ahead"` for all steps, or `"in the scan"`; or it is that of the `path`."""
    nets = sde.drift, sde.diffusion
    weights = [[jnp.asarray(x.numpy(force=True)) for x in net.parameters()] for net in nets]
    lead = len(t) - 1, STEPS // (len(t) - 1)
    shape = len(y0), processes

    def solve(weights: Any, y0: Any, key: Any) -> Any:
        def step(y: Any, given: Any) -> tuple[Any, None]:
            w = jax.random.normal(given, shape) * STEPS**-0.5 if name == "in the scan" else given
            g = jax.nn.sigmoid(_jax_network(weights[1], y))
            kick = g * w if sde.noise_type == "diagonal" else (g.reshape(*y.shape, -1) * w[:, None]).sum(2)
            return y + _jax_network(weights[0], y) / STEPS + kick, None

        def leg(y: Any, given: Any) -> tuple[Any, Any]:
            return (jax.lax.scan(step, y, given)[0],) * 2

        if path is not None:
            noise = jnp.asarray(path.diff(dim=0).numpy(force=True)).reshape(*lead, *shape)
        elif name == "ahead":
            noise = jax.random.normal(key, lead + shape) * STEPS**-0.5
        else:
            noise = jax.random.split(key, lead)
        return jnp.concatenate([y0[None], jax.lax.scan(leg, y0, noise)[1]])

    given = weights, jnp.asarray(y0.numpy(force=True)), jax.random.key(0)
    forward = jax.jit(solve)
    gradient = jax.jit(jax.grad(lambda *given: jnp.mean(solve(*given) ** 2)))
    ready = jax.block_until_ready
    return Mode(name, lambda: ready(forward(*given)), lambda: ready(gradient(*given)))


def _results(mode: Mode) -> list[np.ndarray]:
    def flat(parts: Any) -> np.ndarray:
        arrays = [x.numpy(force=True) if torch.is_tensor(x) else x for x in jax.tree.leaves(parts)]
        return np.concatenate([np.ravel(x) for x in arrays])

    return [flat(mode.forward()), flat(mode.gradient())]


def _print_differences(sde: Sde, y0: Tensor, t: Tensor, processes: int) -> None:
    """Relative ones of the outputs and the gradient, on one path."""
    noise = odeflow.Noise(lambda t, y: 1.0, seed=0)
    ends = np.arange(STEPS + 1) / STEPS
    w0 = y0.new_zeros(len(y0), processes)
    path = odeflow.solve(lambda t, y: 0 * y, w0, ends, noise=noise, step_size=1 / STEPS).ys
    own = _results(odeflow_mode(sde, y0, t, seed=0))
    peers = {
        "JAX": jax_mode(sde, y0, t, processes, "given", path),
        "torchsde": _torch_mode(
            "", sde, lambda: torchsde.sdeint(sde, y0, t, _Given(path), "euler", 1 / STEPS)
        ),
    }
    for name, mode in peers.items():
        gaps = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(own, _results(mode), strict=True)]
        print(f"  differs from {name:<9}{gaps[0]:8.1e} / {gaps[1]:.1e}")


def _fastest(modes: list[Mode], call: str) -> tuple[str, Callable[[], Any]]:
    mode = min(modes, key=lambda mode: measure(getattr(mode, call), 0.3).median)
    return mode.name, getattr(mode, call)


def compare(name: str, device: str) -> None:
    torch.manual_seed(0)
    case = CASES[name]
    sde = Sde(case).to(device)
    y0 = torch.randn(case.batch, case.drift[0]).to(device)
    t = torch.linspace(0, 1, case.outputs, device=device)
    processes = case.drift[0] if sde.noise_type == "diagonal" else case.diffusion[-1] // case.drift[0]
    between = torch.linspace(0, 1, case.outputs + 1, device=device)
    libraries = {
        "odeflow": [odeflow_mode(sde, y0, t)],
        "JAX": [jax_mode(sde, y0, t, processes, mode) for mode in ("ahead", "in the scan")],
        "torchsde": list(torchsde_modes(sde, y0, t, processes)),
        "odeflow, its default method": [odeflow_mode(sde, y0, t, method=None)],
        "odeflow, outputs between steps": [odeflow_mode(sde, y0, between)],
        "odeflow, eager": [odeflow_mode(sde, y0, t, backend="eager")],
    }
    backend = odeflow.solve(sde.f, y0, t, noise=odeflow.Noise(sde.g, sde.noise_type), step_size=1).backend
    print(f"{name} runs on {backend}: ms forward / with the gradient, and times odeflow's", flush=True)
    best = [[_fastest(modes, call) for modes in libraries.values()] for call in ("forward", "gradient")]
    seconds = np.array([in_turns([call for _, call in chosen], 3) for chosen in best])
    for place, library in enumerate(libraries):
        own = seconds[:, place]
        modes = " / ".join(chosen[place][0] for chosen in best).strip(" /")
        print(f"  {library:<32}{figures(1e3 * own):>16}{figures(own / seconds[:, 0]):>16}  {modes}")
    _print_differences(sde, y0, t, processes)


def print_memory() -> None:
    """Of the first case's gradient on the CPU."""
    case = CASES["small"]
    sde, y0, t = Sde(case), torch.randn(case.batch, case.drift[0]), torch.linspace(0, 1, case.outputs)

    def peer(steps: int) -> Mode:
        return _torch_mode("", sde, lambda: torchsde.sdeint(sde, y0, t, method="euler", dt=1 / steps))

    print("peak MB with the gradient, for 200 / 2,000 steps")
    libraries = {"odeflow": lambda steps: odeflow_mode(sde, y0, t, step_size=1 / steps), "torchsde": peer}
    for name, mode in libraries.items():
        mode(STEPS).gradient()
        print(f"  {name:<10}{figures([peak_and_time(mode(n).gradient, 3)[0] for n in (STEPS, 10 * STEPS)])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="*", choices=list(CASES), default=list(CASES))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    jax.config.update("jax_default_matmul_precision", "highest")
    for name in arguments.cases:
        compare(name, arguments.device)
    if arguments.device == "cpu":
        print_memory()


if __name__ == "__main__":
    main()
