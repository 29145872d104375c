"""A fitted density, and its model folder."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from odeflow.nn.flows.cnf import CNF
from odeflow.nn.flows.fields import MLPField
from odeflow.problem.errors import InputError, TableError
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
    """A density in a table's own units: a normaliser, then a flow, then the distribution at t = 0.

    Attributes:
        columns: The names of the columns that it describes.
        grids: What each was found to be rounded to.
        limits: The lowest and the highest values that a sample may have.
        training: Counts, and the held-out negative log-likelihood after each stage.
    """

    columns: list[str]
    grids: list[Grid]
    limits: list[list[float]]
    normalizer: Normalizer
    flow: CNF
    hidden: list[int]
    base: Mixture
    training: dict[str, Any] = field(default_factory=dict)
    picture: bytes | None = field(default=None, repr=False)

    def _in_chunks(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        device = next(self.flow.parameters()).device
        self.flow.options["backend"] = "auto" if len(rows) >= _WORTH_COMPILING else "eager"
        with torch.no_grad():
            return torch.cat([function(chunk.to(device)).cpu() for chunk in rows.split(_CHUNK)])

    def to_base(self, values: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Where rows are at t = 0, and log |det| of the whole map there."""

        def carry(u: Tensor) -> Tensor:
            path = self.flow.transport(u, (1.0, 0.0))
            return torch.cat([path.points[-1], path.log_det[-1, :, None]], 1)

        u, log_det = self.normalizer.forward(values)
        carried = self._in_chunks(carry, torch.from_numpy(u).float())
        return carried[:, :-1], log_det + carried[:, -1].numpy()

    def log_prob(self, values: np.ndarray) -> np.ndarray:
        """The log-density of each row of `[rows, columns]`, by the exact trace. A row with NaN gets NaN."""
        values = np.asarray(values, dtype=float)
        if values.ndim != 2 or values.shape[1] != len(self.columns) or (np.abs(values) > 1e100).any():
            raise InputError(f"Give an array [rows, {len(self.columns)}] of finite values of {self.columns}.")
        result = np.full(len(values), np.nan)
        complete = ~np.isnan(values).any(1)
        if complete.any():
            z, log_det = self.to_base(values[complete])
            result[complete] = self.base.log_prob(z).numpy() + log_det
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
            z = torch.cat([self.base.sample(min(_CHUNK, n - start)) for start in range(0, n, _CHUNK)])
        values = self.normalizer.inverse(self._in_chunks(self.flow.to_data, z).double().numpy())
        low, high = self.limits
        columns = values.T if raw else map(Grid.snap, self.grids, values.clip(low, high).T)
        return pd.DataFrame(dict(zip(self.columns, columns, strict=True)))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes a model folder."""
        config = {name: getattr(self, name) for name in ("columns", "grids", "limits", "hidden", "training")}
        weights = self.normalizer.tensors() | self.flow.state_dict()
        weights |= {f"base.{name}": tensor for name, tensor in self.base._asdict().items()}
        files = {"samples.png": self.picture} if self.picture else None
        folders.save_model(path, KIND, config, weights, files=files, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> "Density":
        """Opens a model folder."""

        def build(config: dict[str, Any], weights: dict[str, Tensor]) -> Density:
            with seeded(0):  # This leaves the caller's random numbers alone.
                flow = build_flow(len(config["columns"]), config["hidden"])
            flow.load_state_dict({name: w for name, w in weights.items() if name.startswith("field.")})
            return cls(
                config["columns"],
                [Grid(*grid) for grid in config["grids"]],
                config["limits"],
                Normalizer.from_tensors(weights),
                flow.to(device).eval(),
                config["hidden"],
                Mixture(*(weights[f"base.{name}"] for name in Mixture._fields)),
                config["training"],
            )

        device = choose_device(device)
        return folders.load_model(path, KIND, build)
