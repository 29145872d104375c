"""A fitted model: a DataFrame in, a DataFrame out."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from odeflow.core.errors import InputError
from odeflow.workflows import folders
from odeflow.workflows.atomic import write_bytes
from odeflow.workflows.cells import fold, from_days
from odeflow.workflows.processes import choose_device
from odeflow.workflows.series import bands, queries
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.ensemble import Ensemble
from odeflow.workflows.series.pictures import forecast_picture
from odeflow.workflows.series.prediction import draw_series, predict
from odeflow.workflows.series.records import Columns, Records, read_records, some, warn
from odeflow.workflows.series.report import REPORT_COLUMNS, describe
from odeflow.workflows.series.scaling import Scaling
from odeflow.workflows.table_files import TableFormat
from odeflow.workflows.tables import Table, TableSource, read_table

KIND = "series"


class Forecaster:
    """What `fit` returns and `Forecaster.load` opens. Printing it gives the held-out report in words.

    Attributes:
        report: For each variable, the held-out RMSE beside two baselines', and the bands' coverage.
        training: The run's seed, steps and backend.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        columns: Columns,
        scaling: Scaling,
        widths: np.ndarray,
        report: pd.DataFrame,
        training: dict[str, Any],
        picture: Callable[[], bytes] | None = None,
    ):
        self._ensemble, self._columns, self._scaling, self._widths = ensemble, columns, scaling, widths
        self.report, self.training, self._picture = report, training, picture

    def __str__(self) -> str:
        return describe(self.report)

    def forecast(
        self,
        history: TableSource,
        *,
        at: TableSource | None = None,
        until: object = None,
        plot: str | os.PathLike[str] | None = None,
        table_format: TableFormat | None = None,
    ) -> pd.DataFrame:
        """Forecasts every variable, with 90% bands that include observation noise.

        Args:
            history: What is known of the subjects, laid out like the training table. It may plan later doses.
            at: A table with the id and time columns; its times may be before, among or after the history's.
            until: In place of `at`: 50 even times, from each subject's last observation to this one.
            plot: Where to save a picture of the first few subjects.
            table_format: What the files do not say about themselves.

        Returns:
            The columns id, time, variable, mean, lower and upper.
        """
        if (at is None) == (until is None):
            raise InputError("Give exactly one of `at`, a table of ids and times, and `until`, a time.")
        columns = self._columns
        table = read_table(history, columns.required(), table_format)
        records = read_records(table, columns)
        self._check_history(table, records)
        if at is None:
            subject, time = queries.until_time(until, table, records, columns)
        else:
            asked = read_table(at, [columns.id, columns.time], table_format)
            records, subject, time = queries.at_table(asked, records, columns)
        data = Dataset(records, columns, self._scaling)
        queries.check_reach(data, subject, time)
        result = predict(self._ensemble.members, self._widths, data, subject, time)
        if plot is not None:
            write_bytes(Path(plot), forecast_picture(self._ensemble, data, columns, self._widths, result))
        return self._labelled(result, records, history if at is None else at)

    def sample(
        self, n: int, times: Sequence[float] | None = None, *, like: TableSource | None = None, seed: int = 0
    ) -> pd.DataFrame:
        """Draws `n` new series, noise included, with the columns id, time, variable and value.

        Args:
            n: How many.
            times: When; by default 50 even times over the training range. Where subjects have no common
                starting point, as with dates, these are times since the start (for dates, in days).
            like: A table like the training one, whose subjects lend their covariates and doses in turn.
                Without it the covariates are average and no dose is given.
            seed: The same seed gives the same series.
        """
        scaling, columns = self._scaling, self._columns
        origin = scaling.origin or 0.0
        grid = np.linspace(origin, origin + scaling.horizon * scaling.span, queries.GRID)
        grid = grid if times is None else np.sort(np.asarray(times, float).ravel())
        if n < 1 or not 0 < len(grid) <= 2000 or not np.isfinite(grid).all():
            raise InputError("Ask for at least one series, at 1 to 2,000 finite times.")
        if like is None and columns.dose:
            warn("these series receive no dose. Pass `like`, a table with the doses to give.")
        data = None
        if like is not None:
            data = Dataset(read_records(read_table(like, columns.required()), columns), columns, scaling)
        x = draw_series(self._ensemble.members, data, n, (grid - origin) / scaling.span, seed)
        y = [
            np.maximum(t.inverse(x[..., k]), bands.floors(np.array(t.least)))
            for k, t in enumerate(scaling.variables)
        ]
        index = pd.MultiIndex.from_product(
            [range(1, n + 1), grid, columns.variables], names=["id", "time", "variable"]
        )
        return pd.DataFrame({"value": np.stack(y, -1).ravel()}, index).reset_index()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the model folder, whole or not at all."""
        config = {
            "columns": asdict(self._columns),
            "scaling": asdict(self._scaling),
            "members": len(self._ensemble.members),
            "network": self._ensemble.settings,
            "widths": self._widths.tolist(),
            "report": self.report.to_dict("records"),
            "training": self.training,
        }
        files = {"report.txt": f"{self}\n".encode()}
        if self._picture:
            files["forecasts.png"] = self._picture()
        folders.save_model(path, KIND, config, self._ensemble.state_dict(), files=files, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> "Forecaster":
        """Opens a model folder."""
        device = choose_device(device)

        def build(config: dict[str, Any], weights: dict[str, torch.Tensor]) -> "Forecaster":
            with torch.random.fork_rng(devices=[]):
                ensemble = Ensemble(config["members"], config["network"])
            ensemble.load_state_dict(weights)
            return cls(
                ensemble.to(device).eval(),
                Columns(**config["columns"]),
                Scaling.from_config(config["scaling"]),
                np.array(config["widths"]),
                pd.DataFrame(config["report"], columns=REPORT_COLUMNS),
                config["training"],
            )

        return folders.load_model(path, KIND, build)

    def _check_history(self, table: Table, records: Records) -> None:
        columns = self._columns
        if not records.ids:
            raise InputError(f"no row of {table.source} has both an id and a time. Fill them in.")
        if not columns.names:
            return
        names = {fold(name): name for name in table.text(columns.names, keep_na=True).categories}
        known = {*map(fold, [*columns.variables, *columns.covariates, *columns.ignored])}
        if unknown := [name for key, name in names.items() if key not in known]:
            warn(f"the model does not know {some(unknown)} and skips them. It has {some(columns.variables)}.")
        if absent := [c for c in columns.covariates if c not in table and fold(c) not in names]:
            warn(f"{table.source} lacks the covariates {some(absent)}, which therefore count as missing.")

    def _labelled(self, result: pd.DataFrame, records: Records, source: TableSource) -> pd.DataFrame:
        """Restores ids, names and dates. Ids from a DataFrame keep their type, so that the two join."""
        ids, time = pd.Index(records.ids), result.time.to_numpy()
        times = from_days(time) if self._columns.dates else pd.Index(time)
        if isinstance(source, pd.DataFrame):
            table = read_table(source)
            own = table.column(self._columns.id).set_axis(
                np.asarray(table.text(self._columns.id, keep_na=True))
            )
            own = own[~own.index.duplicated()]
            labels = own.array[own.index.get_indexer(ids)[result.subject]]
            zone = getattr(table.column(self._columns.time).dtype, "tz", None)
            times = from_days(time).tz_localize("UTC").tz_convert(zone) if zone else times
        else:
            labels = ids.array[result.subject.to_numpy()]
        names = np.array(self._columns.variables, object)[result.variable]
        keys = pd.DataFrame({"id": labels, "time": times, "variable": names})
        return keys.join(result[["mean", "lower", "upper"]])
