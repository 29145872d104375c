"""Layers built on `solve`."""

from odeflow.nn.block import ODEBlock
from odeflow.nn.cde import NeuralCDE
from odeflow.nn.flows.cnf import CNF
from odeflow.nn.flows.fields import MLPField, PlanarField
from odeflow.nn.flows.losses import flow_matching_loss, likelihood_loss, reverse_kl_loss
from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.model import LatentODE
from odeflow.nn.latent.sde import LatentSDE

__all__ = [
    "CNF",
    "LatentODE",
    "LatentSDE",
    "MLPField",
    "NeuralCDE",
    "ODEBlock",
    "PlanarField",
    "SeriesBatch",
    "flow_matching_loss",
    "likelihood_loss",
    "reverse_kl_loss",
]
