"""Neural ODEs for PyTorch."""

import importlib
from types import ModuleType

from odeflow import nn
from odeflow.control.controller import Controller
from odeflow.field.signals.signal import Signal
from odeflow.gradients.adjoint import Adjoint
from odeflow.gradients.checkpoint import Checkpoint
from odeflow.implicit import solve_implicit
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import (
    BackendError,
    DriftWarning,
    GradientError,
    InputError,
    ModelError,
    OdeflowError,
    OdeflowWarning,
    PrecisionWarning,
    SolveError,
    Status,
    TableError,
    WriteError,
)
from odeflow.problem.noise import Noise
from odeflow.problem.schedule import Event, Jumps
from odeflow.problem.solution import Solution
from odeflow.shooting import multiple_shooting
from odeflow.solve import solve

__all__ = [
    "Adjoint",
    "BackendError",
    "Checkpoint",
    "Controller",
    "DriftWarning",
    "Event",
    "GradientError",
    "InputError",
    "Jumps",
    "ModelError",
    "Noise",
    "OdeflowError",
    "OdeflowWarning",
    "PrecisionWarning",
    "Signal",
    "Solution",
    "SolveError",
    "Status",
    "TableError",
    "Tableau",
    "WriteError",
    "multiple_shooting",
    "nn",
    "solve",
    "solve_implicit",
]


def __getattr__(name: str) -> ModuleType:
    """Loads `odeflow.plots` and the drop-ins on first use."""
    if name in ("plots", "torchdiffeq", "torchsde"):
        return importlib.import_module(f"odeflow.{name}")
    raise AttributeError(f"module 'odeflow' has no attribute {name!r}")
