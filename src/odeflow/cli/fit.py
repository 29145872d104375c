"""`odeflow fit TABLE`."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

from odeflow.cli.options import add_table_options, add_training_options, column_list, table_format


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    listed: dict[str, Any] = {"type": column_list, "default": [], "action": "extend"}
    add("table", type=Path, metavar="TABLE", help="a CSV, gzipped CSV, Parquet or xlsx file")
    add("--id", metavar="COL[,COL]", help="what tells subjects apart (default: one series)", **listed)
    add("--time", required=True, metavar="COL[,COL]", help="the times; or a date and a time of day", **listed)
    add("--values", required=True, metavar="COL[,COL]", help="the columns to forecast", **listed)
    add("--names", metavar="COL", help="a column that names each row's variable")
    add("--variables", metavar="NAME[,NAME]", help="with --names: those to model (default: all)", **listed)
    add("--covariates", metavar="COL[,COL]", help="numbers or text, fixed for each subject", **listed)
    add("--dose", metavar="COL", help="the amount given at a row's time")
    add("--origin", metavar="START", help="time 0: a column, a time, or first for each subject's first row")
    add("--encoder", choices=["rnn", "ode-rnn"], default="rnn", help="what reads a history (default: rnn)")
    add("--poisson", action="store_true", help="also model when observations are made")
    add_training_options(parser)
    add_table_options(parser, series=True)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.series import fit
    from odeflow.workflows.tables.names import counted

    roles = [
        "id",
        "time",
        "values",
        "names",
        "variables",
        "covariates",
        "dose",
        "origin",
        "encoder",
        "poisson",
    ]
    training = ["steps", "batch_size", "seed", "device", "out", "resume", "overwrite"]
    options = {name: getattr(arguments, name) for name in roles + training}
    model = fit(
        arguments.table,
        **options,
        progress=not arguments.quiet,
        table_format=table_format(arguments),
        on_read=partial(print, flush=True),
    )
    if os.environ.get("RANK", "0") != "0":
        return
    run = model.training
    reason = "" if run["backend"] == "native" else f" ({run['backend_reason']})"
    print(
        f"Fitted {run['observations']:,} values of {counted(run['subjects'], 'subject')} on the "
        f"{run['backend']} backend{reason}; kept step {run['best_step']} of {run['steps']}."
    )
    print(model)
    print(f"Saved the model in {arguments.out}, with a picture: {arguments.out / 'forecasts.png'}")
