"""The two ways to train the networks of Table 1: the paper's, and a short one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from odeflow.paper.mnist.data import SIDE
from odeflow.workflows.training.loop import Minibatch, Plan, one_cycle
from odeflow.workflows.training.soap import Soap

BATCH = 128
SHORT_BATCH = 64
PROBES = 40
EPOCHS = {"mlp": 15, "resnet": 3, "rknet": 3, "odenet": 3}
PAPER_EPOCHS = 160
PAPER_DROPS = (60, 100, 140)
PAPER_PADDING = 4

_TURN = 0.16  # Radians.
_STRETCH = 0.08
_SHEAR = 0.08
_SHIFT = 1.6  # Pixels.


class Schedule(NamedTuple):
    """The paper's schedule if `full`, else one cycle of SOAP on warped images with smoothed labels.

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
    def label_smoothing(self) -> float:
        return 0.0 if self.full else 0.1

    def plan(self, seed: int, label: str) -> Plan:
        def staircase(step: int) -> float:
            return 0.1 ** sum(step * PAPER_EPOCHS >= epoch * self.steps for epoch in PAPER_DROPS)

        return Plan(
            self.steps,
            self.batch_size,
            seed,
            learning_rate=0.1 if self.full else 4e-3,
            schedule=staircase if self.full else one_cycle(self.steps),
            clip=math.inf if self.full else 1.0,
            check_every=math.ceil(self.steps / PROBES),
            label=label,
        )

    def optimizer(self, name: str, model: nn.Module) -> torch.optim.Optimizer:
        if self.full:
            return torch.optim.SGD(model.parameters(), momentum=0.9)
        if name == "mlp":  # A basis for its 784 inputs would cost ten times as much as its gradient.
            return torch.optim.AdamW(model.parameters(), weight_decay=0.05)
        return Soap(model.parameters(), decay=0.05)

    def augmented(self, images: Tensor, batch: Minibatch) -> Tensor:
        return cropped(images, PAPER_PADDING, batch.rand(2)) if self.full else warped(images, batch.rand(6))


def cropped(images: Tensor, padding: int, uniform: Tensor) -> Tensor:
    """A crop of the original size from each padded image, placed by its two numbers in [0, 1)."""
    offsets = (uniform * (2 * padding + 1)).long().to(images.device)
    windows = functional.pad(images, [padding] * 4).unfold(2, SIDE, 1).unfold(3, SIDE, 1)
    return windows[torch.arange(len(images)), :, offsets[:, 0], offsets[:, 1]]


def warped(images: Tensor, uniform: Tensor) -> Tensor:
    """Each image turned, stretched, shifted and sheared a little, by its six numbers in [0, 1)."""
    turn, wider, taller, right, down, shear = (2 * uniform.to(images) - 1).unbind(1)
    across = torch.polar((_STRETCH * wider).exp(), _TURN * turn)
    along = 1j * torch.polar((_STRETCH * taller).exp(), _TURN * turn + _SHEAR * shear)
    shift = torch.complex(right, down) * (2 * _SHIFT / SIDE)
    matrices = torch.view_as_real(torch.stack([across, along, shift], 1)).mT
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, mode="bicubic", align_corners=False).clamp(0, 1)
