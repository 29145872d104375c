"""Layers built on `solve`."""

from odeflow.nn.block import ODEBlock
from odeflow.nn.cnf import CNF
from odeflow.nn.flow_fields import MLPField, PlanarField
from odeflow.nn.flow_losses import flow_matching_loss, likelihood_loss, reverse_kl_loss
from odeflow.nn.latent import LatentODE
from odeflow.nn.latent_batch import SeriesBatch

__all__ = [
    "CNF",
    "LatentODE",
    "MLPField",
    "ODEBlock",
    "PlanarField",
    "SeriesBatch",
    "flow_matching_loss",
    "likelihood_loss",
    "reverse_kl_loss",
]
