"""Pictures of your own models. Each draws on `ax`, or on pyplot's current axes, and returns those axes."""

from odeflow.plots.paths import trajectories
from odeflow.plots.work import nfe, steps

__all__ = ["nfe", "steps", "trajectories"]
