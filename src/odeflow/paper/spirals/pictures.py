"""The pictures of the spiral experiment."""

import torch
from torch import Tensor

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.model import LatentODE
from odeflow.paper.spirals.data import WINDOW, Spirals
from odeflow.workflows.plots import BLUE, GREY, ORANGE, panels, png


def forecasts(spirals: Spirals, paths: dict[str, Tensor]) -> bytes:
    """Four spirals for each method. A path's last 100 points are its forecast, and any before are its fit."""
    truth = spirals.truth(torch.arange(2 * WINDOW))
    with panels(len(paths), 4, (2.7, 2.6)) as (figure, grid):
        for row, (name, path) in zip(grid, paths.items(), strict=True):
            row[0].set_ylabel(name)
            for k, axes in enumerate(row):
                axes.plot(*truth[:, k].T, color=GREY, lw=3, alpha=0.4, label="truth")
                axes.plot(*spirals.points[:, k].T, "o", color="black", ms=2.5, label="observed")
                axes.plot(*path[:-WINDOW, k].T, color=BLUE, label="fit")
                axes.plot(*path[-WINDOW:, k].T, color=ORANGE, label="forecast")
                axes.set_aspect("equal", adjustable="datalim")
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
        return png(figure)


@torch.no_grad()
def latent_space(model: LatentODE, spirals: Spirals, device: torch.device) -> bytes:
    """Latent paths on their first three principal components, coloured by the spiral's direction."""
    series = spirals.series(device, slice(60))
    z = model.path(series, torch.linspace(0, 1, 40, device=device)).cpu()
    z = z - z.mean((0, 1))
    z = z @ torch.linalg.svd(z.flatten(0, 1), full_matrices=False).Vh.T
    with panels(1, 3, (3.4, 3.0)) as (figure, grid):
        for axes, (a, b) in zip(grid.flat, [(0, 1), (0, 2), (1, 2)], strict=True):
            for clockwise, color, label in ((True, BLUE, "clockwise"), (False, ORANGE, "counter-clockwise")):
                own = z[:, spirals.clockwise[:60] == clockwise]
                axes.plot(own[..., a], own[..., b], color=color, lw=0.7, alpha=0.5)
                axes.plot(own[0, :, a], own[0, :, b], "o", color=color, ms=3, label=label)
            axes.set(xlabel=f"component {a + 1}", ylabel=f"component {b + 1}")
        figure.suptitle("Latent paths of new spirals; dots mark z(0)")
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        return png(figure)


def rates(series: SeriesBatch, grid: Tensor, learned: Tensor, true: Tensor) -> bytes:
    """The learned and the true rate of observation for three series, above their observation times."""
    with panels(1, 3, (3.4, 2.4)) as (figure, row):
        for k, axes in enumerate(row.flat):
            times = series.times[series.observed[:, k, 0], k].cpu()
            axes.plot(grid, true[:, k], color=GREY, lw=3, alpha=0.4, label="true rate")
            axes.plot(grid, learned[:, k], color=BLUE, label="learned rate")
            axes.plot(times, torch.zeros_like(times), "|", color="black", label="observations")
            axes.set(xlabel="time", ylabel="observations per unit of time")
        figure.legend(*row[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        return png(figure)
