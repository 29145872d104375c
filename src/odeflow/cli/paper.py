"""`odeflow paper EXPERIMENT`.

Each package of `odeflow.paper` has `experiment.run`, whose parameters are named after the flags that it
needs; it refuses the `SWITCHES` that are not among them. It writes its pictures into the folder `out`,
prints its table, and returns what belongs in `results.json`.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

from odeflow.cli.options import at_least, is_first_process, picked
from odeflow.problem.errors import InputError

EXPERIMENTS = {
    "mnist": "an ODE-Net against a ResNet, and the solver's work (Table 1, Figure 3)",
    "flows": "continuous against discrete planar flows in two dimensions (Figures 4 and 5)",
    "spirals": "latent ODE against RNNs on irregularly sampled spirals (Table 2)",
    "limits": "Euler's limit, memory against depth, the adjoint's drift, and maps that need augmenting",
}
SWITCHES = ("full", "overwrite", "resume")


def configure(parser: argparse.ArgumentParser) -> None:
    listing = "; ".join(f"{name}: {summary}" for name, summary in EXPERIMENTS.items())
    parser.add_argument("experiment", choices=list(EXPERIMENTS), metavar="EXPERIMENT", help=listing)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for results and pictures")
    parser.add_argument("--data", type=Path, metavar="DIR", help="MNIST's IDX files (default: download them)")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=at_least(1), metavar="N", help="training steps for each model")
    budget.add_argument("--full", action="store_true", help="mnist, flows: the paper's own schedule")
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="N", help="(default: 0)")
    parser.add_argument("--device", default="cpu", help="a PyTorch device, such as cuda (default: cpu)")
    again = parser.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="mnist, flows: go on with the run at --out")
    again.add_argument("--overwrite", action="store_true", help="mnist: replace its networks")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.atomic import write_bytes
    from odeflow.workflows.training.processes import choose_device

    device = choose_device(arguments.device)
    experiment = importlib.import_module(f"odeflow.paper.{arguments.experiment}.experiment")
    taken = inspect.signature(experiment.run).parameters
    for name in SWITCHES:
        if getattr(arguments, name) and name not in taken:
            raise InputError(
                f"{arguments.experiment} takes no --{name}. Leave it out; --steps sets the budget."
            )
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = experiment.run(**picked(arguments, *taken) | {"device": device})
    if is_first_process():
        write_bytes(arguments.out / "results.json", f"{json.dumps(results, indent=2)}\n".encode())
        print(f"Results and pictures are in {arguments.out}")
