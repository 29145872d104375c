"""Figures 4 and 5: continuous planar flows against discrete ones, by density matching and by likelihood."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.nn.flows.cnf import CNF
from odeflow.paper.flows.pictures import REACH, SIDE, gallery, histogram, loss_against_width
from odeflow.paper.flows.targets import (
    CURVES,
    ENERGIES,
    draw,
    log_normalizer,
    normal_lattice,
    square_grid,
    true_log_prob,
)
from odeflow.paper.flows.training import BATCH, DEFAULT, FULL, NAMES, Budget, Trainer
from odeflow.workflows.atomic import write_bytes
from odeflow.workflows.training.loop import Minibatch, seeded

WIDTHS = (2, 8, 32)
WIDEST = 64
TIMES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
SAMPLES = 100_000
TEST_POINTS = 10_000
_GRID = square_grid(REACH, SIDE).flatten(0, 1)
Images = dict[str, dict[str, np.ndarray]]


def _push(model: nn.Module, points: Tensor, t: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """The images and log |det|. A discrete flow has only the one direction that it is trained in."""
    if not isinstance(model, CNF):
        return model(points)
    path = model.transport(points, t)
    return path.points[-1], path.log_det[-1]


def _normal(z: Tensor) -> Tensor:
    return -0.5 * z.square().sum(-1) - math.log(2 * math.pi)


def _log_prob(model: nn.Module, x: Tensor, t: float = 1.0) -> Tensor:
    z, log_det = _push(model, x, (t, 0.0))
    return _normal(z) + log_det


def _sample(model: nn.Module, z: Tensor) -> tuple[Tensor, Tensor]:
    """The images of normal points, and their log-densities."""
    x, log_det = _push(model, z, (0.0, 1.0))
    return x, _normal(z) - log_det


def _image(log_prob: Tensor) -> np.ndarray:
    return log_prob.exp().reshape(SIDE, SIDE).cpu().numpy()


def _match(trainer: Trainer, name: str, kind: str, size: int) -> tuple[float, np.ndarray]:
    """Minimises KL(q‖p), and returns it with a histogram of q."""
    target = ENERGIES[name]

    def loss(model: nn.Module, batch: Minibatch, done: float) -> Tensor:
        x, log_q = _sample(model, normal_lattice(BATCH, batch.rand(2)[0]).to(trainer.device))
        # The target starts out flattened, or the flow would settle on the first mode that it finds.
        return log_q - min(1.0, 0.1 + 3 * done) * target(x)

    model = trainer.fit(name, kind, size, loss)
    with torch.no_grad(), seeded(trainer.seed):
        x, log_q = _sample(model, normal_lattice(SAMPLES, torch.rand(2)).to(trainer.device))
    return float((log_q - target(x)).cpu().double().mean()) + log_normalizer(target), histogram(x)


def density_matching(trainer: Trainer) -> tuple[dict[str, Any], Images]:
    results: dict[str, Any] = {name: {kind: {} for kind in NAMES} for name in ENERGIES}
    images: Images = {}
    for name, target in ENERGIES.items():
        images[name] = {"target": _image(target(_GRID) - log_normalizer(target))}
        for kind, letter in zip(NAMES, "MK", strict=True):
            for size in WIDTHS:
                label = f"{NAMES[kind]}, {letter} = {size}"
                results[name][kind][str(size)], images[name][label] = _match(trainer, name, kind, size)
    return results, images


def _fit_data(trainer: Trainer, name: str, kind: str) -> nn.Module:
    def loss(model: nn.Module, batch: Minibatch, _: float) -> Tensor:
        return -_log_prob(model, draw(name, batch.rand(), batch.randn(2)).to(trainer.device))

    return trainer.fit(name, kind, WIDEST, loss)


def maximum_likelihood(trainer: Trainer) -> tuple[dict[str, Any], Images, Images]:
    """The test NLL of each model, their densities, and each CNF's density and samples through time."""
    results: dict[str, Any] = {}
    images: Images = {}
    history: Images = {}
    grid = _GRID.to(trainer.device)
    for name in CURVES:
        models = {kind: _fit_data(trainer, name, kind) for kind in NAMES}
        with torch.no_grad(), seeded(trainer.seed):
            test = draw(name, torch.rand(TEST_POINTS), torch.randn(TEST_POINTS, 2))
            results[name] = {"truth": -float(true_log_prob(name, test).mean())}
            images[name] = {"target": _image(true_log_prob(name, _GRID))}
            for kind, model in models.items():
                results[name][kind] = -float(_log_prob(model, test.to(trainer.device)).mean())
                images[name][NAMES[kind]] = _image(_log_prob(model, grid))
            flow = models["cnf"]
            assert isinstance(flow, CNF)
            history[f"{name}: density"] = {f"t = {t:g}": _image(_log_prob(flow, grid, t)) for t in TIMES}
            samples = zip(TIMES, flow.transport(flow.sample_noise(SAMPLES), TIMES).points, strict=True)
            history[f"{name}: samples"] = {f"t = {t:g}": histogram(points) for t, points in samples}
        results[name]["backend"] = flow.backend
    return results, images, history


def _print_tables(matching: dict[str, Any], likelihood: dict[str, Any], budget: Budget) -> None:
    print(f"Budget: {budget}; batches of {BATCH}.")
    print(f"{'KL(q‖p), nats':<26}" + "".join(f"{size:>8}" for size in WIDTHS))
    for name, models in matching.items():
        for kind, losses in models.items():
            print(f"{f'{name}, {NAMES[kind]}':<26}" + "".join(f"{value:8.4f}" for value in losses.values()))
    print(f"{f'Test NLL at {WIDEST}, nats':<26}{'CNF':>8}{'planar':>8}{'truth':>8}")
    for name, scores in likelihood.items():
        print(f"{name:<26}" + "".join(f"{scores[kind]:8.3f}" for kind in ("cnf", "planar", "truth")))


def run(
    out: Path, *, steps: int | None, seed: int, device: torch.device, full: bool, resume: bool
) -> dict[str, Any]:
    """Runs both experiments. `steps` is for every model; `full` is the paper's budget."""
    budget = Budget(steps, steps) if steps else FULL if full else DEFAULT
    trainer = Trainer(budget, full, seed, device, out, resume)
    matching, matched = density_matching(trainer)
    likelihood, fitted, history = maximum_likelihood(trainer)
    write_bytes(out / "density-matching.png", gallery(matched, f"Density matching. {budget}"))
    write_bytes(out / "loss-against-width.png", loss_against_width(matching, WIDTHS, str(budget)))
    write_bytes(out / "maximum-likelihood.png", gallery(fitted, str(budget).replace(", ", ",\n")))
    title = f"CNFs of width {WIDEST}, {budget.cnf:,} steps"
    write_bytes(out / "through-time.png", gallery(history, title, common_scale=False))
    _print_tables(matching, likelihood, budget)
    trainer.finish()
    return {
        "steps": budget._asdict(),
        "paper_steps": FULL._asdict(),
        "batch_size": BATCH,
        "seed": seed,
        "density_matching_kl": matching,
        "maximum_likelihood_nll": likelihood,
        "training_seconds": trainer.seconds,
    }
