"""`odeflow fit TABLE`."""

import argparse
import os
from pathlib import Path

from odeflow.cli.options import add_table_options, add_training_options, column_list, table_format


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    listed = {"type": column_list, "default": [], "action": "extend"}
    add("table", type=Path, metavar="TABLE", help="a CSV, gzipped CSV, Parquet or xlsx file")
    add("--id", required=True, metavar="COL", help="the column that tells subjects apart")
    add("--time", required=True, metavar="COL", help="the column of times: numbers or dates")
    add("--values", required=True, metavar="COL[,COL]", help="the columns to forecast", **listed)  # type: ignore[arg-type]
    add("--names", metavar="COL", help="a column that names each row's variable")
    add("--variables", metavar="NAME[,NAME]", help="with --names: those to model (default: all)", **listed)  # type: ignore[arg-type]
    add("--covariates", metavar="COL[,COL]", help="numbers or text, fixed for each subject", **listed)  # type: ignore[arg-type]
    add("--dose", metavar="COL", help="the amount given at a row's time")
    add("--encoder", choices=["rnn", "ode-rnn"], default="rnn", help="what reads a history (default: rnn)")
    add("--poisson", action="store_true", help="also model when observations are made")
    add_training_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.series import fit

    roles = ["id", "time", "values", "names", "variables", "covariates", "dose", "encoder", "poisson"]
    training = ["steps", "batch_size", "seed", "device", "out", "resume", "overwrite"]
    options = {name: getattr(arguments, name) for name in roles + training}
    model = fit(
        arguments.table, **options, progress=not arguments.quiet, table_format=table_format(arguments)
    )
    if os.environ.get("RANK", "0") != "0":
        return
    run = model.training
    reason = "" if run["backend"] == "native" else f" ({run['backend_reason']})"
    print(
        f"Fitted {run['observations']:,} values of {run['subjects']:,} subjects on the {run['backend']} "
        f"backend{reason}; kept step {run['best_step']} of {run['steps']}."
    )
    print(model)
    print(f"Saved the model in {arguments.out}, with a picture: {arguments.out / 'forecasts.png'}")
