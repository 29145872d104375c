"""`odeflow demo`."""

import argparse
from pathlib import Path

from odeflow.cli.options import at_least, check_output


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("odeflow-demo.png"), metavar="PNG", help="(default: %(default)s)")
    add("--steps", type=at_least(1), metavar="N", help="training steps")
    add("--seed", type=at_least(0), default=0, metavar="N", help="(default: 0)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from odeflow.paper.spirals.experiment import demo

    check_output(arguments.out)
    demo(arguments.out, steps=arguments.steps, seed=arguments.seed)
