"""From a table to a fitted `Forecaster`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from odeflow.core.errors import TableError
from odeflow.workflows import folders
from odeflow.workflows.processes import choose_device, is_main, process_group
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.ensemble import Ensemble, assign_folds, held_out_score, training_loss
from odeflow.workflows.series.forecaster import Forecaster
from odeflow.workflows.series.pictures import held_out_picture
from odeflow.workflows.series.records import Columns, Records, read_records, resolve, some, warn
from odeflow.workflows.series.report import evaluate
from odeflow.workflows.series.scaling import Scaling
from odeflow.workflows.table_files import TableFormat
from odeflow.workflows.tables import TableSource, read_table
from odeflow.workflows.training import Checkpoint, Plan, fingerprint, seeded, train

_BATCH_CELLS = 4_000_000


def fit(
    table: TableSource,
    *,
    id: str,
    time: str,
    values: str | Sequence[str],
    names: str | None = None,
    variables: str | Sequence[str] = (),
    covariates: str | Sequence[str] = (),
    dose: str | None = None,
    encoder: str = "rnn",
    poisson: bool = False,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    table_format: TableFormat | None = None,
) -> Forecaster:
    """Fits latent ODEs to irregular records, and measures them on held-out subjects.

    Args:
        table: A DataFrame, or the path of a CSV, Parquet or xlsx file.
        id: The column that tells subjects apart.
        time: The column of times, numbers or dates.
        values: A column for each variable; or, with `names`, the one column of values.
        names: The column that names each row's variable.
        variables: With `names`, the variables to model; by default all.
        covariates: What is fixed for each subject, numbers or text.
        dose: The column of amounts given at a row's time.
        encoder: `"rnn"` or `"ode-rnn"`.
        poisson: Also model when observations are made.
        steps: Train for this many steps and keep the best. By default it stops once it no longer improves.
        batch_size: Series in a step, over all processes.
        seed: The same seed repeats the run.
        device: Where to train.
        out: A folder to save the model in. Training is then checkpointed beside it.
        resume: Go on from that checkpoint.
        overwrite: Replace a model, or an unfinished run, at `out`.
        progress: Show a progress bar.
        table_format: What a file does not say about itself.
    """
    device = choose_device(device)
    if out is not None:
        folders.check_destination(out, overwrite)
        folders.check_checkpoint(out, resume, overwrite)
    columns = Columns(id, time, _listed(values), names, _listed(covariates), dose, _listed(variables))
    records, columns = read_training_table(table, columns, table_format)
    data = Dataset(records, columns, Scaling.fit(records, columns))
    plan = _plan(data, steps, batch_size, seed, progress)
    settings = _settings(data) | {"encoder": encoder, "poisson": poisson}
    checkpoint = None
    if out is not None:
        arrays = (data.rows, data.time, data.variable, data.value, data.dose_time, data.dose, data.covariates)
        identity = fingerprint(*arrays, asdict(columns), settings, seed, plan.batch_size)
        checkpoint = Checkpoint(folders.checkpoint_path(out), identity, resume)
    with process_group(device):
        forecaster = _train(data, columns, settings, plan, device, checkpoint)
        if out is not None and is_main():
            forecaster.save(out, overwrite=overwrite)
            folders.checkpoint_path(out).unlink(missing_ok=True)
    return forecaster


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def read_training_table(
    source: TableSource, columns: Columns, form: TableFormat | None = None
) -> tuple[Records, Columns]:
    """Reads a table, and refuses one from which no forecast can be learned."""
    table = read_table(source, columns.required(), form)
    columns = resolve(table, columns)
    records = read_records(table, columns)
    observations = records.observations
    present = np.bincount(observations.variable, minlength=len(columns.variables)) > 0
    if not present.all():
        empty = [name for name, found in zip(columns.variables, present, strict=True) if not found]
        if not (columns.names and present.any()):
            raise TableError(f"{table.source} has no values for {some(empty)}. Check --values.")
        kept = [name for name in columns.variables if name not in empty]
        columns = replace(columns, variables=kept, ignored=[*columns.ignored, *empty])
        observations["variable"] = (np.cumsum(present, dtype=np.int16) - 1)[observations.variable]
    if not ((np.diff(observations.subject) == 0) & (np.diff(observations.time) > 0)).any():
        raise TableError(
            f"no subject in {table.source} has values at two different times, so there is no change to "
            f"learn. Check that --id {columns.id} names subjects and --time {columns.time} their times."
        )
    if columns.dose and records.doses.empty:
        raise TableError(f"the column {columns.dose!r} holds no dose above 0. Leave out --dose.")
    doses = records.doses
    if len(doses) == len(table) and (doses.groupby("subject").amount.nunique() == 1).all():
        warn(
            f"every row repeats its subject's {columns.dose!r}, and each counts as a new dose. "
            "If it was given only once, move it from --dose to --covariates."
        )
    return records, columns


def _settings(data: Dataset) -> dict[str, Any]:
    """The `LatentODE`'s arguments. Few distinct sizes are used, so that compiled kernels are reused."""
    features = len(data.scaling.variables)
    latent, hidden = (8, 32) if features <= 8 else (16, 64)
    return {
        "features": features,
        "latent": latent,
        "hidden": hidden,
        "encoder_hidden": hidden,
        "covariates": data.scaling.width,
        "correlated": True,
        "tails": 8.0,
        "fastest": data.scaling.fastest,
    }


def _plan(data: Dataset, steps: int | None, batch_size: int | None, seed: int, progress: bool) -> Plan:
    usual = 32 if len(data) < 100 else 64
    widest = int(data.rows.max()) * max(len(data.scaling.variables), 32)
    return Plan(
        steps=(2000 if (data.visits > 1).sum() > 1 else 600) if steps is None else steps,
        batch_size=int(np.clip(_BATCH_CELLS // widest, 2, usual)) if batch_size is None else batch_size,
        seed=seed,
        learning_rate=1e-2,
        schedule=lambda step: min((step + 1) / 10, 1, (300 / (step + 1)) ** 0.5),
        clip=1.0,
        average=20,
        check_every=25,
        patience=100 if steps is None else None,
        tolerance=0.01,
        label="fitting" if progress else None,
    )


def _train(
    data: Dataset,
    columns: Columns,
    settings: dict[str, Any],
    plan: Plan,
    device: torch.device,
    checkpoint: Checkpoint | None,
) -> Forecaster:
    folds = assign_folds(data, plan.seed)
    with seeded(plan.seed):
        ensemble = Ensemble(max(int(folds.max()) + 1, 1), settings).to(device)
    subjects = np.flatnonzero((data.visits > 0) & ((folds < 0) | (len(ensemble.members) > 1)))
    progress = train(
        ensemble,
        partial(training_loss, ensemble, data, folds, subjects),
        len(subjects),
        plan,
        validate=partial(held_out_score, ensemble, data, folds) if folds.max() >= 0 else None,
        checkpoint=checkpoint,
    )
    report, widths = evaluate(ensemble, data, folds, columns.variables)
    training = {
        "subjects": len(data),
        "observations": len(data.value),
        "seed": plan.seed,
        "steps": progress.step,
        "best_step": progress.best_step or progress.step,
        "backend": ensemble.members[0].backend,
        "backend_reason": ensemble.members[0].backend_reason,
    }
    picture = partial(held_out_picture, ensemble, data, folds, columns, widths)
    return Forecaster(ensemble, columns, data.scaling, widths, report, training, picture)
