"""Fits Lotka-Volterra rates plus a neural correction to yearly counts of pelts, by multiple shooting.

python examples/lynx_hare.py hudson-bay-lynx-hare.csv

The table needs the columns Year, Hare and Lynx. The last years are held out, and forecast.
"""

import argparse

import torch
from torch import nn

import odeflow
from odeflow.workflows.tables import read_table

SEGMENT = 3
"""Observations per segment."""


class Ecosystem(nn.Module):
    """The growth rates of log hares and log lynxes, each counted in units of its geometric mean."""

    def __init__(self):
        super().__init__()
        self.log_rates = nn.Parameter(torch.zeros(4))
        self.correction = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
        nn.init.zeros_(self.correction[-1].weight)
        nn.init.zeros_(self.correction[-1].bias)

    def forward(self, t, y):
        (hares, lynxes), (birth, predation, death, feeding) = y.exp().unbind(-1), self.log_rates.exp()
        return torch.stack([birth - predation * lynxes, feeding * hares - death], -1) + self.correction(y)


def read(path):
    table = read_table(path, ["Year", "Hare", "Lynx"])
    years, *counts = (torch.from_numpy(table.numbers(name)) for name in ("Year", "Hare", "Lynx"))
    logs = torch.stack(counts, -1).log()
    if not (logs.isfinite().all() and years.isfinite().all()):
        raise odeflow.TableError(
            f"{path} has an empty cell, or a count that is not positive. Remove that row."
        )
    return (years - years.min()).sort().values, logs[years.argsort()]


def fit(model, states, parameters, t, observed, steps):
    """Fits the parameters and the segments' first states. The gaps between segments weigh more and more."""
    optimizer = torch.optim.Adam([*parameters, states], lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for weight in torch.logspace(0, 1.5, steps):
        shots = odeflow.multiple_shooting(
            model, states, t, range(0, len(t) - 1, SEGMENT), rtol=1e-3, atol=1e-3
        )
        # The penalty leaves to the network only what the rates cannot explain.
        penalty = model.correction(observed).square().mean()
        loss = (shots.ys - observed).square().mean() + weight * shots.gaps.square().mean() + penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def report(title, model, y0, t, observed, seen, units):
    """Judges one unbroken path from the first state."""
    errors = (odeflow.solve(model, y0, t).ys - observed).square()
    fitted, forecast = errors[:seen].mean().sqrt(), errors[seen:].mean().sqrt()
    birth, predation, death, feeding = model.log_rates.exp()
    print(
        f"{title}: RMS error of log counts {fitted:.3f} on the fitted years, {forecast:.3f} on the held-out"
    )
    print(f"  hares'  = {birth:.3f} hares - {predation / units[1]:.4f} hares lynxes")
    print(f"  lynxes' = {feeding / units[0]:.4f} hares lynxes - {death:.3f} lynxes")
    return fitted.item()


def main(path, steps, held_out):
    torch.manual_seed(0)
    t, logs = read(path)
    seen = len(t) - held_out
    if held_out < 1 or seen <= SEGMENT + 1:
        raise odeflow.InputError(
            f"Hold out at least 1 of the {len(t)} rows, and keep at least {SEGMENT + 2}."
        )
    centre = logs[:seen].mean(0)
    observed, model = logs - centre, Ecosystem().double()
    states, errors = observed[: seen - 1 : SEGMENT].clone().requires_grad_(), []
    for title, parameters in [("Rates alone", [model.log_rates]), ("With the network", model.parameters())]:
        fit(model, states, parameters, t[:seen], observed[:seen], steps)
        errors.append(report(title, model, states[0], t, observed, seen, centre.exp()))
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a CSV file with the columns Year, Hare and Lynx")
    parser.add_argument("--steps", type=int, default=120, help="steps of Adam in each of the two fits")
    parser.add_argument("--held-out", type=int, default=4, help="how many of the last years to forecast")
    options = parser.parse_args()
    try:
        main(options.table, options.steps, options.held_out)
    except odeflow.OdeflowError as error:
        parser.exit(1, f"{error}\n")
