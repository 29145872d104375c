"""Trains a network of Table 1, and notes the solver's work along the way."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from odeflow.nn.block import ODEBlock
from odeflow.paper.mnist.data import Digits
from odeflow.paper.mnist.models import METHODS, TOLERANCE, Classifier, block, build, loose_block, paper_block
from odeflow.paper.mnist.schedules import Schedule
from odeflow.workflows.training.checkpoints import Progress
from odeflow.workflows.training.loop import Minibatch, ResumeFile, fingerprint, seeded, train


def nfe_on(model: Classifier, images: Tensor, method: str) -> int:
    """The evaluations that a forward pass takes with that method."""
    probe = block(model.field, method, TOLERANCE)
    probe(model.stem(images))
    assert probe.stats is not None
    return probe.stats.nfe


def _set_solver(model: nn.Module, name: str, make: Callable[[nn.Module, str], ODEBlock]) -> None:
    if isinstance(model, Classifier) and isinstance(model.body, ODEBlock):
        model.body = make(model.field, name)


def fit(
    name: str, digits: Digits, schedule: Schedule, seed: int, device: torch.device, path: Path, resume: bool
) -> tuple[nn.Module, Progress]:
    """Trains one network, with its checkpoint at `path`. It comes back with the paper's tolerance."""
    with seeded(seed):
        model = build(name).to(device)

    def loss(batch: Minibatch) -> Tensor:
        scores = model(schedule.augmented(digits.pixels(batch.rows, device), batch))
        labels = digits.labels[batch.rows].to(device)
        smoothing = schedule.label_smoothing
        return nn.functional.cross_entropy(scores, labels, reduction="sum", label_smoothing=smoothing)

    def observe() -> dict[str, float]:
        assert isinstance(model, Classifier)
        images = digits.pixels(slice(schedule.batch_size), device)
        return {method: nfe_on(model, images, method) for method in METHODS}

    if not schedule.full:
        _set_solver(model, name, loose_block)
    progress = train(
        model,
        loss,
        len(digits.labels),
        schedule.plan(seed, name),
        optimizer=schedule.optimizer(name, model),
        observe=observe if name == "odenet" else None,
        checkpoint=ResumeFile(path, fingerprint(name, *digits, schedule, seed), resume),
    )
    _set_solver(model, name, paper_block)
    return model, progress
