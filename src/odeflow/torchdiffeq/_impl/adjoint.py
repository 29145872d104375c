"""`torchdiffeq._impl.adjoint`."""

from odeflow.torchdiffeq.api import odeint_adjoint

__all__ = ["odeint_adjoint"]
