"""Every error and warning that odeflow raises. Each message names the cause and the remedy."""

import warnings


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
