"""From a table to a fitted `Density`."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.nn.flows.losses import flow_matching_loss
from odeflow.problem.errors import InputError
from odeflow.workflows import folders
from odeflow.workflows.density.columns import open_table, shuffled_groups, split_rows, training_values
from odeflow.workflows.density.mixture import fit_mixture, standard_normal
from odeflow.workflows.density.model import Density, build_flow
from odeflow.workflows.density.normalizer import Normalizer
from odeflow.workflows.density.pictures import data_against_samples
from odeflow.workflows.density.rounding import dequantize, find_grid
from odeflow.workflows.tables import TableFormat, TableSource
from odeflow.workflows.training.checkpoints import copy_weights
from odeflow.workflows.training.loop import Minibatch, Plan, ResumeFile, cosine, seeded, train
from odeflow.workflows.training.processes import choose_device, is_main, process_group

_HELD_OUT = 0.1
_MOST_HELD_OUT = 2000
_FOLDS = 5
_POOL_ROWS = 200_000
_MIXTURE_ROWS = 24_000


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
    """Fits a continuous normalizing flow to a table by flow matching, and measures it on held-out rows.

    Args:
        table: A DataFrame, or the path of a CSV, Parquet or xlsx file.
        columns: The columns to describe; by default all that hold varying numbers.
        base: The distribution at t = 0: "normal"; or "mixture", one of normals if that scores better.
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
    most = int(np.clip(rows // 3, 2500, 12_000)) if steps is None else steps
    check_every = max(100 if rows < 1000 else 250, most // 16)
    return Plan(
        steps=most,
        batch_size=256 if batch_size is None else batch_size,
        seed=seed,
        learning_rate=8e-3,
        schedule=cosine(most, min(50, 1 + most // 10)),
        clip=1.0,
        average=100,
        check_every=check_every,
        patience=5 * check_every if steps is None else None,
        label="fitting" if progress else None,
    )


def _limits(values: np.ndarray) -> list[list[float]]:
    """Each column's range, widened by a tenth on each side, but not across zero.

    The tails that keep an outlier's score sensible would now and then give an absurd sample.
    """
    low = values.min(0)
    high = values.max(0)
    margin = (high - low) / 10
    low = np.where((low >= 0) & (low <= margin), low, low - margin)
    high = np.where((high <= 0) & (high >= -margin), high, high + margin)
    return [low.tolist(), high.tolist()]


def _fit(
    names: list[str],
    units: dict[str, str],
    values: np.ndarray,
    base: str,
    plan: Plan,
    device: torch.device,
    checkpoint: ResumeFile | None,
) -> Density:
    rng = np.random.default_rng(plan.seed)
    grids = [find_grid(column) for column in values.T]
    held = split_rows(values, _HELD_OUT, _MOST_HELD_OUT, rng)
    rows = rng.permutation(values[~held])
    held_out = rng.permutation(values[held])[: 2 * _MOST_HELD_OUT]
    # Each row several times over, each time at another place in its cell.
    pool = dequantize(np.tile(rows, (int(np.clip(_POOL_ROWS // len(rows), 1, 16)), 1)), grids, rng)
    once = pool[: len(rows)]
    held_out = dequantize(held_out, grids, rng)
    hidden = [128 if len(names) <= 32 else 256] * 2
    with seeded(plan.seed):
        flow = build_flow(len(names), hidden).to(device)
    normalizer = Normalizer.fit(once, shuffled_groups(rows, rng) % _FOLDS)
    model = Density(names, grids, _limits(values), normalizer, flow, hidden, standard_normal(len(names)))
    normalized = torch.from_numpy(model.normalizer.forward(pool)[0]).float()

    def validate() -> float:
        return -float(model.log_prob(held_out).mean())

    def loss(batch: Minibatch) -> Tensor:
        u, noise, t = (x.to(device) for x in (normalized[batch.rows], batch.randn(len(names)), batch.rand()))
        return flow_matching_loss(flow, u, noise=noise, t=t)

    scores = {"normalizer": validate()}  # The field is still zero.
    untrained = copy_weights(flow)
    progress = train(flow, loss, len(pool), plan, validate=validate, checkpoint=checkpoint)
    if progress.best_score is None or progress.best_score > scores["normalizer"]:
        flow.load_state_dict(untrained)
        progress.best_step = 0
    scores["flow"] = validate()
    if base == "mixture":
        with seeded(plan.seed):
            model.base = fit_mixture(model.to_base(once[:_MIXTURE_ROWS])[0], model.to_base(held_out)[0])
    model.training = {
        "rows": len(values),
        "held_out_rows": int(held.sum()),
        "seed": plan.seed,
        "steps": progress.step,
        "best_step": progress.best_step,
        "nll": scores | {"model": validate()},
    }
    model.picture = data_against_samples(model, rows, units, plan.seed)
    return model
