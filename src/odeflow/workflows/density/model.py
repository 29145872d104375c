"""A fitted density, and its model folder."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from odeflow.nn.flows.cnf import CNF
from odeflow.nn.flows.fields import MLPField
from odeflow.problem.errors import InputError, TableError
from odeflow.solve import solve
from odeflow.workflows import folders
from odeflow.workflows.density.columns import complete_rows, open_table, read_columns
from odeflow.workflows.density.mixture import Mixture
from odeflow.workflows.density.normalizer import Normalizer
from odeflow.workflows.density.rounding import Grid
from odeflow.workflows.tables import TableFormat, TableSource
from odeflow.workflows.training.loop import seeded
from odeflow.workflows.training.processes import choose_device

KIND = "density"
MOST_SAMPLES = 10_000_000
_CHUNK = 2048
_WORTH_COMPILING = 200_000  # Rows. Fewer are done sooner than the native backend has traced and compiled.


def build_flow(features: int, hidden: list[int]) -> CNF:
    """With a clock for each row, a score does not depend on the table's other rows."""
    return CNF(MLPField(features, hidden, activation="silu"), features, per_sample=True, backend="eager")


@dataclass
class Density:
    """A density in a table's own units: a normaliser, then a flow, and a mixture that feeds the flow.

    Each of the mixture's components enters at its own time, and the flow carries it on to t = 1.

    Attributes:
        columns: The names of the columns that it describes.
        grids: What each was found to be rounded to.
        limits: The lowest and the highest values that a sample may have.
        entries: When each component enters.
        training: Counts, and the held-out negative log-likelihood after each stage.
    """

    columns: list[str]
    grids: list[Grid]
    limits: list[list[float]]
    normalizer: Normalizer
    flow: CNF
    hidden: list[int]
    base: Mixture
    entries: Tensor
    training: dict[str, Any] = field(default_factory=dict)
    picture: bytes | None = field(default=None, repr=False)

    def _in_chunks(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        device = next(self.flow.parameters()).device
        self.flow.options["backend"] = "auto" if len(rows) >= _WORTH_COMPILING else "eager"
        with torch.no_grad():
            return torch.cat([function(chunk.to(device)).cpu() for chunk in rows.split(_CHUNK)])

    def to_base(self, values: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Where rows are at t = 0, and log |det| of the whole map there."""
        points, log_det = self.carried_back(values, [0.0])
        return points[0], log_det[0].numpy()

    def carried_back(self, values: np.ndarray, times: Sequence[float]) -> tuple[Tensor, Tensor]:
        """As `to_base`, at each of the falling `times`, which make the first dimension."""

        def carry(u: Tensor) -> Tensor:
            path = self.flow.transport(u, (1.0, *times))
            return torch.cat([path.points, path.log_det[..., None]], 2)[1:].transpose(0, 1)

        u, log_det = self.normalizer.forward(values)
        carried = self._in_chunks(carry, torch.from_numpy(u).float()).transpose(0, 1)
        return carried[..., :-1], carried[..., -1] + torch.from_numpy(log_det)

    def _parts(self) -> dict[float, Mixture]:
        """The components by the time at which they enter, the latest first."""
        return {t: self.base.part(self.entries == t) for t in self.entries.unique().flip(0).tolist()}

    def log_prob(self, values: np.ndarray) -> np.ndarray:
        """The log-density of each row of `[rows, columns]`, by the exact trace. A row with NaN gets NaN."""
        values = np.asarray(values, dtype=float)
        if values.ndim != 2 or values.shape[1] != len(self.columns) or (np.abs(values) > 1e100).any():
            raise InputError(f"Give an array [rows, {len(self.columns)}] of finite values of {self.columns}.")
        result = np.full(len(values), np.nan)
        complete = ~np.isnan(values).any(1)
        if complete.any():
            parts = self._parts()
            points, log_det = self.carried_back(values[complete], list(parts))
            log_probs = torch.stack(list(map(Mixture.log_prob, parts.values(), points)))
            result[complete] = (log_probs + log_det).logsumexp(0).numpy()
        return result

    def score(self, table: TableSource, table_format: TableFormat | None = None) -> pd.DataFrame:
        """The table as it was written, with one more column, `log_prob`."""
        cells = open_table(table, self.columns, table_format)
        if "log_prob" in cells.columns:
            raise TableError(f"{cells.source} already has a column 'log_prob'. Rename or remove it.")
        values = read_columns(cells, self.columns)
        complete_rows(values, self.columns, "Their log_prob is left empty.")
        return cells.frame.assign(log_prob=self.log_prob(values))

    def sample(self, n: int, seed: int = 0, raw: bool = False) -> pd.DataFrame:
        """Draws `n` rows. Unless `raw`, they are clipped to `limits` and rounded as the table was."""
        if not 1 <= n <= MOST_SAMPLES:
            raise InputError(
                f"cannot draw {n:,} rows. Ask for 1 to {MOST_SAMPLES:,}; another --seed gives more."
            )
        with seeded(seed):
            values = self.normalizer.inverse(self._draw(n).double().numpy())
        low, high = self.limits
        columns = values.T if raw else map(Grid.snap, self.grids, values.clip(low, high).T)
        return pd.DataFrame(dict(zip(self.columns, columns, strict=True)))

    def _draw(self, n: int) -> Tensor:
        """Samples at t = 1."""
        parts = self._parts()
        shares = torch.stack([part.log_weights.exp().sum() for part in parts.values()])
        chosen = torch.multinomial(shares, n, replacement=True)
        drawn = torch.empty(n, len(self.columns))
        for k, (time, part) in enumerate(parts.items()):
            rows = (chosen == k).nonzero()[:, 0]
            if len(rows):
                z = torch.cat([part.sample(len(chunk)) for chunk in rows.split(_CHUNK)])
                drawn[rows] = self._in_chunks(partial(self._carried_on, time), z)
        return drawn

    def _carried_on(self, time: float, z: Tensor) -> Tensor:
        return solve(self.flow.field, z, (time, 1.0), **self.flow.options).ys[-1]

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes a model folder."""
        config = {name: getattr(self, name) for name in ("columns", "grids", "limits", "hidden", "training")}
        weights = self.normalizer.tensors() | self.flow.state_dict()
        weights |= {f"base.{name}": tensor for name, tensor in self.base._asdict().items()}
        weights["base.entries"] = self.entries
        files = {"samples.png": self.picture} if self.picture else None
        folders.save_model(path, KIND, config, weights, files=files, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> "Density":
        """Opens a model folder."""

        def build(config: dict[str, Any], weights: dict[str, Tensor]) -> Density:
            with seeded(0):  # This leaves the caller's random numbers alone.
                flow = build_flow(len(config["columns"]), config["hidden"])
            flow.load_state_dict({name: w for name, w in weights.items() if name.startswith("field.")})
            all_at_the_start = torch.zeros_like(weights["base.log_weights"])  # As in format 1.
            return cls(
                config["columns"],
                [Grid(*grid) for grid in config["grids"]],
                config["limits"],
                Normalizer.from_tensors(weights),
                flow.to(device).eval(),
                config["hidden"],
                Mixture(*(weights[f"base.{name}"] for name in Mixture._fields)),
                weights.get("base.entries", all_at_the_start),
                config["training"],
            )

        device = choose_device(device)
        return folders.load_model(path, KIND, build)
