"""Which kind of network suits a table, if any does."""

from typing import Any

import numpy as np
import torch

from odeflow.problem.errors import InputError
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.holdout import Split
from odeflow.workflows.series.latent import LatentODEs
from odeflow.workflows.series.simulator.ensemble import MOST_VARIABLES, Simulators

Networks = LatentODEs | Simulators
KINDS: dict[str, type[Networks]] = {kind.kind: kind for kind in (LatentODEs, Simulators)}
_LONG = 250  # visits


def device_for(networks: Networks | None, wanted: torch.device) -> torch.device:
    """On a GPU, a simulator's many small steps would each be several launches."""
    return wanted if isinstance(networks, LatentODEs) else torch.device("cpu")


def _is_long(data: Dataset) -> bool:
    return bool(np.median(data.visits[data.visits > 1]) > _LONG)


def is_windowed(data: Dataset, split: Split) -> bool:
    """Whether what happens follows from the recent past, more than from the time since a subject's start."""
    return split.in_time or _is_long(data) or bool(data.columns.inputs)


def suitable_networks(data: Dataset, split: Split, **latent_options: Any) -> Networks | None:
    """A latent ODE knows one kind of dose and no steady state. A short series alone teaches no network."""
    if latent_options["encoder"] not in ("rnn", "ode-rnn"):
        raise InputError(f"There is no encoder {latent_options['encoder']!r}. Use 'rnn' or 'ode-rnn'.")
    if data.records.doses.interval.any():
        return None
    if not is_windowed(data, split):
        return LatentODEs.suiting(data, split, **latent_options) if data.columns.kinds < 2 else None
    teaches = (_is_long(data) or data.columns.inputs) and split.trials
    return (
        Simulators.suiting(data, split) if teaches and len(data.columns.variables) <= MOST_VARIABLES else None
    )
