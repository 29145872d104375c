"""A picture of a table's rows against a density's samples."""

import numpy as np

from odeflow.workflows.density.model import Density
from odeflow.workflows.density.rounding import Grid

_POINTS = 3000
_MOST_COLUMNS = 6
_BINS = 40


def data_against_samples(model: Density, rows: np.ndarray, units: dict[str, str], seed: int) -> bytes:
    """Each pair of the first columns: data below the diagonal, samples above it, both histograms on it."""
    from odeflow.workflows.plots import BLUE, ORANGE, panels, png  # Scoring need not load matplotlib.

    size = min(len(model.columns), _MOST_COLUMNS)
    data = rows[:_POINTS]
    samples = model.sample(_POINTS, seed).to_numpy(float)
    low, high = np.quantile(data, [0.002, 0.998], axis=0)
    margin = np.maximum(0.08 * (high - low), [grid.step / 2 for grid in model.grids]) + 1e-12
    limits = np.stack([low - margin, high + margin], 1)
    labels = [name[:28] + (f" ({units[name][:12]})" if name in units else "") for name in model.columns]
    side = float(np.clip(9 / size, 1.9, 4.2))
    dot = 3 if len(data) > 1000 else 8
    with panels(size, size, (side, 0.85 * side)) as (figure, axes):
        for (i, j), panel in np.ndenumerate(axes):
            # A pair has the same axes on both sides of the diagonal, so that its two panels can be compared.
            across, up = sorted((i, j))
            panel.set(xlim=limits[across], xlabel=labels[across])
            if i == j:
                edges = _edges(limits[i, 0], limits[i, 1], model.grids[i])
                panel.stairs(_shares(data[:, i], edges), edges, fill=True, color=BLUE, alpha=0.5)
                panel.stairs(_shares(samples[:, i], edges), edges, color=ORANGE)
                panel.set_yticks([])
                continue
            points, colour = (data, BLUE) if i > j else (samples[: max(len(data), 500)], ORANGE)
            panel.scatter(points[:, across], points[:, up], s=dot, color=colour, alpha=0.4, linewidths=0)
            panel.set(ylim=limits[up], ylabel=labels[up])
        shown = f", first {size} of {len(model.columns)} columns" if size < len(model.columns) else ""
        figure.suptitle(f"Data (blue) and samples (orange){shown}")
        return png(figure)


def _edges(low: float, high: float, grid: Grid) -> np.ndarray:
    """Each bin holds a whole number of a rounded column's values, or the histogram would be a comb."""
    if grid.origin is None:
        return np.linspace(low, high, _BINS + 1)
    width = grid.step * max(round((high - low) / _BINS / grid.step), 1)
    start = grid.origin + (np.floor((low - grid.origin) / grid.step) - 0.5) * grid.step
    return np.arange(start, high + width, width)


def _shares(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.histogram(values, edges)[0] / len(values)
