"""Table 1 and Figure 3: an ODE-Net against a ResNet on MNIST."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from odeflow.paper.memory import peak_megabytes
from odeflow.paper.mnist import pictures
from odeflow.paper.mnist.data import Digits, load
from odeflow.paper.mnist.models import METHODS, NAMES, Classifier
from odeflow.paper.mnist.schedules import BATCH, Schedule
from odeflow.paper.mnist.tolerance import IMAGES, sweep
from odeflow.paper.mnist.training import fit
from odeflow.problem.errors import ModelError
from odeflow.workflows.atomic import write_bytes
from odeflow.workflows.training.checkpoints import Progress
from odeflow.workflows.training.processes import is_main, process_group

PUBLISHED = {"mlp": 1.60, "resnet": 0.41, "rknet": 0.47, "odenet": 0.42}
COLUMNS = {
    "test_error_percent": ("error, %", ".2f"),
    "parameters": ("parameters", ","),
    "peak_memory_mb": ("peak, MB", ".0f"),
    "training_seconds": ("training, s", ".0f"),
    "steps": ("steps", ","),
    "nfe": ("NFE", ""),
    "backward_nfe": ("backward NFE", ""),
}


def run(
    out: Path,
    *,
    data: Path | None,
    steps: int | None,
    seed: int,
    device: torch.device,
    full: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Trains the four networks, then measures them in the main process."""
    paths = {name: out / f"{name}.checkpoint" for name in NAMES}
    training, test, is_original = load(data)
    _clear(list(paths.values()), resume, overwrite)
    fitted = {}
    with process_group(device):
        for name, path in paths.items():
            schedule = Schedule.of(name, len(training.labels), steps, full)
            fitted[name] = fit(name, training, schedule, seed, device, path, resume)
        if not is_main():
            return {}
    rows = {name: _measure(*fitted[name], test, device) for name in NAMES}
    results = {key: {name: row[key] for name, row in rows.items()} for key in COLUMNS}
    write_bytes(out / "table-1.png", pictures.table(results, PUBLISHED))
    epoch = len(training.labels) / schedule.batch_size
    figure = _figure_3(out, *fitted["odenet"], epoch, test, device)
    _print_table(rows)
    notes = {"schedule": "full" if full else "short", "seed": seed, "original_data": is_original}
    return {**results, "published_test_error_percent": PUBLISHED, **figure, **notes}


def _clear(checkpoints: list[Path], resume: bool, overwrite: bool) -> None:
    """Leaves no earlier run's networks, which a later --resume would meet, unless this run resumes them."""
    for path in checkpoints:
        if path.exists() and not resume:
            if not overwrite:
                raise ModelError(
                    f"{path.parent} holds the networks of an earlier run. Pass --resume to go on with them, "
                    "or --overwrite to start again."
                )
            path.unlink(missing_ok=True)


def _measure(model: nn.Module, progress: Progress, test: Digits, device: torch.device) -> dict[str, Any]:
    """A row of the table. Memory and NFE are those of one batch's forward and backward pass."""
    with torch.no_grad():
        batches = test.pixels(slice(None), device).split(BATCH)
        guesses = torch.cat([model(images).argmax(1).cpu() for images in batches])
    labels = test.labels[:BATCH].to(device)
    model.zero_grad()
    memory = peak_megabytes(lambda: nn.functional.cross_entropy(model(batches[0]), labels).backward(), device)
    stats = getattr(getattr(model, "body", None), "stats", None)
    return {
        "test_error_percent": 100 * int((guesses != test.labels).sum()) / len(guesses),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "peak_memory_mb": memory,
        "training_seconds": progress.seconds,
        "steps": progress.step,
        "nfe": stats and stats.nfe,
        "backward_nfe": stats and stats.backward_nfe,
    }


def _figure_3(
    out: Path, model: nn.Module, progress: Progress, epoch: float, test: Digits, device: torch.device
) -> dict[str, Any]:
    """`epoch` is the number of steps in one."""
    assert isinstance(model, Classifier)
    settings = sweep(model, test, device)
    growth = {"epoch": [step / epoch for step, _ in progress.observations]}
    growth |= {method: [nfe[method] for _, nfe in progress.observations] for method in METHODS}
    images = min(IMAGES, len(test.labels))
    write_bytes(out / "figure-3.png", pictures.figure_3(settings, growth))
    write_bytes(out / "accuracy-against-tolerance.png", pictures.accuracy(settings, images))
    rows = [setting._asdict() | {"few": setting.few._asdict()} for setting in settings]
    return {"tolerances": rows, "nfe_during_training": growth}


def _print_table(rows: dict[str, dict[str, Any]]) -> None:
    print(f"{'':<8}{'paper, %':>9}" + "".join(f"{title:>13}" for title, _ in COLUMNS.values()))
    for name, row in rows.items():
        cells = ("-" if row[key] is None else format(row[key], spec) for key, (_, spec) in COLUMNS.items())
        print(f"{NAMES[name]:<8}{PUBLISHED[name]:9.2f}" + "".join(f"{cell:>13}" for cell in cells))
