"""Model folders: `model.json` and `weights.safetensors`, written atomically. Nothing is pickled."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor

from odeflow.core.errors import ModelError
from odeflow.workflows.atomic import flush, scratch_beside

FORMAT_VERSION = 1
_HEADER, _WEIGHTS = "model.json", "weights.safetensors"
Model = TypeVar("Model")


def check_destination(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raises unless a model may be saved at `path`. Call it before training, so that no work is lost."""
    path = Path(path).resolve()
    if path.is_dir() and any((path / name).exists() for name in (_HEADER, _WEIGHTS)):
        if not overwrite:
            raise ModelError(f"{path} already holds a model. Choose another --out, or pass --overwrite.")
    elif path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ModelError(f"{path} already exists and is not a model folder. Choose another --out.")
    parent = next(folder for folder in path.parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise ModelError(f"cannot write a model inside {parent}. Choose another --out.")


def checkpoint_path(path: str | os.PathLike[str]) -> Path:
    """Returns where the unfinished training of the model at `path` is kept."""
    path = Path(path).resolve()
    return path.with_name(f"{path.name}.checkpoint")


def check_checkpoint(path: str | os.PathLike[str], resume: bool, overwrite: bool) -> None:
    """Raises if training towards `path` would discard an unfinished run unasked."""
    if checkpoint_path(path).exists() and not (resume or overwrite):
        raise ModelError(
            f"{checkpoint_path(path)} holds an unfinished run. Pass --resume to go on with it, "
            "or --overwrite to start again."
        )


def save_model(
    path: str | os.PathLike[str],
    kind: str,
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    *,
    files: Mapping[str, bytes] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a model folder, whole or not at all.

    Args:
        path: The folder.
        kind: Which workflow can open it, such as `"series"`.
        config: JSON data from which the model is rebuilt.
        weights: Its tensors.
        files: More files for people to read, such as a plot, by name.
        overwrite: Replace a model that is there. Other files in its folder are kept.
    """
    check_destination(path, overwrite)
    path = Path(path).resolve()
    tensors = safetensors.torch.save({k: w.detach().cpu().contiguous().clone() for k, w in weights.items()})
    config = json.loads(json.dumps(config, allow_nan=False))
    header = {"format_version": FORMAT_VERSION, "kind": kind, "sha256": _digest(config, tensors)}
    contents = {_HEADER: json.dumps(header | {"config": config}, indent=1).encode(), _WEIGHTS: tensors}
    fresh, old = scratch_beside(path), scratch_beside(path)
    try:
        if path.exists():
            shutil.copytree(path, fresh, symlinks=True)
        fresh.mkdir(exist_ok=True)
        for name, data in (contents | dict(files or {})).items():
            (fresh / name).unlink(missing_ok=True)  # never write through a link
            (fresh / name).write_bytes(data)
            flush(fresh / name)
        if path.exists():
            path.rename(old)
        fresh.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        for leftover in (fresh, old):
            shutil.rmtree(leftover, ignore_errors=True)


def load_model(
    path: str | os.PathLike[str], kind: str, build: Callable[[dict[str, Any], dict[str, Tensor]], Model]
) -> Model:
    """Checks a model folder and returns `build(config, weights)`."""
    path = Path(path)
    if not any((path / name).exists() for name in (_HEADER, _WEIGHTS)):
        unfinished = path.resolve().name and checkpoint_path(path).exists()
        remedy = "Finish its training with --resume." if unfinished else "Give the folder that `fit` wrote."
        raise ModelError(f"{path} is not a model folder: it has no {_HEADER}. {remedy}")
    try:
        header = json.loads((path / _HEADER).read_bytes())
        if header["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {header['format_version']}, newer than this odeflow reads "
                f"({FORMAT_VERSION}). Upgrade odeflow."
            )
        if header["kind"] != kind:
            raise ModelError(f"{path} is a {header['kind']} model, and this command needs a {kind} model.")
        tensors = (path / _WEIGHTS).read_bytes()
        if _digest(header["config"], tensors) != header["sha256"]:
            raise ValueError(f"{_WEIGHTS} or {_HEADER} has changed since it was saved")
        return build(header["config"], safetensors.torch.load(tensors))
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        reason = f"{_HEADER} lacks {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"the model {path} is damaged: {reason}. Restore a copy, or fit it again."
        ) from error


def _digest(config: Mapping[str, Any], tensors: bytes) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode() + tensors).hexdigest()
