"""Table 2 and Figures 8 to 10: forecasting noisy spirals that were seen at irregular times."""

from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from odeflow.paper.spirals import pictures
from odeflow.paper.spirals.data import GRID, NOISE, WINDOW, Spirals
from odeflow.paper.spirals.latent import PaperODE
from odeflow.paper.spirals.poisson import learn_rates
from odeflow.paper.spirals.rnn import NextPointRNN
from odeflow.workflows.atomic import write_bytes
from odeflow.workflows.training.loop import seeded

PUBLISHED = {
    "latent_ode": {"30": 0.1642, "50": 0.1502, "100": 0.1346},
    "rnn": {"30": 0.3937, "50": 0.3202, "100": 0.1813},
}
MODELS = ("latent_ode", "rnn", "rnn_time_gaps")
KEPT = (30, 50, 100)
SEEDS = 3
STEPS = 3000
POISSON_STEPS = 400
COUNT = 1000
TRAINING_STARTS = (WINDOW, GRID - WINDOW - 1)
TEST_STARTS = (WINDOW, GRID - 2 * WINDOW)  # a later start would run the forecast off the grid
BOTH_WINDOWS = torch.arange(2 * WINDOW)
FUTURE = BOTH_WINDOWS[WINDOW:]
PROTOCOL = (
    "Each model trains on 1,000 noisy spirals of one 100-point window, which starts at a grid index from 100 "
    "to 399, keeping 30, 50 or 100 points. It then reads one window of 1,000 new spirals, which start from "
    "100 to 300. RMSE is for one coordinate over the next window, against the noise-free curve. The noise is "
    "0.3. Figures are the mean and range of three seeds."
)
Runs = dict[str, dict[str, list[float]]]
"""The RMSE by model, points kept and seed."""


def rmse(forecast: Tensor, spirals: Spirals) -> float:
    """The error of a coordinate over the next 100 grid times, against the noise-free curve."""
    return (forecast - spirals.truth(FUTURE)).square().mean().sqrt().item()


def _draw(kept: int) -> tuple[Spirals, Spirals]:
    return Spirals.draw(COUNT, kept, TRAINING_STARTS), Spirals.draw(COUNT, kept, TEST_STARTS)


def demo(out: Path, steps: int | None = None, seed: int = 0) -> None:
    """Fits the latent ODE of Table 2's hardest column, and shows the result."""
    print(f"Fitting a latent ODE to {COUNT:,} noisy spirals. The first run compiles its solver.", flush=True)
    device = torch.device("cpu")
    with seeded(seed):
        training, test = _draw(KEPT[0])
        model = PaperODE()
    model.fit(training, steps or STEPS, seed, "fitting", device)
    path = model.forecast(test.series(device), BOTH_WINDOWS)
    write_bytes(out, pictures.forecasts(test, {"latent ODE": path}))
    print(
        f"Forecast RMSE on new spirals: {rmse(path[WINDOW:], test):.3f} "
        f"(the last point seen scores {rmse(test.points[-1], test):.3f} and the noise is {NOISE})"
    )
    reason = "" if model.backend == "native" else f" ({model.backend_reason})"
    print(f"Solved on the {model.backend} backend{reason}. Saved the picture as {out}")


def _trial(
    kept: int, steps: int, seed: int, device: torch.device, out: Path | None
) -> tuple[list[float], str]:
    """The RMSE of each of `MODELS`, and the latent ODE's backend. With `out`, it draws them."""
    with seeded(seed):
        training, test = _draw(kept)
        latent = PaperODE()
        rnns = [NextPointRNN(time_gaps=False), NextPointRNN(time_gaps=True)]
    models: list[PaperODE | NextPointRNN] = [latent, *rnns]
    for name, model in zip(MODELS, models, strict=True):
        model.fit(training, steps, seed, f"{name}, {kept} points, seed {seed}", device)
    series = test.series(device)
    paths = [latent.forecast(series, BOTH_WINDOWS), *(rnn.forecast(series, FUTURE) for rnn in rnns)]
    if out:
        shown = {"latent ODE": paths[0], "RNN with time gaps": paths[2]}
        write_bytes(out / "spirals.png", pictures.forecasts(test, shown))
        write_bytes(out / "latent-space.png", pictures.latent_space(latent, test, device))
    return [rmse(path[-WINDOW:], test) for path in paths], latent.backend


def _print_table(runs: Runs) -> None:
    print(f"{'RMSE; points kept':<20}" + "".join(f"{kept:<27}" for kept in KEPT).rstrip())
    for name, row in runs.items():
        print(
            f"{name:<20}" + "  ".join(f"{mean(x):.4f} ({min(x):.4f} to {max(x):.4f})" for x in row.values())
        )
    for name, published in PUBLISHED.items():
        print(f"{f'{name} (paper)':<20}" + "".join(f"{error:<27}" for error in published.values()).rstrip())
    print(PROTOCOL)


def run(out: Path, *, steps: int | None, seed: int, device: torch.device) -> dict[str, Any]:
    """Trains the three models on 30, 50 and 100 points with three seeds, then the Poisson example."""
    seeds = list(range(seed, seed + SEEDS))
    runs: Runs = {name: {str(kept): [] for kept in KEPT} for name in MODELS}
    for own in seeds:
        for kept in KEPT:
            is_shown = own == seed and kept == KEPT[0]
            errors, backend = _trial(kept, steps or STEPS, own, device, out if is_shown else None)
            for name, error in zip(MODELS, errors, strict=True):
                runs[name][str(kept)].append(error)
    rate_error = learn_rates(out / "poisson.png", steps or POISSON_STEPS, seed, device)
    _print_table(runs)
    return {
        **{name: {kept: mean(errors) for kept, errors in row.items()} for name, row in runs.items()},
        "by_seed": runs,
        "published": PUBLISHED,
        "poisson_rate_relative_rmse": rate_error,
        "protocol": PROTOCOL,
        "steps": dict.fromkeys(PUBLISHED, steps or STEPS),
        "seed": seed,
        "seeds": seeds,
        "backend": backend,
    }
