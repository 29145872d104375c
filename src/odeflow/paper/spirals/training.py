"""What the training of every model of the spiral experiment shares."""

from torch import nn

from odeflow.workflows.training.loop import Loss, Plan, one_cycle, train
from odeflow.workflows.training.soap import Soap

BATCH = 64
UNITS = 25
"""Of each recurrent network."""


def train_by_soap(
    model: nn.Module, loss: Loss, rows: int, steps: int, rate: float, seed: int, label: str
) -> None:
    plan = Plan(steps, BATCH, seed, rate, one_cycle(steps, 30), clip=1.0, label=label)
    train(model, loss, rows, plan, optimizer=Soap(model.parameters()))
