"""Figures 4 and 5: continuous planar flows against discrete ones, by density matching and by likelihood."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.nn.flows.cnf import CNF
from odeflow.nn.flows.fields import PlanarField
from odeflow.paper.flows import pictures as flow_pictures
from odeflow.paper.flows import targets as flow_targets
from odeflow.paper.flows.pictures import NAMES, REACH, SIDE, histogram
from odeflow.paper.flows.planar import PlanarFlow
from odeflow.paper.flows.targets import CURVES, ENERGIES, LogDensity, draw, square_grid
from odeflow.workflows.atomic import write_bytes
from odeflow.workflows.training.loop import Minibatch, Plan, cosine, seeded, train

WIDTHS, WIDEST = (2, 8, 32), 64
TIMES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
BATCH, SAMPLES, TEST_POINTS = 128, 40_000, 10_000
Images = dict[str, dict[str, np.ndarray]]


@dataclass(frozen=True)
class Budget:
    """Steps for each model: of Adam for a CNF, and of RMSprop for a discrete flow."""

    cnf: int
    planar: int

    def __str__(self) -> str:
        return f"{self.cnf:,} Adam steps for a CNF, {self.planar:,} RMSprop steps for a planar flow"


DEFAULT, FULL = Budget(1500, 3000), Budget(10_000, 500_000)


@dataclass(frozen=True)
class _Run:
    budget: Budget
    seed: int
    device: torch.device

    def build(self, kind: str, size: int) -> nn.Module:
        with seeded(self.seed):
            model = CNF(PlanarField(2, size), 2) if kind == "cnf" else PlanarFlow(size)
        return model.to(self.device)

    def fit(self, model: nn.Module, loss: Callable[[Minibatch, float], Tensor], label: str) -> None:
        """`loss` also gets the share of the training that is done."""
        continuous = isinstance(model, CNF)
        steps = self.budget.cnf if continuous else self.budget.planar
        optimizer = None if continuous else torch.optim.RMSprop(model.parameters())
        plan = Plan(steps, BATCH, self.seed, 1e-2, cosine(steps), clip=5.0, label=label)
        train(model, lambda batch: loss(batch, batch.step / steps), BATCH, plan, optimizer=optimizer)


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


def _match(run: _Run, kind: str, size: int, name: str, target: LogDensity) -> tuple[float, np.ndarray]:
    """Minimises KL(q‖p), and returns it with a histogram of q."""
    model = run.build(kind, size)

    def loss(batch: Minibatch, done: float) -> Tensor:
        z = batch.randn(2).to(run.device)
        x, log_det = _push(model, z, (0.0, 1.0))
        # The target starts out flattened, or the flow would settle on the first mode that it finds.
        return _normal(z) - log_det - min(1.0, 0.1 + 3 * done) * target(x)

    run.fit(model, loss, f"{name}, {NAMES[kind]} {size}")
    with torch.no_grad(), seeded(run.seed):
        z = torch.randn(SAMPLES, 2).to(run.device)
        x, log_det = _push(model, z, (0.0, 1.0))
    return float((_normal(z) - log_det - target(x)).mean()) + flow_targets.log_normalizer(target), histogram(
        x
    )


def density_matching(run: _Run) -> tuple[dict[str, Any], Images]:
    results: dict[str, Any] = {}
    images: Images = {}
    for name, target in ENERGIES.items():
        truth = (target(square_grid(REACH, SIDE)) - flow_targets.log_normalizer(target)).exp()
        results[name], images[name] = {kind: {} for kind in NAMES}, {"target": truth.numpy()}
        for kind, letter in zip(NAMES, "MK", strict=True):
            for size in WIDTHS:
                label = f"{NAMES[kind]}, {letter} = {size}"
                results[name][kind][str(size)], images[name][label] = _match(run, kind, size, name, target)
    return results, images


def _fit_data(run: _Run, kind: str, name: str) -> nn.Module:
    model = run.build(kind, WIDEST)

    def loss(batch: Minibatch, _: float) -> Tensor:
        return -_log_prob(model, draw(name, batch.rand(), batch.randn(2)).to(run.device))

    run.fit(model, loss, f"{name}, {NAMES[kind]} {WIDEST}")
    return model


def maximum_likelihood(run: _Run) -> tuple[dict[str, Any], Images, Images]:
    """The test NLL of each model, their densities, and each CNF's density and samples through time."""
    results: dict[str, Any] = {}
    images: Images = {}
    history: Images = {}
    grid = square_grid(REACH, SIDE).flatten(0, 1)

    def image(log_prob: Tensor) -> np.ndarray:
        return log_prob.exp().reshape(SIDE, SIDE).cpu().numpy()

    for name in CURVES:
        models = {kind: _fit_data(run, kind, name) for kind in NAMES}
        with torch.no_grad(), seeded(run.seed):
            test = draw(name, torch.rand(TEST_POINTS), torch.randn(TEST_POINTS, 2))
            results[name] = {"truth": -float(flow_targets.true_log_prob(name, test).mean())}
            images[name] = {"target": image(flow_targets.true_log_prob(name, grid))}
            for kind, model in models.items():
                results[name][kind] = -float(_log_prob(model, test.to(run.device)).mean())
                images[name][NAMES[kind]] = image(_log_prob(model, grid.to(run.device)))
            flow = models["cnf"]
            assert isinstance(flow, CNF)
            densities = [_log_prob(flow, grid.to(run.device), t) for t in TIMES]
            samples = flow.transport(flow.sample_noise(SAMPLES), TIMES).points
        labels = [f"t = {t:g}" for t in TIMES]
        history[f"{name}: density"] = dict(zip(labels, map(image, densities), strict=True))
        history[f"{name}: samples"] = dict(zip(labels, map(histogram, samples), strict=True))
        results[name]["backend"] = flow.backend
    return results, images, history


