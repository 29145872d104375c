"""The density of a table's numeric columns: `fit` it, and let the `Density` score rows or draw new ones."""

from odeflow.workflows.density.fitting import fit
from odeflow.workflows.density.model import Density

__all__ = ["Density", "fit"]
