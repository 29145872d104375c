"""Run by test_distributed.py: stores a minibatch's gradient, then trains with the real command."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from odeflow.cli import main
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.latent import LatentODEs, training_loss
from odeflow.workflows.series.reading import read_training_table
from odeflow.workflows.series.scaling import Scaling
from odeflow.workflows.training.loop import Minibatch, Plan, accumulate_gradients, seeded
from odeflow.workflows.training.processes import process_group, rank_and_size


def gradient(table):
    """Returns the gradient of one minibatch of 7 series, and the steps that this process's solver took."""
    read = read_training_table(table, Columns("id", "time", ["conc"], dose="dose"))
    data = Dataset(read.records, read.columns, Scaling.fit(read.records, read.columns))
    with seeded(0):
        ensemble = LatentODEs(1, {"features": 1, "correlated": True, "fastest": 20.0})
    steps = []
    ensemble.members[0].dynamics.register_forward_hook(lambda _, __, out: steps.append(out[1].stats.accepted))
    loss = partial(training_loss, ensemble, data, np.full(len(data), -1), np.arange(len(data)))
    accumulate_gradients(ensemble, loss, Minibatch(len(data), Plan(1, 7), 0), 7)
    return {"gradient": torch.cat([p.grad.flatten() for p in ensemble.parameters()]), "steps": steps[0]}


def command(folder, name):
    columns = ["--id", "id", "--time", "time", "--values", "conc", "--dose", "dose"]
    return main(["fit", str(folder / "table.csv"), *columns, "--steps", "3", "--out", str(folder / name)])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with process_group(torch.device("cpu")):
        save_file(gradient(folder / "table.csv"), folder / f"{rank_and_size()[0]}.safetensors")
        sys.exit(command(folder, "two"))
