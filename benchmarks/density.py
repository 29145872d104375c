"""Held-out likelihood of `odeflow density` beside Gaussian mixtures and zuko's spline flow.

    python -m benchmarks.density DATA_DIR [--tables wine diamonds quakes]

Repeated rows are dropped and a fifth of the rest held out. Every model is scored on the same test points,
dequantised over the same steps, in the table's own units. The mixture's size is chosen on those test points,
which flatters it.
"""

import argparse
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import zuko
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from odeflow.workflows.density import Density, fit
from odeflow.workflows.density.columns import read_columns, split_rows
from odeflow.workflows.density.mixture import standard_normal
from odeflow.workflows.density.model import build_flow
from odeflow.workflows.density.rounding import Grid, dequantize
from odeflow.workflows.density.split import Split
from odeflow.workflows.density.stages import feed_mixtures
from odeflow.workflows.tables import read_table
from odeflow.workflows.training.loop import Plan, cosine, seeded, train

TABLES = {
    "wine": ("winequality-white.csv", {"quality"}),
    "diamonds": ("diamonds.csv.gz", {"rownames", "cut", "color", "clarity"}),
    "quakes": ("quakes_all.csv", set()),
}


def gaussian_mixtures(rows: np.ndarray, test: np.ndarray) -> dict[int, float]:
    """The test NLL by the number of components, until two sizes in a row do no better."""
    scores: dict[int, float] = {}
    for count in (1, 4, 8, 12, 16, 32, 64, 128, 192, 256):
        if count * rows.size > 40_000_000:  # One such fit takes minutes.
            break
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            scores[count] = -GaussianMixture(count, random_state=0).fit(rows).score(test)
        if min(scores, key=scores.__getitem__) not in list(scores)[-2:]:
            break
    return scores


def spline_flow(rows: np.ndarray, grids: list[Grid], test: np.ndarray, seed: int) -> float:
    """The test NLL of a neural spline flow, with fresh dequantisation at each step and early stopping."""
    rng = np.random.default_rng(seed)
    held = split_rows(rows, 0.1, 2000, rng)
    x, held_out = torch.tensor(rows[~held]).float(), torch.tensor(dequantize(rows[held], grids, rng)).float()
    cells, steps = torch.tensor([grid.step for grid in grids]).float(), 4000
    with seeded(seed):
        flow = zuko.flows.NSF(rows.shape[1], transforms=3, hidden_features=(64, 64), bins=16)
    plan = Plan(steps, 256, seed, 4e-3, cosine(steps), 5.0, 50, check_every=100, patience=800, label=None)
    train(
        flow,
        lambda batch: -flow().log_prob(x[batch.rows] + (batch.rand(len(cells)) - 0.5) * cells),
        len(x),
        plan,
        validate=lambda: -flow().log_prob(held_out).mean().item(),
    )
    with torch.no_grad():
        return -flow().log_prob(torch.tensor(test).float()).mean().item()


def ablations(model: Density, rows: np.ndarray, seed: int) -> dict[str, Density]:
    """The model without its mixtures, without its flow, and without both. Each has the same normaliser."""
    size = len(model.columns)
    flow_alone = replace(model, base=standard_normal(size), entries=torch.zeros(1))
    neither = replace(flow_alone, flow=build_flow(size, model.hidden))  # A new field is zero.
    mixtures_alone = replace(neither)
    feed_mixtures(mixtures_alone, Split.of(rows, model.grids, seed), seed)
    return {
        "odeflow's normaliser and as many mixtures, no flow": mixtures_alone,
        "odeflow's normaliser and flow: --base normal": flow_alone,
        "odeflow's normaliser alone": neither,
    }


def compare(path: Path, ignored: set[str], seed: int, peers: bool) -> None:
    table, rng = read_table(path), np.random.default_rng(seed)
    names = [name for name in table.columns if name not in ignored]
    values = rng.permutation(np.unique(read_columns(table, names), axis=0))
    test, rows = np.split(values, [len(values) // 5])
    print(f"{path.name}: {len(rows):,} rows to fit and {len(test):,} to test, {len(names)} columns")

    def show(name: str, nll: float, note: str = "") -> None:
        print(f"  {name:<52}{nll:8.3f}{note}", flush=True)

    start = time.perf_counter()
    model = fit(pd.DataFrame(rows, columns=names), seed=seed, progress=False)
    print(f"  odeflow's fit took {time.perf_counter() - start:.0f} s")
    test, noisy = dequantize(test, model.grids, rng), dequantize(rows, model.grids, rng)
    whole = model.log_prob(test)
    show("odeflow", -whole.mean())
    for name, ablated in ablations(model, rows, seed).items():
        own = ablated.log_prob(test)
        losses = whole - own
        show(name, -own.mean(), f"  worse by {losses.mean():.3f} ± {losses.std() / len(losses) ** 0.5:.3f}")
    if not peers:
        return
    mean, scale = noisy.mean(0), noisy.std(0)
    rows, noisy, test = ((x - mean) / scale for x in (rows, noisy, test))
    scores, units = gaussian_mixtures(noisy, test), np.log(scale).sum()
    best = min(scores, key=scores.__getitem__)
    show("one Gaussian", scores[1] + units)
    show(f"best Gaussian mixture ({best} of up to {max(scores)} components)", scores[best] + units)
    grids = [Grid(grid.step / s) for grid, s in zip(model.grids, scale, strict=True)]
    show("zuko's spline flow", spline_flow(rows, grids, test, seed) + units)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds the tables")
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true", help="measure odeflow only")
    arguments = parser.parse_args()
    print("Test negative log-likelihood, in nats for a row; lower is better.")
    for name in arguments.tables:
        file, ignored = TABLES[name]
        compare(arguments.data / file, ignored, arguments.seed, not arguments.no_peers)


if __name__ == "__main__":
    main()
