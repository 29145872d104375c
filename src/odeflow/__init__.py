"""Neural ODEs for PyTorch."""

from odeflow.core.errors import OdeflowWarning

__all__ = ["OdeflowWarning"]
