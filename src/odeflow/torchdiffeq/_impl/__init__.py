"""The private paths of torchdiffeq that its clients import from."""

from odeflow.torchdiffeq._impl.adjoint import odeint_adjoint
from odeflow.torchdiffeq._impl.odeint import SOLVERS, odeint, odeint_dense, odeint_event

__all__ = ["odeint", "odeint_adjoint", "odeint_dense", "odeint_event"]

# The function hides the module of its name, so `_impl.odeint.SOLVERS` looks here.
vars(odeint)["SOLVERS"] = SOLVERS
