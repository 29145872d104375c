"""Trains a continuous or a discrete planar flow, each as carefully as the other."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from odeflow.control.controller import Controller
from odeflow.nn.flows.cnf import CNF
from odeflow.nn.flows.fields import PlanarField
from odeflow.paper.flows.planar import PlanarFlow
from odeflow.workflows.training.loop import Minibatch, Plan, ResumeFile, cosine, fingerprint, seeded, train
from odeflow.workflows.training.soap import Soap

NAMES = {"cnf": "CNF", "planar": "Planar flow"}
BATCH = 128
Loss = Callable[[nn.Module, Minibatch, float], Tensor]
"""Its last argument is the share of the training that is done."""


class _Settings(NamedTuple):
    """SOAP's rate and weight decay, and a CNF's tolerance. The paper's 1e-5 is the one that scores it."""

    rate: float
    decay: float = 0.0
    tolerance: float = 1e-5


_PAPER = _Settings(1e-2)


def _settings(kind: str, size: int) -> _Settings:
    """Without decay, a narrow CNF that splits a density grows ever stiffer, until its training fails."""
    if kind == "planar":
        return _Settings(3e-2 if size <= 8 else 1e-2)
    if size <= 2:
        return _Settings(3e-3, 0.3, 1e-3)
    return _Settings(5e-3, 0.05, 1e-3) if size <= 8 else _Settings(5e-3, 0.0, 1e-4)


class Budget(NamedTuple):
    """Steps for each model."""

    cnf: int
    planar: int

    def __str__(self) -> str:
        return f"{self.cnf:,} steps for a CNF, {self.planar:,} for a planar flow"


DEFAULT = Budget(10_000, 30_000)
"""The paper's steps for a CNF, and enough that a planar flow trains for longer."""
FULL = Budget(10_000, 500_000)


@dataclasses.dataclass
class Trainer:
    """Keeps a checkpoint of each flow in `folder`, and gathers the `seconds` that each took to train.

    With `full`, the optimisers and the tolerance are the paper's.
    """

    budget: Budget
    full: bool
    seed: int
    device: torch.device
    folder: Path
    resume: bool
    seconds: dict[str, dict[str, dict[str, float]]] = dataclasses.field(default_factory=dict)
    _checkpoints: list[Path] = dataclasses.field(default_factory=list)

    def fit(self, name: str, kind: str, size: int, loss: Loss) -> nn.Module:
        """Trains a new flow on the target `name`."""
        settings = _PAPER if self.full else _settings(kind, size)
        model = self._build(kind, size, settings.tolerance)
        steps = getattr(self.budget, kind)
        label = f"{name}, {NAMES[kind]} {size}"
        path = self.folder / f"{name}-{kind}-{size}.checkpoint".replace(" ", "-")
        self._checkpoints.append(path)
        progress = train(
            model,
            lambda batch: loss(model, batch, batch.step / steps),
            BATCH,
            Plan(steps, BATCH, self.seed, settings.rate, cosine(steps), clip=5.0, label=label),
            optimizer=self._optimizer(kind, model, settings.decay),
            checkpoint=ResumeFile(path, fingerprint(steps, self.full, self.seed, settings), self.resume),
        )
        self.seconds.setdefault(name, {}).setdefault(kind, {})[str(size)] = progress.seconds
        return CNF(model.field, 2).eval() if isinstance(model, CNF) else model

    def finish(self) -> None:
        for path in self._checkpoints:
            path.unlink(missing_ok=True)

    def _build(self, kind: str, size: int, tolerance: float) -> nn.Module:
        with seeded(self.seed):
            if kind == "planar":
                return PlanarFlow(size).to(self.device)
            field = PlanarField(2, size).to(self.device)
        return CNF(field, 2, rtol=tolerance, atol=tolerance, controller=Controller(check_gradient=self.full))

    def _optimizer(self, kind: str, model: nn.Module, decay: float) -> torch.optim.Optimizer:
        if self.full:
            return (torch.optim.Adam if kind == "cnf" else torch.optim.RMSprop)(model.parameters())
        return Soap(model.parameters(), decay=decay)
