"""Records on an even grid of times, for networks that take one step from each node to the next."""

import numpy as np

from odeflow.workflows.series.cycles import usual_gap
from odeflow.workflows.series.dataset import Dataset

_MOST_NODES = 4  # for each visit
_LEAST_NODES = 1000
_NODES_PER_SWING = 25


def channels(data: Dataset) -> int:
    """There is always one, since a signal needs it."""
    return max(len(data.columns.inputs) + data.columns.kinds + data.covariates.shape[1], 1)


def choose_step(data: Dataset) -> tuple[float, float]:
    """Returns the step, and the swing: the number of steps over which the values' autocorrelation halves.

    The step is the usual gap; or a multiple, if the values change so slowly that a window would show little.
    """
    index = data.of_variable(int(np.bincount(data.variable).argmax()))
    subject = data.subject[index]
    gap = usual_gap(subject, data.records.observations.time.to_numpy()[index]) / data.scaling.span
    first, last = ends(data)
    nodes = (last - first).sum() / gap
    longest = data.value[index[subject == np.bincount(subject).argmax()]]
    spectrum = np.abs(np.fft.rfft(longest - longest.mean(), 2 * len(longest))) ** 2
    correlation = np.fft.irfft(spectrum)
    swing = np.argmax(correlation < correlation[0] / 2)
    stride = min(swing // _NODES_PER_SWING, nodes // _LEAST_NODES)
    stride = float(max(stride, np.ceil(nodes / _MOST_NODES / data.visits.sum()), 1))
    return gap * stride, float(np.clip(swing / stride, 1, 2 * _NODES_PER_SWING))


def ends(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The times of each subject's first and last values; for one without any, that of its first row."""
    first = data.clock(np.arange(len(data)), data.records.first).astype(float)
    last = first.copy()
    measured = data.observations.counts > 0
    first[measured] = data.time[data.observations.starts[measured]]
    last[measured] = data.time[(data.observations.starts + data.observations.counts - 1)[measured]]
    return first, last


def inputs_on(data: Dataset, subject: int, nodes: np.ndarray, step: float) -> np.ndarray:
    """`(T, channels)`: the mean inputs and the doses from each node to the next, and the covariates."""
    edges = np.append(nodes, nodes[-1] + step)
    grid = np.zeros((len(nodes), channels(data)), np.float32)
    columns = [
        np.diff(_integral(*data.steps(subject, k), edges)) / step for k in range(len(data.columns.inputs))
    ]
    index = data.doses.of(subject)
    doses = data.records.doses.iloc[index]
    # A bolus is an infusion that ends well within its step.
    duration = np.maximum(doses.duration.to_numpy() / data.scaling.span, step / 2)
    times = np.concatenate([[-np.inf], data.dose_time[index], data.dose_time[index] + duration]).clip(
        edges[0] - 1e3
    )
    order = np.argsort(times, kind="stable")
    for kind in range(data.columns.kinds):
        flow = data.dose[index] * (doses.kind.to_numpy() == kind) / duration
        columns.append(
            np.diff(_integral(times[order], np.cumsum(np.concatenate([[0], flow, -flow])[order]), edges))
        )
    for k, column in enumerate([*columns, *data.covariates[subject]]):
        grid[:, k] = column
    return grid


def _integral(times: np.ndarray, values: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Of values that each hold until the next."""
    totals = np.append(0, np.cumsum(values[:-1] * np.diff(times)))
    k = np.maximum(np.searchsorted(times, at, "right") - 1, 0)
    return totals[k] + values[k] * (at - times[k])


def values_on(data: Dataset, index: np.ndarray, nodes: np.ndarray, step: float) -> np.ndarray:
    """`(T, V)`: one subject's observations at `index`, interpolated to the nodes that are nearest to any."""
    grid = np.full((len(nodes), len(data.columns.variables)), np.nan, np.float32)
    for variable in np.unique(data.variable[index]):
        own = index[data.variable[index] == variable]
        near = np.rint((data.time[own] - nodes[0]) / step).astype(int)
        near = near[(near >= 0) & (near < len(nodes))]
        grid[near, variable] = np.interp(nodes[near], data.time[own], data.value[own])
    return grid
