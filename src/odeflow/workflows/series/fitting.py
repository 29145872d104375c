"""From a table to a fitted `Forecaster`."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from odeflow.workflows import folders
from odeflow.workflows.series.account import accounts
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.ensemble import Ensemble, assign_folds, held_out_score, training_loss
from odeflow.workflows.series.forecaster import Forecaster
from odeflow.workflows.series.pictures import held_out_picture
from odeflow.workflows.series.reading import read_training_table
from odeflow.workflows.series.report import evaluate
from odeflow.workflows.series.scaling import Scaling
from odeflow.workflows.tables import TableFormat, TableSource
from odeflow.workflows.training.loop import Plan, ResumeFile, seeded, train
from odeflow.workflows.training.processes import choose_device, is_main, process_group

_BATCH_CELLS = 4_000_000


def fit(
    table: TableSource,
    *,
    id: str | Sequence[str] = (),
    time: str | Sequence[str],
    values: str | Sequence[str],
    names: str | None = None,
    variables: str | Sequence[str] = (),
    covariates: str | Sequence[str] = (),
    dose: str | None = None,
    origin: object = None,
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
    on_read: Callable[[str], object] | None = None,
) -> Forecaster:
    """Fits latent ODEs to irregular records, and measures them on held-out subjects.

    Args:
        table: A DataFrame, or the path of a CSV, Parquet or xlsx file.
        id: The column, or columns, that tell subjects apart. Without any, the table is one series.
        time: The column of times: numbers, clock times, durations or dates. Or a date and a time of day.
        values: A column for each variable; or, with `names`, the one column of values.
        names: The column that names each row's variable.
        variables: With `names`, the variables to model; by default all.
        covariates: What is fixed for each subject, numbers or text.
        dose: The column of amounts given at a row's time.
        origin: Where clocks start: a column with each subject's time 0, one time for all, or `"first"` for
            each subject's first row. By default it is chosen from the records.
        encoder: `"rnn"` or `"ode-rnn"`.
        poisson: Also model when observations are made.
        steps: Train for this many steps and keep the best. By default it stops once it no longer improves.
        batch_size: Series in a step, over all processes.
        seed: The same seed repeats the run.
        device: Where to train.
        out: A folder to save the model in. Training is then checkpointed beside it.
        resume: Go on from that checkpoint.
        overwrite: Replace a model, or an unfinished run, at `out`.
        progress: Show what was read, and a progress bar, on standard error.
        table_format: What a file does not say about itself.
        on_read: Is given the account of what was read, before training, in place of showing it.
    """
    device = choose_device(device)
    if out is not None:
        folders.check_run(out, resume, overwrite)
    roles = Columns(id, time, values, names, covariates, dose, variables)
    data, brief, whole = _read(table, roles, table_format, origin)
    plan = _plan(data, steps, batch_size, seed, progress)
    settings = _settings(data) | {"encoder": encoder, "poisson": poisson}
    arrays = (data.rows, data.time, data.variable, data.value, data.dose_time, data.dose, data.covariates)
    options = (asdict(data.columns), settings, seed, plan.batch_size)
    checkpoint = folders.checkpoint_for(out, resume, *arrays, data.censored, *options)
    with process_group(device):
        if is_main() and (on_read or progress):
            (on_read or partial(print, file=sys.stderr))(brief)
        forecaster = _train(data, settings, plan, device, checkpoint)
        forecaster.reading = whole
        if out is not None and is_main():
            forecaster.save(out, overwrite=overwrite)
            folders.finish_run(out)
    return forecaster


def _read(
    source: TableSource, roles: Columns, form: TableFormat | None, origin: object
) -> tuple[Dataset, str, str]:
    """Returns the data, and a brief and a whole account of it. The table's cells are let go."""
    reading = read_training_table(source, roles, form, origin)
    records = reading.records
    columns = reading.columns
    scaling = Scaling.fit(records, columns, origin)
    brief, whole = accounts(reading, scaling)
    del reading
    return Dataset(records, columns, scaling), brief, whole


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
    data: Dataset, settings: dict[str, Any], plan: Plan, device: torch.device, checkpoint: ResumeFile | None
) -> Forecaster:
    folds = assign_folds(data, plan.seed)
    with seeded(plan.seed):
        ensemble = Ensemble(max(int(folds.max()) + 1, 1), settings).to(device)
    subjects = np.flatnonzero((data.visits > 0) & ((folds < 0) | (len(ensemble.members) > 1)))
    loss = partial(training_loss, ensemble, data, folds, subjects)
    validate = partial(held_out_score, ensemble, data, folds) if folds.max() >= 0 else None
    progress = train(ensemble, loss, len(subjects), plan, validate=validate, checkpoint=checkpoint)
    report, widths = evaluate(ensemble, data, folds)
    training = {
        "subjects": len(data),
        "observations": len(data.value),
        "seed": plan.seed,
        "steps": progress.step,
        "best_step": progress.best_step or progress.step,
        "backend": ensemble.members[0].backend,
        "backend_reason": ensemble.members[0].backend_reason,
    }
    picture = partial(held_out_picture, ensemble, data, folds, widths)
    return Forecaster(ensemble, data.columns, data.scaling, widths, report, training, picture)
