"""State-space ODEs trained side by side on windows, a few for each fold. Forecasts average them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.workflows.series.dataset import Dataset, Ragged, like_sized
from odeflow.workflows.series.holdout import Split
from odeflow.workflows.series.members import Cells, Run
from odeflow.workflows.series.scaling import Transform
from odeflow.workflows.series.simulator import grid, network
from odeflow.workflows.series.simulator.network import StateSpaceODE
from odeflow.workflows.training.loop import Minibatch, Plan, one_cycle
from odeflow.workflows.training.soap import Soap

MOST_VARIABLES = 16
HISTORY = 50  # nodes that a forecast reads
_WINDOW = (80, 160)  # the least and the most nodes
_SWINGS = 16  # in a window
_SPARSITY = 0.6  # the weight of the L1 norm, against the log-likelihood of one node in each swing
_LEAST_NODES = 500  # that the penalty is spread over
_MOST_NODES = 1_000_000  # in one solve
_SATURATED = 0.01  # the share of values at an extreme that shows a limit


class _Record(NamedTuple):
    """All subjects' grids, end to end: `inputs` `(N, I)`, `values` `(N, V)` and each node's `subject`."""

    inputs: np.ndarray
    values: np.ndarray
    subject: np.ndarray


class Simulators(nn.Module):
    """
    Attributes:
        settings: The grid's `step`, each variable's `limits`, and the `sizes` of a `StateSpaceODE`.
        folds: The fold of each network; `None` for one that learns from everything.
    """

    kind = "simulator"

    def __init__(self, count: int, settings: dict[str, Any]):
        super().__init__()
        self.settings = settings
        self.members = [StateSpaceODE(**settings["sizes"], activation=k) for k in range(count)]
        self.networks = nn.ModuleList(self.members)
        self.folds: list[int | None] = [None] * count

    @classmethod
    def suiting(cls, data: Dataset, split: Split) -> "Simulators":
        """Without inputs or doses the mixed models do most of the work, so there are fewer networks."""
        features = len(data.columns.variables)
        step, swing = grid.choose_step(data)
        sizes = {
            "swing": swing,
            "features": features,
            "inputs": grid.channels(data),
            "states": features + 4,
            "hidden": 32,
        }
        limits = [_limits(data.value[data.of_variable(k)]) for k in range(features)]
        each = len(network.ACTIVATIONS) if data.columns.inputs or data.columns.dose else 1
        # The final networks come first, so that they keep their activations when the others are dropped.
        folds = [None] * (3 * each) * split.in_time + [k for k in range(split.folds) for _ in range(each)]
        simulators = cls(len(folds), {"step": step, "limits": limits, "sizes": sizes})
        simulators.folds = folds
        return simulators

    def training_run(self, data: Dataset, split: Split, steps: int | None) -> Run:
        records = {fold: _record(data, split.trains(fold), self.settings["step"]) for fold in set(self.folds)}
        starts = {fold: np.flatnonzero(~np.isnan(record.values).all(1)) for fold, record in records.items()}
        nodes = max(map(len, starts.values()))
        steps = steps or int(np.clip(2 * nodes // 3, 200, 1000))
        plan = Plan(steps, batch_size=16, schedule=one_cycle(steps), clip=len(self.members) ** 0.5 / 2)
        loss = partial(self._loss, records, starts, steps)
        return Run(loss, plan.batch_size, plan, Soap(self.parameters(), decay=0.01))

    def _loss(
        self,
        records: dict[int | None, _Record],
        starts: dict[int | None, np.ndarray],
        steps: int,
        batch: Minibatch,
    ) -> Tensor:
        swing = self.settings["sizes"]["swing"]
        size = int(np.clip(_SWINGS * swing, *_WINDOW))
        # At full strength from the start, the penalty would empty the networks before they had learned.
        sparsity = _SPARSITY * swing * min(3 * batch.step / steps, 1)
        losses = []
        for net, fold in zip(self.members, self.folds, strict=True):
            place, share = batch.rand(2).double().numpy().T
            windows = _windows(records[fold], starts[fold][(place * len(starts[fold])).astype(int)], size)
            penalty = sparsity * net.size() / max(len(starts[fold]), _LEAST_NODES)
            losses.append(self._surprise(net, *windows, share) + penalty)
        return torch.stack(losses).sum(0)

    def _surprise(
        self,
        net: StateSpaceODE,
        inputs: np.ndarray,
        values: np.ndarray,
        length: np.ndarray,
        share: np.ndarray,
    ) -> Tensor:
        """The network reads a `share` of each window's first half, and is scored on its free run."""
        known = np.floor(share * np.minimum(length / 2, HISTORY) + 0.9)
        read = np.arange(len(values))[:, None, None] < known[:, None]
        given = (inputs, np.where(read, values, np.nan), np.where(read, np.nan, values))
        u, history, hidden = map(torch.from_numpy, given)
        low, high = u.new_tensor(self.settings["limits"]).T
        forecast = net(u, history)
        # At a limit, any forecast beyond it is right.
        forecast = torch.where((hidden <= low) | (hidden >= high), forecast.clamp(low, high), forecast)
        surprise = ((forecast - hidden.nan_to_num()) / net.noise) ** 2 / 2 + net.noise.log()
        scored = ~hidden.isnan()
        return (surprise * scored).sum((0, 2)) / scored.sum((0, 2)).clamp(min=len(values) // 4)

    def member(self, fold: int | None, links: list[Transform]) -> "SimulatorMember":
        own = [net for net, owner in zip(self.members, self.folds, strict=True) if owner == fold]
        return SimulatorMember(
            own or self.members, links, self.settings["step"], np.array(self.settings["limits"])
        )

    def kept(self) -> "Simulators":
        """Those that forecast."""
        with torch.random.fork_rng(devices=[]):
            kept = Simulators(self.folds.count(None) or len(self.folds), self.settings)
        kept.load_state_dict(self.state_dict(), strict=False)
        return kept


def _limits(values: np.ndarray) -> list[float]:
    """Many values at the very least or greatest show a sensor or a vessel that can go no further."""
    needed = max(_SATURATED * len(values), 5)
    return [
        float(edge if (values == edge).sum() >= needed else free)
        for edge, free in ((values.min(), -1e6), (values.max(), 1e6))
    ]


def _record(data: Dataset, trains: np.ndarray, step: float) -> _Record:
    parts = []
    for subject in np.unique(data.subject[trains]):
        index = data.observations.of(subject)
        index = index[trains[index]]
        first, last = data.time[index[[0, -1]]].astype(float)
        nodes = first + step * np.arange(round((last - first) / step) + 1)
        parts.append(
            (
                grid.inputs_on(data, subject, nodes, step),
                grid.values_on(data, index, nodes, step),
                np.full(len(nodes), subject),
            )
        )
    return _Record(*map(np.concatenate, zip(*parts, strict=True)))


def _windows(record: _Record, starts: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs and the values `(T, B, ·)` from each start on, and how many nodes are its subject's."""
    wanted = starts + np.arange(size)[:, None]
    index = np.minimum(wanted, len(record.subject) - 1)
    real = (index == wanted) & (record.subject[index] == record.subject[starts])
    return record.inputs[index], np.where(real[..., None], record.values[index], np.nan), real.sum(0)


@dataclass(frozen=True, eq=False)
class SimulatorMember:
    networks: Sequence[StateSpaceODE]
    links: list[Transform]
    step: float
    limits: np.ndarray

    def normals(self, history: Dataset, cells: Cells) -> np.ndarray:
        """It forecasts only what follows a history."""
        first, last = grid.ends(history)
        ahead = (cells.clock - last[cells.subject]) / self.step
        follows = (ahead > 0) | ((ahead == 0) & (history.visits[cells.subject] == 0))
        served = np.flatnonzero(follows & (ahead < _MOST_NODES))
        served = served[np.argsort(cells.subject[served], kind="stable")]
        queries = Ragged(cells.subject[served], len(history))
        back = np.minimum(np.rint((last - first) / self.step), HISTORY - 1).astype(int)
        place = ahead + back[cells.subject]
        lengths = np.zeros(len(history), int)
        np.maximum.at(lengths, cells.subject[served], place[served].astype(int) + 3)
        normals = np.full((3, len(ahead)), np.nan)
        asked = np.flatnonzero(lengths)
        for chunk in like_sized(lengths[asked], _MOST_NODES // 10):
            subjects = asked[chunk]
            runs = self._runs(history, subjects, (last - self.step * back)[subjects], lengths[subjects].max())
            index, _, column = queries.take(subjects)
            index = served[index]
            normals[:, index] = self._moments(runs, place[index], column, cells.variable[index])
        return normals

    @torch.no_grad()
    def _runs(self, history: Dataset, subjects: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        """`(networks, T, B, V)`."""
        grids = []
        for subject, start in zip(subjects, starts, strict=True):
            nodes = start + self.step * np.arange(length)
            index = history.observations.of(subject)
            grids.append(
                (
                    grid.inputs_on(history, subject, nodes, self.step),
                    grid.values_on(history, index, nodes, self.step),
                )
            )
        given = [torch.from_numpy(np.stack(arrays, 1)) for arrays in zip(*grids, strict=True)]
        return np.stack([net(*given).numpy() for net in self.networks]).clip(*self.limits.T)

    def _moments(
        self, runs: np.ndarray, place: np.ndarray, column: np.ndarray, variable: np.ndarray
    ) -> np.ndarray:
        node = place.astype(int)
        share = place - node
        means = (1 - share) * runs[:, node, column, variable] + share * runs[:, node + 1, column, variable]
        noise = np.mean([net.noise.detach().numpy() ** 2 for net in self.networks], 0)
        spread = means.var(0) * len(means) / max(len(means) - 1, 1)
        return np.stack([means.mean(0), np.sqrt(noise[variable] + spread), 0 * share])
