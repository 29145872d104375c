"""Every error and warning of odeflow, and why a clock can fail. Each message names cause and remedy."""

import warnings
from enum import IntEnum


class OdeflowError(Exception):
    """Base of odeflow's errors."""


class InputError(OdeflowError, ValueError):
    """An argument, or what a field returned, cannot be used."""


class SolveError(OdeflowError, RuntimeError):
    """A solve stopped before its last time.

    Attributes:
        status: Why it stopped, an `odeflow.Status`.
        time: How far it got.
        sample: The row of the state at fault, if one is known.
    """

    def __init__(self, message: str, status: int = -1, time: float | None = None, sample: int | None = None):
        super().__init__(message)
        self.status = status
        self.time = time
        self.sample = sample


class GradientError(OdeflowError, RuntimeError):
    """The gradient that was asked for cannot be computed correctly."""


class BackendError(OdeflowError, RuntimeError):
    """A backend cannot run this problem. `backend="auto"` reports the message and moves on."""


class TableError(InputError):
    """A table cannot be read as it stands."""


class ModelError(OdeflowError):
    """A model cannot be trained, stored or opened."""


class WriteError(OdeflowError, OSError):
    """A file cannot be written. What was at its path is as it was."""


class OdeflowWarning(UserWarning):
    """Base of odeflow's warnings."""


class DriftWarning(OdeflowWarning):
    """The adjoint's rebuilt path left the forward one, so the gradient came from checkpoints."""


class PrecisionWarning(OdeflowWarning):
    """The floating-point type cannot deliver the tolerance or resolve the times."""


def warn(message: str) -> None:
    """Issues an `OdeflowWarning`. Python shows each text once, so none should vary between solves."""
    warnings.warn(message, OdeflowWarning, stacklevel=2)


class Status(IntEnum):
    """The values of `Solution.status`."""

    SUCCESS = 0
    MAX_STEPS = 1
    STEP_UNDERFLOW = 2
    NOT_FINITE = 3
    STIFF = 4
    EVENT_PILEUP = 5
    BAD_START = 6
    INCONSISTENT = 7
    CHATTER = 8


ADVICE = {
    Status.MAX_STEPS: (
        "it used up max_steps. Raise max_steps or loosen the tolerances; if the problem is stiff, use "
        'method="rodas5" or "kvaerno5"'
    ),
    Status.STEP_UNDERFLOW: (
        "the step size fell below the smallest allowed, so the solution probably blows up or is singular "
        "there. End the solve earlier, bound the field, use float64 or loosen the tolerances (atol above 0)"
    ),
    Status.NOT_FINITE: (
        "the field returned NaN or infinity, or the state overflowed, and no shorter step avoided it. Check"
        " the field's weights and its domain (log, sqrt, division); with fixed steps, lower step_size"
    ),
    Status.STIFF: (
        "the problem is stiff, and an explicit method would need over a tenth of max_steps. Use "
        'method="rodas5" or "kvaerno5", or raise max_steps to go on regardless'
    ),
    Status.EVENT_PILEUP: (
        "events pile up without end, as under a ball that has come to rest. Add an event without an action "
        "that stops the clock first, or end the solve earlier"
    ),
    Status.BAD_START: "y0 holds NaN or infinity. Check what produced it",
    Status.INCONSISTENT: (
        "no state near this one satisfies the algebraic equations, with index 1 and a finite field. Give a "
        "nearer guess for the algebraic variables, and check that the equations have a solution"
    ),
    Status.CHATTER: (
        "the state chatters. It slides along a discontinuity of the field, as under dry friction or a relay, "
        "and every step crosses it, whatever the method. Smooth the switch, as in tanh(v / 1e-3) for "
        "sign(v); or handle the sticking with an event; or raise max_steps to go on regardless"
    ),
}


SLIDING = (
    "The state slides along a discontinuity of the field, as under dry friction or a relay, and the steps "
    "that cross it have no true gradient. Smooth the switch, as in tanh(v / 1e-3) for sign(v), or handle "
    "the sticking with an event."
)


def failure(status: int, time: float, sample: int | None, failed: int = 1) -> SolveError:
    """The error for `failed` clocks, the first of which stopped at `time`."""
    where = "" if sample is None else f" in sample {sample}"
    others = f" (and {failed - 1} more)" if failed > 1 else ""
    message = (
        f"The solve failed at t = {time:.9g}{where}{others}: {ADVICE[Status(status)]}. "
        'With on_failure="status" and per_sample=True, the other samples go on.'
    )
    return SolveError(message, Status(status), time, sample)
