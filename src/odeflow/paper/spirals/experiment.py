"""Table 2 and Figures 8 to 10: forecasting noisy spirals that were seen at irregular times."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.paper.spirals import pictures
from odeflow.paper.spirals.data import GRID, NOISE, SCALE, WINDOW, Spirals
from odeflow.paper.spirals.models import NextPointRNN, fit_paths, latent_ode, plan
from odeflow.workflows.atomic import write_bytes
from odeflow.workflows.training.loop import Minibatch, seeded, train

PUBLISHED = {
    "latent_ode": {"30": 0.1642, "50": 0.1502, "100": 0.1346},
    "rnn": {"30": 0.3937, "50": 0.3202, "100": 0.1813},
}
STEPS = 4000
RNN_STEPS = 1000
DEMO_STEPS = 700
POISSON_STEPS = 400
COUNT = 1000
STARTS = (WINDOW, GRID - 2 * WINDOW)  # a later start would run the forecast off the grid
FUTURE = torch.arange(WINDOW, 2 * WINDOW)
PROTOCOL = (
    "Each model trains on 1,000 noisy spirals of two 100-point windows, keeping 30, 50 or 100 points of each "
    "window; the paper trains on one window. It then reads the first window of 1,000 new spirals. RMSE is "
    "for one coordinate over the second window, against the noise-free curve. The noise is 0.3."
)


def rmse(forecast: Tensor, spirals: Spirals) -> float:
    """The error of a coordinate over the next 100 grid times, against the noise-free curve."""
    return (forecast - spirals.truth(FUTURE)).square().mean().sqrt().item()


def _draw(kept: int) -> tuple[Spirals, Spirals]:
    return Spirals.draw(COUNT, kept, STARTS, windows=2), Spirals.draw(COUNT, kept, STARTS)


def demo(out: Path, steps: int | None = None, seed: int = 0) -> None:
    """Fits the hardest column of Table 2 briefly, and shows the result."""
    print(f"Fitting a latent ODE to {COUNT:,} noisy spirals. The first run compiles its solver.", flush=True)
    with seeded(seed):
        training, test = _draw(30)
        model = latent_ode()
    path = fit_paths(model, training, test, plan(steps or DEMO_STEPS, seed, "fitting"), torch.device("cpu"))
    write_bytes(out, pictures.forecasts(test, {"latent ODE": path}))
    print(
        f"Forecast RMSE on new spirals: {rmse(path[WINDOW:], test):.3f} "
        f"(the last point seen scores {rmse(test.points[-1], test):.3f} and the noise is {NOISE})"
    )
    reason = "" if model.backend == "native" else f" ({model.backend_reason})"
    print(f"Solved on the {model.backend} backend{reason}. Saved the picture as {out}")


def run(out: Path, *, steps: int | None, seed: int, device: torch.device) -> dict[str, Any]:
    """Trains the three models on 30, 50 and 100 points a window, then the Poisson example."""
    table: dict[str, dict[str, float]] = {"latent_ode": {}, "rnn": {}, "rnn_time_gaps": {}}
    for kept in (30, 50, 100):
        with seeded(seed):
            training, test = _draw(kept)
            model = latent_ode()
            baselines = {"rnn": NextPointRNN(time_gaps=False), "rnn_time_gaps": NextPointRNN(time_gaps=True)}
        latent_plan = plan(steps or STEPS, seed, f"latent_ode, {kept} points")
        paths = {"latent_ode": fit_paths(model, training, test, latent_plan, device)}
        for name, rnn in baselines.items():
            rnn.fit(training, plan(steps or RNN_STEPS, seed, f"{name}, {kept} points"), device)
            paths[name] = rnn.forecast(test.series(device), FUTURE)
        for name, path in paths.items():
            table[name][str(kept)] = rmse(path[-WINDOW:], test)
        if kept == 30:
            shown = {"latent ODE": paths["latent_ode"], "RNN with time gaps": paths["rnn_time_gaps"]}
            write_bytes(out / "spirals.png", pictures.forecasts(test, shown))
            write_bytes(out / "latent-space.png", pictures.latent_space(model, test, device))
    rate_error = _poisson_example(out / "poisson.png", steps or POISSON_STEPS, seed, device)
    print(f"{'RMSE; points kept':<24}" + "".join(f"{kept:>8}" for kept in table["rnn"]))
    for name, row in (table | {f"{name} (paper)": row for name, row in PUBLISHED.items()}).items():
        print(f"{name:<24}" + "".join(f"{error:8.4f}" for error in row.values()))
    print(PROTOCOL)
    budget = {"latent_ode": steps or STEPS, "rnn": steps or RNN_STEPS}
    notes = {"protocol": PROTOCOL, "steps": budget, "seed": seed, "backend": model.backend}
    return {**table, "published": PUBLISHED, "poisson_rate_relative_rmse": rate_error, **notes}


def _wave(times: Tensor, phase: Tensor) -> tuple[Tensor, Tensor]:
    """A wave, and the rate at which it is observed: often when it is high, seldom when it is low."""
    value = torch.sin(2 * torch.pi * (times + phase))
    return value, 20 + 18 * value


def _observe_waves(phase: Tensor) -> tuple[Tensor, Tensor]:
    """Thins a steady Poisson process on [0, 1]. Returns times, padded to end at 1, and noisy values."""
    ceiling = 38
    times = torch.empty(3 * ceiling, len(phase)).exponential_(ceiling).cumsum(0)
    kept = (times < 1) & (ceiling * torch.rand_like(times) < _wave(times, phase)[1])
    times = torch.where(kept, times, 1).sort(0).values[: int(kept.sum(0).max()) + 1]
    values = _wave(times, phase)[0] + NOISE / SCALE * torch.randn_like(times)
    return times, torch.where(times < 1, values, torch.nan)[..., None]


def _poisson_example(path: Path, steps: int, seed: int, device: torch.device) -> float:
    """Learns when waves are observed. Returns the RMSE of the rate on new waves, relative to its mean."""
    with seeded(seed):
        phase = torch.rand(COUNT + 100)
        model = latent_ode(1, poisson=True).to(device)
        times, values = (tensor.to(device) for tensor in _observe_waves(phase))

    def loss(batch: Minibatch) -> Tensor:
        return model(SeriesBatch(times[:, batch.rows], values[:, batch.rows])) / len(times)

    train(model, loss, COUNT, plan(steps, seed, "Poisson rate"))
    test = SeriesBatch(times[:, COUNT:], values[:, COUNT:])
    grid = torch.linspace(0, 1, 101)
    with torch.no_grad():
        learned = model.rate(test, grid.to(device))[..., 0].cpu()
    _, true = _wave(grid[:, None], phase[COUNT:])
    write_bytes(path, pictures.rates(test, grid, learned, true))
    return ((learned - true).square().mean().sqrt() / true.mean()).item()
