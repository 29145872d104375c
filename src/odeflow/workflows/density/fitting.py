"""From a table to a fitted `Density`."""

import os
from collections.abc import Sequence

import numpy as np
import torch

from odeflow.problem.errors import InputError
from odeflow.workflows import folders
from odeflow.workflows.density.bounds import sample_limits
from odeflow.workflows.density.columns import open_table, training_values
from odeflow.workflows.density.mixture import standard_normal
from odeflow.workflows.density.model import Density, build_flow
from odeflow.workflows.density.normalizer import Normalizer
from odeflow.workflows.density.pictures import data_against_samples
from odeflow.workflows.density.rounding import find_grid
from odeflow.workflows.density.split import Split
from odeflow.workflows.density.stages import feed_mixtures, train_flow
from odeflow.workflows.tables import TableFormat, TableSource
from odeflow.workflows.training.loop import Plan, ResumeFile, one_cycle, seeded
from odeflow.workflows.training.processes import choose_device, is_main, process_group


def fit(
    table: TableSource,
    *,
    columns: str | Sequence[str] = (),
    base: str = "mixture",
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    table_format: TableFormat | None = None,
) -> Density:
    """Fits a continuous normalizing flow to a table by its likelihood, and measures it on held-out rows.

    Args:
        table: A DataFrame, or the path of a CSV, Parquet or xlsx file.
        columns: The columns to describe; by default all that hold varying numbers.
        base: What the flow starts from: "normal"; or "mixture", normals that enter along its way.
        steps: Train for this many steps and keep the best. By default it stops once it no longer improves.
        batch_size: Rows in a step, over all processes.
        seed: The same seed repeats the run.
        device: Where to train.
        out: A folder to save the model in. Training is then checkpointed beside it.
        resume: Go on from that checkpoint.
        overwrite: Replace a model, or an unfinished run, at `out`.
        progress: Show a progress bar.
        table_format: What a file does not say about itself.
    """
    if base not in ("mixture", "normal"):
        raise InputError(f'base is {base!r}. Choose "mixture" or "normal".')
    device = choose_device(device)
    wanted = [columns] if isinstance(columns, str) else list(columns)
    if out is not None:
        folders.check_run(out, resume, overwrite)
    cells = open_table(table, wanted, table_format)
    names, values = training_values(cells, wanted)
    units = cells.sheet.units
    del cells
    plan = _plan(len(values), steps, batch_size, seed, progress)
    checkpoint = folders.checkpoint_for(out, resume, values, names, seed, plan.steps, plan.batch_size)
    with process_group(device):
        model = _fit(names, units, values, base, plan, device, checkpoint)
        if out is not None and is_main():
            model.save(out, overwrite=overwrite)
            folders.finish_run(out)
    return model


def _plan(rows: int, steps: int | None, batch_size: int | None, seed: int, progress: bool) -> Plan:
    most = int(np.clip(rows // 10, 1200, 2500)) if steps is None else steps
    check_every = int(np.clip(rows // 60, 25, 125))
    return Plan(
        steps=most,
        batch_size=256 if batch_size is None else batch_size,
        seed=seed,
        learning_rate=8e-3,
        schedule=one_cycle(most, 20),
        clip=1.0,
        average=30,
        check_every=check_every,
        patience=6 * check_every if steps is None else None,
        label="fitting" if progress else None,
    )


def _fit(
    names: list[str],
    units: dict[str, str],
    values: np.ndarray,
    base: str,
    plan: Plan,
    device: torch.device,
    checkpoint: ResumeFile | None,
) -> Density:
    grids = [find_grid(column) for column in values.T]
    split = Split.of(values, grids, plan.seed)
    hidden = [64 if len(names) <= 16 else 128] * 2
    with seeded(plan.seed):
        flow = build_flow(len(names), hidden).to(device)
    normalizer = Normalizer.fit(split.once, split.folds)
    limits = sample_limits(values, grids)
    model = Density(
        names, grids, limits, normalizer, flow, hidden, standard_normal(len(names)), torch.zeros(1)
    )
    scores = {"normalizer": split.score(model)}  # The field is still zero.
    progress = train_flow(model, split, plan, checkpoint, scores["normalizer"])
    scores["flow"] = split.score(model)
    if base == "mixture":
        scores["mixture"] = feed_mixtures(model, split, plan.seed)
    model.training = {
        "rows": len(values),
        "held_out_rows": len(values) - len(split.rows),
        "seed": plan.seed,
        "steps": progress.step,
        "best_step": progress.best_step,
        "nll": scores | {"model": split.score(model)},
    }
    model.picture = data_against_samples(model, split.rows, units, plan.seed)
    return model
