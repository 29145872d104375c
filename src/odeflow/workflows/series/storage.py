"""A forecaster's members and their blend, as a model folder holds them."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.workflows.series.bands import Blend
from odeflow.workflows.series.members import Member
from odeflow.workflows.series.mixed.member import MixedMember
from odeflow.workflows.series.networks import KINDS, Networks, device_for
from odeflow.workflows.series.novelty import Experience
from odeflow.workflows.series.pool import Pool
from odeflow.workflows.series.scaling import Scaling
from odeflow.workflows.series.simple import SimpleMember

_ARRAYS = ("values", "exposures", "doses")  # of an `Experience`


def stored(pool: Pool, blend: Blend, networks: Networks | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns their part of the config, and the tensors."""
    config: dict[str, Any] = {"mixed": {}, "simple": [], "network": None, "experience": None}
    tensors: dict[str, Tensor] = {}
    for form, member in pool.members.items():
        if isinstance(member, MixedMember):
            config["mixed"][form], own = member.stored(form)
            tensors |= own
        elif isinstance(member, SimpleMember):
            config["simple"].append(asdict(member))
    if networks:
        config["network"] = {
            "kind": networks.kind,
            "count": len(networks.members),
            "settings": networks.settings,
        }
        tensors |= networks.state_dict()
    if pool.experience:
        config["experience"] = {"horizon": pool.experience.horizon, "bounded": pool.experience.bounded}
        tensors |= {f"experience.{name}": torch.tensor(getattr(pool.experience, name)) for name in _ARRAYS}
    return config | {"weights": blend.weights.tolist(), "widths": blend.widths.tolist()}, tensors


def restored(
    config: dict[str, Any], tensors: dict[str, Tensor], scaling: Scaling, device: torch.device
) -> tuple[Pool, Blend, Networks | None]:
    members: dict[str, Member] = {
        form: MixedMember.restored(form, models, tensors) for form, models in config["mixed"].items()
    }
    members |= {entry["name"]: SimpleMember.from_config(entry) for entry in config["simple"]}
    networks = None
    if entry := config["network"]:
        with torch.random.fork_rng(devices=[]):
            networks = KINDS[entry["kind"]](entry["count"], entry["settings"])
        networks.load_state_dict({name: t for name, t in tensors.items() if name.startswith("networks.")})
        members[networks.kind] = (
            networks.to(device_for(networks, device)).eval().member(None, scaling.variables)
        )
    experience = None
    if entry := config["experience"]:
        values, exposures, doses = (tensors[f"experience.{name}"].numpy() for name in _ARRAYS)
        experience = Experience(entry["horizon"], values, exposures, doses, entry["bounded"])
    return Pool(members, experience), Blend(np.array(config["weights"]), np.array(config["widths"])), networks
