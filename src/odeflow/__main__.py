"""Runs the command line as `python -m odeflow`, which is also how `torchrun -m odeflow` starts it."""

from odeflow.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
