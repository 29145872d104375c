"""`torchdiffeq._impl.odeint`."""

from odeflow.torchdiffeq.api import odeint, odeint_dense, odeint_event
from odeflow.torchdiffeq.solvers import SOLVERS

__all__ = ["SOLVERS", "odeint", "odeint_dense", "odeint_event"]
