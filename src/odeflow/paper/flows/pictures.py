"""Figures 4 and 5: densities, the loss against the width, and a flow through time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from odeflow.paper.flows.training import NAMES
from odeflow.workflows.plots import BLUE, ORANGE, panels, png

REACH = 4.0
SIDE = 100


def histogram(points: Tensor) -> np.ndarray:
    """The density of samples on the pictures' grid."""
    x, y = points.cpu().numpy().T
    counts = np.histogram2d(y, x, SIDE, [[-REACH, REACH]] * 2)[0]
    return counts / (len(points) * (2 * REACH / SIDE) ** 2)


def gallery(rows: Mapping[str, Mapping[str, np.ndarray]], title: str, common_scale: bool = True) -> bytes:
    """Densities by row and by column. With `common_scale`, a row's colours are set by its first."""
    with panels(len(rows), len(next(iter(rows.values()))), (1.6, 1.7)) as (figure, axes):
        for line, (name, densities) in zip(axes, rows.items(), strict=True):
            top = 1.25 * next(iter(densities.values())).max() if common_scale else None
            for panel, (label, density) in zip(line, densities.items(), strict=True):
                panel.imshow(density, origin="lower", cmap="magma", vmin=0, vmax=top)
                panel.set(xticks=[], yticks=[])
                panel.set_title(label, fontsize=9)
            line[0].set_ylabel(name)
        figure.suptitle(title, fontsize=9)
        return png(figure)


def loss_against_width(results: Mapping[str, Any], widths: Sequence[int], title: str) -> bytes:
    with panels(1, len(results)) as (figure, axes):
        for panel, (name, models) in zip(axes[0], results.items(), strict=True):
            for (kind, losses), colour in zip(models.items(), (BLUE, ORANGE), strict=True):
                panel.plot(widths, [losses[str(w)] for w in widths], "o-", color=colour, label=NAMES[kind])
            panel.set(xscale="log", yscale="log")
            panel.set_xticks(widths, list(map(str, widths)))
            panel.minorticks_off()
            panel.set(title=name, xlabel="width M or depth K")
        axes[0, 0].set_ylabel("KL(q‖p), nats")
        axes[0, 0].legend()
        figure.suptitle(title, fontsize=9)
        return png(figure)
