"""The stepping loop: a whole solve in Python."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.integrate.controlled import ControlledStepper
from odeflow.integrate.dense import DensePath
from odeflow.integrate.grid import GridStepper
from odeflow.integrate.one_clock import OneClockStepper
from odeflow.integrate.options import Options
from odeflow.integrate.outputs import assemble
from odeflow.integrate.state import Move, State
from odeflow.integrate.stepper import Stepper
from odeflow.problem.solution import Outcome, Stats


def stepper_for(system: System, options: Options, derivatives: int = 0, sensitive: bool = False) -> Stepper:
    """The stepper that the options call for; see `Stepper` for the last two arguments."""
    if options.grid is not None:
        return GridStepper(system, options, derivatives, sensitive)
    kind = OneClockStepper if system.clocks == 1 else ControlledStepper
    return kind(system, options, derivatives, sensitive)


def integrate(stepper: Stepper, keep: Callable[[Move], None] | None = None) -> tuple[Outcome, State]:
    """Runs a solve to its end, and hands each step to `keep`."""
    saved = []
    path = DensePath(stepper.timeline) if stepper.timeline.schedule.dense else None
    with stepper.options.arithmetic(stepper.system.layout.device):
        state = stepper.begin()
        while np.count_nonzero(state.clocks.running):
            move = stepper.advance(state)
            state = move.state
            saved += move.saved
            if keep and move.record:
                keep(move)
            if path:
                path.add(move)
            del move  # Its stages would otherwise live through the next step.
    if path:
        path.close(state)
    return _outcome(stepper, state, assemble(stepper.system, saved), path), state


def _outcome(stepper: Stepper, state: State, ys: Tensor, path: DensePath | None) -> Outcome:
    system = stepper.system
    clocks = state.clocks
    accepted, rejected = torch.from_numpy(np.stack([clocks.accepted, clocks.rejected]))
    stats = Stats(system.nfe, accepted, rejected)
    reached_t = clocks.position * stepper.timeline.direction
    culprit = clocks.culprit if system.layout.rows > 1 else None
    event_t = None
    if stepper.events:
        (times,) = system.times(reached_t[None], state.carry.variation)
        event_t = times.reshape(-1).where(torch.from_numpy(clocks.halted).to(times.device), torch.nan)
    return Outcome(system.layout.unpack(ys), clocks.status, reached_t, stats, culprit, event_t, path)
