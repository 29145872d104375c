"""Layers built on `solve`."""

from odeflow.nn.block import ODEBlock
from odeflow.nn.latent import LatentODE
from odeflow.nn.latent_batch import SeriesBatch

__all__ = ["LatentODE", "ODEBlock", "SeriesBatch"]
