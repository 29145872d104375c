"""Everything that a training run has learned so far, and its form as one safetensors file."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from odeflow.problem.errors import ModelError
from odeflow.workflows.atomic import write_bytes

DAMAGE = (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError)
"""What reading a damaged checkpoint or model can raise."""


@dataclass
class Progress:
    """How far training has come.

    Attributes:
        step: Steps taken.
        best_step: The step whose weights scored best.
        best_score: Their validation score, or `None` before the first.
        history: (step, mean training loss since the last entry, validation score or `None`).
        observations: (step, what the caller's `observe` gave), in the main process.
        seconds: The time that the steps took.
    """

    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    history: list[tuple[int, float, float | None]] = field(default_factory=list)
    observations: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    seconds: float = 0.0


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


class TrainingState:
    """The live weights, their running average, the best seen, the optimiser's moments and the progress."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, identity: str):
        self.model = model
        self.optimizer = optimizer
        self.identity = identity
        self.average = {name: p.detach().clone() for name, p in model.named_parameters()}
        self.best: dict[str, Tensor] = {}
        self.progress = Progress()

    def save(self, path: Path) -> None:
        groups = {"model": self.model.state_dict(), "average": self.average, "best": self.best}
        groups |= {f"optimizer{k}": state for k, state in self.optimizer.state_dict()["state"].items()}
        tensors = {
            f"{group}/{name}": tensor
            for group, members in groups.items()
            for name, tensor in members.items()
            if tensor is not None
        }
        notes = {"identity": self.identity, "progress": json.dumps(asdict(self.progress))}
        write_bytes(path, serialized(tensors, notes | {"sha256": digest(notes, serialized(tensors))}))

    def load(self, path: Path) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        try:
            with safetensors.safe_open(path, "pt") as file:
                notes = file.metadata() or {}
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
            if notes.pop("sha256", None) != digest(notes, serialized(tensors)):
                raise ValueError("it has changed since it was saved")
            for key, tensor in tensors.items():
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = tensor
            if notes["identity"] != self.identity:
                raise ModelError(
                    f"{path} comes from a run with other data or options. Repeat that run's command with "
                    "--resume, or start again with --overwrite in its place."
                )
            self.model.load_state_dict(groups.pop("model"))
            for name, tensor in groups.pop("average").items():
                self.average[name].copy_(tensor)
            self.best = groups.pop("best", {})
            moments = {int(group.removeprefix("optimizer")): state for group, state in groups.items()}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
            self.progress = Progress(**json.loads(notes["progress"]))
        except DAMAGE as error:
            raise ModelError(
                f"the checkpoint {path} is damaged: {error}. Delete it to start again."
            ) from error


def is_checkpoint(path: Path) -> bool:
    """Says whether a file is, or was before some damage, one that `TrainingState.save` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(2**20)
    return b'{"__metadata__":' in head[:32] and b'"identity":' in head


def serialized(tensors: Mapping[str, Tensor], notes: dict[str, str] | None = None) -> bytes:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, notes)


def digest(notes: Mapping[str, object], tensors: bytes) -> str:
    return hashlib.sha256(json.dumps(notes, sort_keys=True).encode() + tensors).hexdigest()
