"""`odeflow paper EXPERIMENT`.

An experiment is a module of `odeflow.paper` with `run(out, *, data, steps, seed, device)`. It writes its
pictures into the folder `out`, prints its table, and returns what belongs in `results.json`. One that
also takes `full` accepts `--full`.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

from odeflow.cli.options import at_least
from odeflow.core.errors import InputError

EXPERIMENTS = {
    "flows": "continuous against discrete planar flows in two dimensions (Figures 4 and 5)",
    "spirals": "latent ODE against RNNs on irregularly sampled spirals (Table 2)",
}


def configure(parser: argparse.ArgumentParser) -> None:
    listing = "; ".join(f"{name}: {summary}" for name, summary in EXPERIMENTS.items())
    parser.add_argument("experiment", choices=list(EXPERIMENTS), metavar="EXPERIMENT", help=listing)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for results and pictures")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the data, for experiments that read any")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=at_least(1), metavar="N", help="training steps for each model")
    budget.add_argument("--full", action="store_true", help="train for as long as the paper did")
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="N", help="(default: 0)")
    parser.add_argument("--device", default="cpu", help="a PyTorch device, such as cuda (default: cpu)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.atomic import replacing
    from odeflow.workflows.processes import choose_device

    device = choose_device(arguments.device)
    experiment = importlib.import_module(f"odeflow.paper.{arguments.experiment}")
    full = {"full": True} if arguments.full else {}
    if full and "full" not in inspect.signature(experiment.run).parameters:
        raise InputError(f"{arguments.experiment} has no --full budget. Set one with --steps.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = experiment.run(
        arguments.out, data=arguments.data, steps=arguments.steps, seed=arguments.seed, device=device, **full
    )
    with replacing(arguments.out / "results.json") as temporary:
        temporary.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    print(f"Results and pictures are in {arguments.out}")
