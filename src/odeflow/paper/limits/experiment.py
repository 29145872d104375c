"""What a Neural ODE is the limit of, and where the model and the paper's gradient reach their own limits."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.gradients.checkpoint import Checkpoint
from odeflow.paper.limits.crossing import TASKS, compare
from odeflow.paper.limits.drift import drift
from odeflow.paper.memory import peak_megabytes
from odeflow.solve import solve
from odeflow.workflows.atomic import write_bytes
from odeflow.workflows.plots import GREY, panels, png
from odeflow.workflows.training.loop import seeded

EULER_STEPS = (1, 4, 16, 100, 1000)
DEPTHS = (10, 30, 100, 300, 1000)
STEPS = 1000
# Kept activations would hide the checkpoints at these depths.
GRADIENTS = {"backprop": "backprop", "checkpoint": Checkpoint(memory=0), "adjoint": "adjoint"}


def _rotation(t: Tensor, h: Tensor) -> Tensor:
    return torch.stack([-h[1], h[0]])


def euler() -> tuple[dict[str, Any], bytes]:
    """Residual blocks are Euler's steps: as they shrink, the path closes on the circle that the ODE keeps."""
    start = torch.tensor([1, 0], dtype=torch.float64)
    paths = {}
    for count in EULER_STEPS:
        times = torch.linspace(0, 1, count + 1, dtype=torch.float64)
        paths[count] = solve(_rotation, start, times, method="euler", step_size=1 / count).ys
    errors = {count: math.dist(path[-1], (math.cos(1), math.sin(1))) for count, path in paths.items()}
    angles = torch.linspace(0, 1, 100)
    with panels(1, 2, (3.6, 2.8)) as (figure, axes):
        plane, order = axes[0]
        for count in EULER_STEPS[:3]:
            plane.plot(*paths[count].T, "o-", markersize=3, label=f"{count} × Euler")
        plane.plot(angles.cos(), angles.sin(), "k--", label="the ODE")
        plane.set(title="h′ = (-h₂, h₁)", xlabel="h₁", ylabel="h₂", xlim=(0, 1.1), aspect="equal")
        plane.legend(loc="lower left")
        order.loglog(EULER_STEPS, list(errors.values()), "o-", label="measured")
        order.loglog(EULER_STEPS, [1 / count for count in EULER_STEPS], "--", color=GREY, label="1 / steps")
        order.set(xlabel="steps", ylabel="error at t = 1")
        order.legend()
        radii = {count: path[-1].norm().item() for count, path in paths.items()}
        return {"radius": radii, "error": errors}, png(figure)


def memory(seed: int, device: torch.device) -> tuple[dict[str, Any], bytes]:
    """The peak memory of a gradient through that many Euler steps of a 32-128-32 network, on 512 rows."""
    with seeded(seed):
        net = nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 32)).to(device)
        y0 = torch.randn(512, 32).to(device)

    def peak(gradient: str, depth: int) -> float:
        options: dict[str, Any] = {
            "method": "euler",
            "step_size": 0.25 / depth,
            "gradient": GRADIENTS[gradient],
        }
        return peak_megabytes(
            lambda: solve(lambda t, y: net(y), y0, [0, 0.25], **options).ys[-1].square().mean().backward(),
            device,
        )

    peaks = {gradient: {depth: peak(gradient, depth) for depth in DEPTHS} for gradient in GRADIENTS}
    with panels(1, 1, (4.6, 2.8)) as (figure, axes):
        for gradient, row in peaks.items():
            axes[0, 0].loglog(DEPTHS, list(row.values()), "o-", label=gradient)
        axes[0, 0].set(xlabel="depth, in Euler steps", ylabel="peak memory, MB")
        axes[0, 0].legend()
        return peaks, png(figure)


def run(out: Path, *, steps: int | None, seed: int, device: torch.device) -> dict[str, Any]:
    """Runs the four demonstrations. `steps` is for the networks that learn the swap and the spheres."""
    steps = steps or STEPS
    parts = {"euler": euler(), "memory": memory(seed, device), "drift": drift()}
    parts |= {task: compare(task, steps, seed, device) for task in TASKS}
    for name, (rows, picture) in parts.items():
        write_bytes(out / f"{name}.png", picture)
        print(f"\n{name:<16}" + "".join(f"{column:>14}" for column in next(iter(rows.values()))))
        for label, row in rows.items():
            print(f"{label:<16}" + "".join(f"{value:14.4g}" for value in row.values()))
    return {name: rows for name, (rows, _) in parts.items()} | {"steps": steps}
