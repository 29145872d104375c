"""`odeflow paper mnist` with small batches and one tolerance, also as a script for torchrun."""

import os
import sys
from unittest import mock

from odeflow.cli import main
from odeflow.paper.mnist import schedules, tolerance


def command(data, out, *flags):
    with (
        mock.patch.multiple(tolerance, TOLERANCES=(1e-1,), REFERENCE=1e-3, FEW=2),
        mock.patch.multiple(schedules, SHORT_BATCH=4),
        mock.patch.dict(os.environ, ODEFLOW_COMPILE="0"),
    ):
        return main(["paper", "mnist", "--data", str(data), "--out", str(out), "--steps", "3", *flags])


if __name__ == "__main__":
    sys.exit(command(*sys.argv[1:]))