def _print_tables(matching: dict[str, Any], likelihood: dict[str, Any], budget: Budget) -> None:
    print(f"Budget: {budget}; batches of {BATCH}.")
    print(f"{'KL(q‖p), nats':<26}" + "".join(f"{size:>8}" for size in WIDTHS))
    for name, models in matching.items():
        for kind, losses in models.items():
            print(f"{f'{name}, {NAMES[kind]}':<26}" + "".join(f"{value:8.3f}" for value in losses.values()))
    print(f"{f'Test NLL at {WIDEST}, nats':<26}{'CNF':>8}{'planar':>8}{'truth':>8}")
    for name, scores in likelihood.items():
        print(f"{name:<26}" + "".join(f"{scores[kind]:8.3f}" for kind in ("cnf", "planar", "truth")))


def run(
    out: Path, *, data: Path | None, steps: int | None, seed: int, device: torch.device, full: bool = False
) -> dict[str, Any]:
    """Runs both experiments. `steps` is for every model; `full` is the paper's budget."""
    budget = Budget(steps, steps) if steps else FULL if full else DEFAULT
    matching, matched = density_matching(_Run(budget, seed, device))
    likelihood, fitted, history = maximum_likelihood(_Run(budget, seed, device))
    pictures = {
        "density-matching": flow_pictures.gallery(matched, f"Density matching. {budget}"),
        "loss-against-width": flow_pictures.loss_against_width(matching, WIDTHS, str(budget)),
        "maximum-likelihood": flow_pictures.gallery(fitted, str(budget).replace(", ", ",\n")),
        "through-time": flow_pictures.gallery(
            history, f"CNFs of width {WIDEST}, {budget.cnf:,} steps", False
        ),
    }
    for name, picture in pictures.items():
        write_bytes(out / f"{name}.png", picture)
    _print_tables(matching, likelihood, budget)
    return {
        "steps": asdict(budget),
        "paper_steps": asdict(FULL),
        "batch_size": BATCH,
        "seed": seed,
        "density_matching_kl": matching,
        "maximum_likelihood_nll": likelihood,
    }
