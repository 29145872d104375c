"""`odeflow density fit`, `score` and `sample`."""

import argparse
from pathlib import Path

from odeflow.cli import options


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    fit = options.add_command(
        actions, "fit", "fit a continuous normalizing flow to a table's numeric columns"
    )
    score = options.add_command(actions, "score", "add each row's log-density, in the table's own units")
    sample = options.add_command(actions, "sample", "draw new rows")
    fit.add_argument("table", type=Path, metavar="TABLE", help=options.TABLE_HELP)
    fit.add_argument(
        "--columns",
        metavar="COL[,COL]",
        help="the columns to describe (default: all that hold varying numbers)",
        **options.NAME_LIST,
    )
    fit.add_argument(
        "--base",
        choices=["mixture", "normal"],
        default="mixture",
        help="what the flow starts from (default: a mixture of normals, which enter along its way)",
    )
    options.add_training_options(fit)
    for action in (score, sample):
        action.add_argument("model", type=Path, metavar="MODEL", help="the folder that `density fit` wrote")
        action.add_argument("--out", required=True, type=Path, metavar="CSV", help="the file to write")
        action.add_argument("--device", default="cpu", help="a PyTorch device, such as cuda (default: cpu)")
    score.add_argument("table", type=Path, metavar="TABLE", help=options.TABLE_HELP)
    sample.add_argument("-n", required=True, type=options.at_least(1), metavar="N", help="how many rows")
    sample.add_argument("--seed", type=options.at_least(0), default=0, metavar="N", help="(default: 0)")
    options.add_table_options(fit)
    options.add_table_options(score)
    fit.set_defaults(run=_fit)
    score.set_defaults(run=_score)
    sample.set_defaults(run=_sample)


def _fit(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.density import fit

    model = fit(arguments.table, **options.fit_options(arguments, "columns", "base"))
    if not options.is_first_process():
        return
    run = model.training
    print(
        f"Fitted {run['rows']:,} rows of {', '.join(model.columns)}; "
        f"kept step {run['best_step']} of {run['steps']}."
    )
    steps = [f"{name} {g.step:g}" for name, g in zip(model.columns, model.grids, strict=True) if g.step]
    if steps:
        print(f"Rounded columns were dequantised over these steps: {', '.join(steps)}.")
    nll = run["nll"]
    print(f"Negative log-likelihood of {run['held_out_rows']:,} validation rows, in nats (lower is better):")
    stages = {"normalizer": "after normalising the columns", "flow": "with the flow"}
    if "mixture" in nll:
        stages["mixture"] = "with a mixture of normals in place of the flow"
        stages["model"] = f"with both: the flow, fed by {len(model.base.centres):,} normals"
    for stage, meaning in stages.items():
        print(f"{nll[stage]:10.3f}  {meaning}")
    print(f"Saved the model in {arguments.out}, with a picture: {arguments.out / 'samples.png'}")


def _score(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.density import Density
    from odeflow.workflows.tables import write_csv

    options.check_output(arguments.out, arguments.table, *options.model_files(arguments.model))
    model = Density.load(arguments.model, arguments.device)
    scored = model.score(arguments.table, options.table_format(arguments))
    write_csv(scored, arguments.out)
    scores = scored["log_prob"].dropna()
    mean = f"; their mean log_prob is {scores.mean():.3f}" if len(scores) else ""
    print(f"Scored {len(scores):,} rows into {arguments.out}{mean}")


def _sample(arguments: argparse.Namespace) -> None:
    from odeflow.workflows.density import Density
    from odeflow.workflows.tables import write_csv

    options.check_output(arguments.out, *options.model_files(arguments.model))
    model = Density.load(arguments.model, arguments.device)
    write_csv(model.sample(arguments.n, arguments.seed), arguments.out)
    print(f"Wrote {arguments.n:,} rows to {arguments.out}")
