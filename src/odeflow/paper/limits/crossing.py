"""Two maps that need paths to cross, and how extra dimensions help (Dupont, Doucet and Teh 2019)."""

from typing import Any

import torch
from matplotlib.axes import Axes
from torch import Tensor, nn

from odeflow import plots
from odeflow.nn.block import ODEBlock
from odeflow.workflows.plots import BLUE, ORANGE, panels, png
from odeflow.workflows.training.loop import Minibatch, Plan, cosine, seeded, train

BATCH = 128
TEST_POINTS = 20_000
DRAWN = 80


def _swap(uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Points near -1 go to 1, and those near 1 go to -1."""
    side = torch.where(uniform[:, 0] < 0.5, -1.0, 1.0)
    return (side + 0.2 * (uniform[:, 1] - 0.5))[:, None], -side


def _spheres(uniform: Tensor) -> tuple[Tensor, Tensor]:
    """In the plane: a disc of radius 0.5 goes to -1, and the ring from 1 to 1.5 around it goes to 1."""
    outer = uniform[:, 0] < 0.5
    angle = 2 * torch.pi * uniform[:, 2]
    radius = outer + 0.5 * uniform[:, 1]
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), 2.0 * outer - 1


TASKS = {"swap": _swap, "spheres": _spheres}
"""Each makes inputs and targets from `[n, 3]` uniform numbers."""
AUGMENTS = {"plain": 0, "augmented": 1}


class FlowRegressor(nn.Module):
    """The first coordinate of a flow's end. A linear readout would do the swap by its sign alone."""

    def __init__(self, features: int, augment: int) -> None:
        super().__init__()
        width = features + augment
        layers = [nn.Linear(width + 1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, width)]
        self.net = nn.Sequential(*layers)
        self.block = ODEBlock(self.field, augment, rtol=1e-5, atol=1e-5)

    def field(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(torch.cat([y, t.expand_as(y[:, :1])], 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)[:, 0]


def _fit(model: FlowRegressor, name: str, plan: Plan, device: torch.device) -> list[int]:
    """Returns the NFE of each step."""
    history = []

    def loss(batch: Minibatch) -> Tensor:
        x, target = TASKS[name](batch.rand(3).to(device))
        errors = (model(x) - target).square()
        assert model.block.stats is not None
        history.append(model.block.stats.nfe)
        return errors

    train(model, loss, BATCH, plan)
    return history


@torch.no_grad()
def _score(model: FlowRegressor, x: Tensor, target: Tensor, history: list[int]) -> dict[str, float]:
    output = model(x)
    late = history[-max(1, len(history) // 10) :]
    return {
        "test_mse": (output - target).square().mean().item(),
        "wrong_sign_%": 100 * (output * target <= 0).cpu().double().mean().item(),
        "nfe": sum(late) / len(late),
    }


def _draw_paths(panel: Axes, model: FlowRegressor, x: Tensor, target: Tensor) -> None:
    start = nn.functional.pad(x, (0, model.block.augment))
    colors = [BLUE if value > 0 else ORANGE for value in target]
    dims = sorted({0, start.shape[1] - 1})
    plots.trajectories(model.field, start, [0, 1], dims=dims, colors=colors, ax=panel)


def compare(name: str, steps: int, seed: int, device: torch.device) -> tuple[dict[str, Any], bytes]:
    """Trains a plain and an augmented block on a task. NFE is the mean over the last tenth of training."""
    rows = {}
    with seeded(seed):
        x, target = TASKS[name](torch.rand(TEST_POINTS, 3).to(device))
    with panels(1, 3, (3.4, 3.0)) as (figure, axes):
        *pictures, work = axes[0]
        for panel, (kind, augment) in zip(pictures, AUGMENTS.items(), strict=True):
            with seeded(seed):
                model = FlowRegressor(x.shape[1], augment).to(device)
            plan = Plan(steps, BATCH, seed, 1e-2, cosine(steps), clip=1.0, label=f"{name}, {kind}")
            history = _fit(model, name, plan, device)
            rows[kind] = _score(model, x, target, history)
            _draw_paths(panel, model, x[:DRAWN], target[:DRAWN])
            panel.set_title(f"{kind}: mean squared error {rows[kind]['test_mse']:.2g}")
            work.plot(history, color="k" if augment else "0.6", label=kind)
        work.set(xlabel="training step", ylabel="forward NFE", ylim=(0, None))
        work.legend()
        figure.suptitle(f"{name}: y[0] should end at 1 on the blue paths, and at -1 on the orange ones")
        return rows, png(figure)
