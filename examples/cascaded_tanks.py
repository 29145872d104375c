"""Fits Bernoulli's equations plus a small network to two water tanks, driven by their pump's voltage.

python examples/cascaded_tanks.py cascaded_tanks.csv

The table needs the columns uEst, yEst, uVal and yVal, with a row every 4 s. `Est` is fitted. `Val` is
simulated freely from its first 50 levels. `--validate` does that to the last quarter of `Est` instead.
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import odeflow
from odeflow.workflows.tables import read_table

MINUTES = 4 / 60
"""From one row to the next."""

HISTORY = 50
FULL = 10.0
PENALTY = 1e-2
"""On the network's mean square. It leaves to the network only what the physics cannot explain."""


class Record(NamedTuple):
    voltages: torch.Tensor
    levels: torch.Tensor

    def part(self, rows):
        return Record(self.voltages[rows], self.levels[rows])


class Tanks(nn.Module):
    """Each tank drains as the root of its level. A full one overflows, the upper partly into the lower."""

    def __init__(self):
        super().__init__()
        self.log_rates = nn.Parameter(torch.tensor([2.0, 2.0, 2.0, 2.0, 0.5]).log())
        self.network = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        nn.init.zeros_(self.network[-1].weight)
        nn.init.zeros_(self.network[-1].bias)

    def correction(self, levels, voltage):
        return self.network(torch.cat([levels / 2.5 - 2, voltage - 3], -1))

    def forward(self, t, levels, pump):
        filling, upper_drain, passing, lower_drain, spilling = self.log_rates.exp()
        upper, lower = nn.functional.softplus(levels, 10).sqrt()
        upper_excess, lower_excess = 10 * nn.functional.softplus(levels - FULL, 10)
        voltage = pump(t)
        physics = [
            filling * voltage[0] - upper_drain * upper - upper_excess,
            passing * upper - lower_drain * lower + spilling * upper_excess - lower_excess,
        ]
        return torch.stack(physics) + self.correction(levels, voltage)


def simulate(model, start, voltages):
    times = MINUTES * torch.arange(len(voltages), dtype=torch.float64)
    pump = odeflow.Signal(times, voltages, kind="hold")
    return odeflow.solve(model, start, times, args=(pump,)).ys


def rmse(levels, record):
    return (levels[:, 1] - record.levels).square().mean().sqrt()


def fit(model, start, parameters, record, steps):
    """Fits the parameters, and the levels at the start."""
    optimizer = torch.optim.Adam([{"params": [start], "lr": 0.1}, {"params": parameters}], lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        levels = simulate(model, start, record.voltages)
        corrections = model.correction(levels.detach(), record.voltages[:, None])
        optimizer.zero_grad()
        (rmse(levels, record).square() + PENALTY * corrections.square().mean()).log().backward()
        optimizer.step()
        schedule.step()


def first_guess(record):
    return record.levels[0].repeat(2).requires_grad_()


def free_run(model, record):
    """The error after the history, from which only the levels at the start are fitted."""
    start = first_guess(record)
    fit(model, start, [], record.part(slice(HISTORY)), 200)
    with torch.no_grad():
        return rmse(
            simulate(model, start, record.voltages)[HISTORY:], record.part(slice(HISTORY, None))
        ).item()


def read(path):
    names = ["uEst", "yEst", "uVal", "yVal"]
    table = read_table(path, names)
    columns = [table.numbers(name) for name in names]
    for name, column in zip(names, columns, strict=True):
        table.refuse(name, np.isnan(column), "is missing. Fill it in.")
    if len(table) <= 4 * HISTORY:
        raise odeflow.TableError(f"{path} has {len(table)} rows. Give more than {4 * HISTORY}.")
    columns = list(map(torch.from_numpy, columns))
    return Record(*columns[:2]), Record(*columns[2:])


def main(path, steps, validate=False):
    torch.manual_seed(0)
    seen, held_out = read(path)
    if validate:
        cut = 3 * len(seen.levels) // 4
        seen, held_out = seen.part(slice(cut)), seen.part(slice(cut - HISTORY, None))
    model = Tanks().double()
    start = first_guess(seen)
    errors = []
    for title, parameters in [("Physics alone", [model.log_rates]), ("With the network", model.parameters())]:
        fit(model, start, parameters, seen, steps)
        errors.append(free_run(model, held_out))
        fitted = rmse(simulate(model, start, seen.voltages), seen)
        print(f"{title}: RMS error {fitted:.3f} V on the fitted record, {errors[-1]:.3f} V on the held-out")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a CSV file with the columns uEst, yEst, uVal and yVal")
    parser.add_argument("--steps", type=int, default=1000, help="steps of Adam in each of the two fits")
    parser.add_argument("--validate", action="store_true", help="leave Val alone")
    options = parser.parse_args()
    try:
        main(options.table, options.steps, options.validate)
    except odeflow.OdeflowError as error:
        parser.exit(1, f"{error}\n")
