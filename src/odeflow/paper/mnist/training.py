"""How the networks of Table 1 are trained, and the solver's work along the way."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from odeflow.paper.mnist.data import SIDE, Digits
from odeflow.paper.mnist.models import METHODS, TOLERANCE, Classifier, block, build
from odeflow.workflows.training.checkpoints import Progress
from odeflow.workflows.training.loop import Minibatch, Plan, ResumeFile, cosine, fingerprint, seeded, train

BATCH = 128
SHORT_BATCH = 64
PROBES = 40
EPOCHS = {"mlp": 15, "resnet": 1.5, "rknet": 1.5, "odenet": 1.5}
PAPER_EPOCHS = 160
PAPER_DROPS = (60, 100, 140)


class Schedule(NamedTuple):
    """The paper's schedule if `full`, else a short one: Adam at a cosine rate, with smaller shifts.

    Its `repr`, name included, is part of the fingerprint by which `--resume` knows a stored run.
    """

    steps: int
    batch_size: int
    full: bool

    @classmethod
    def of(cls, name: str, images: int, steps: int | None, full: bool) -> "Schedule":
        epochs, batch_size = (PAPER_EPOCHS, BATCH) if full else (EPOCHS[name], SHORT_BATCH)
        return cls(steps or math.ceil(epochs * images / batch_size), batch_size, full)

    @property
    def padding(self) -> int:
        return 4 if self.full else 1

    def plan(self, seed: int, label: str) -> Plan:
        def staircase(step: int) -> float:
            return 0.1 ** sum(step * PAPER_EPOCHS >= epoch * self.steps for epoch in PAPER_DROPS)

        rate = 0.1 if self.full else 3e-3
        schedule = staircase if self.full else cosine(self.steps, min(50, self.steps // 10 + 1))
        every = math.ceil(self.steps / PROBES)
        return Plan(self.steps, self.batch_size, seed, rate, schedule, check_every=every, label=label)


def cropped(images: Tensor, padding: int, uniform: Tensor) -> Tensor:
    """A crop of the original size from each padded image, placed by its two numbers in [0, 1)."""
    offsets = (uniform * (2 * padding + 1)).long().to(images.device)
    windows = nn.functional.pad(images, [padding] * 4).unfold(2, SIDE, 1).unfold(3, SIDE, 1)
    return windows[torch.arange(len(images)), :, offsets[:, 0], offsets[:, 1]]


def nfe_on(model: Classifier, images: Tensor, method: str) -> int:
    """The evaluations that a forward pass takes with that method."""
    probe = block(model.field, method, TOLERANCE)
    probe(model.stem(images))
    assert probe.stats is not None
    return probe.stats.nfe


def fit(
    name: str, digits: Digits, schedule: Schedule, seed: int, device: torch.device, path: Path, resume: bool
) -> tuple[nn.Module, Progress]:
    """Trains one network, with its checkpoint at `path`. The ODE-Net's NFE is noted as it goes."""
    with seeded(seed):
        model = build(name).to(device)

    def loss(batch: Minibatch) -> Tensor:
        images = cropped(digits.pixels(batch.rows, device), schedule.padding, batch.rand(2))
        labels = digits.labels[batch.rows].to(device)
        return nn.functional.cross_entropy(model(images), labels, reduction="sum")

    def observe() -> dict[str, float]:
        assert isinstance(model, Classifier)
        images = digits.pixels(slice(SHORT_BATCH), device)
        return {method: nfe_on(model, images, method) for method in METHODS}

    return model, train(
        model,
        loss,
        len(digits.labels),
        schedule.plan(seed, name),
        optimizer=torch.optim.SGD(model.parameters(), momentum=0.9) if schedule.full else None,
        observe=observe if name == "odenet" else None,
        checkpoint=ResumeFile(path, fingerprint(name, *digits, schedule, seed), resume),
    )
