"""`odeflow density fit`, `score` and `sample`."""

import argparse
import os
from pathlib import Path

from odeflow.cli.options import (
    add_table_options,
    add_training_options,
    at_least,
    check_output,
    column_list,
    table_format,
)

_TABLE = "a CSV, gzipped CSV, Parquet or xlsx file"


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    fit, score, sample = (
        actions.add_parser(name, help=summary, description=summary)
        for name, summary in [
            ("fit", "fit a continuous normalizing flow to a table's numeric columns"),
            ("score", "add each row's log-density, in the table's own units"),
            ("sample", "draw new rows"),
        ]
    )
    fit.add_argument("table", type=Path, metavar="TABLE", help=_TABLE)
    fit.add_argument(
        "--columns",
        type=column_list,
        default=[],
        action="extend",
        metavar="COL[,COL]",
        help="the columns to describe (default: all that hold varying numbers)",
    )
    fit.add_argument(
        "--base",
        choices=["mixture", "normal"],
        default="mixture",
        help="what the flow starts from (default: a mixture of normals, if that scores better than one)",
    )
    add_training_options(fit)
    for action in (score, sample):
        action.add_argument("model", type=Path, metavar="MODEL", help="the folder that `density fit` wrote")
        action.add_argument("--out", required=True, type=Path, metavar="CSV", help="the file to write")
        action.add_argument("--device", default="cpu", help="a PyTorch device, such as cuda (default: cpu)")
    score.add_argument("table", type=Path, metavar="TABLE", help=_TABLE)
    sample.add_argument("-n", required=True, type=at_least(1), metavar="N", help="how many rows")
    sample.add_argument("--seed", type=at_least(0), default=0, metavar="N", help="(default: 0)")
    add_table_options(fit)
    add_table_options(score)
    fit.set_defaults(run=_fit)
    score.set_defaults(run=_score)
    sample.set_defaults(run=_sample)


def _fit(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.density import fit

    names = ["columns", "base", "steps", "batch_size", "seed", "device", "out", "resume", "overwrite"]
    options = {name: getattr(arguments, name) for name in names}
    model = fit(
        arguments.table, **options, progress=not arguments.quiet, table_format=table_format(arguments)
    )
    if os.environ.get("RANK", "0") != "0":
        return
    run, nll, components = model.training, model.training["nll"], len(model.base.centres)
    print(
        f"Fitted {run['rows']:,} rows of {', '.join(model.columns)}; "
        f"kept step {run['best_step']} of {run['steps']}."
    )
    steps = [f"{name} {g.step:g}" for name, g in zip(model.columns, model.grids, strict=True) if g.step]
    if steps:
        print(f"Rounded columns were dequantised over these steps: {', '.join(steps)}.")
    print(f"Negative log-likelihood of {run['held_out_rows']:,} validation rows, in nats (lower is better):")
    print(f"{nll['normalizer']:10.3f}  after normalising the columns\n{nll['flow']:10.3f}  with the flow")
    if components > 1:
        print(f"{nll['model']:10.3f}  with a mixture of {components:,} normals at its start")
    print(f"Saved the model in {arguments.out}, with a picture: {arguments.out / 'samples.png'}")


def _check_output(arguments: argparse.Namespace, *inputs: Path) -> None:
    check_output(
        arguments.out, *inputs, arguments.model / "model.json", arguments.model / "weights.safetensors"
    )


def _score(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.density import Density
    from odeflow.workflows.tables import write_csv

    _check_output(arguments, arguments.table)
    scored = Density.load(arguments.model, arguments.device).score(arguments.table, table_format(arguments))
    write_csv(scored, arguments.out)
    scores = scored["log_prob"].dropna()
    mean = f"; their mean log_prob is {scores.mean():.3f}" if len(scores) else ""
    print(f"Scored {len(scores):,} rows into {arguments.out}{mean}")


def _sample(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.density import Density
    from odeflow.workflows.tables import write_csv

    _check_output(arguments)
    write_csv(
        Density.load(arguments.model, arguments.device).sample(arguments.n, arguments.seed), arguments.out
    )
    print(f"Wrote {arguments.n:,} rows to {arguments.out}")
