"""MNIST (LeCun, Cortes and Burges), from its four IDX files."""

import gzip
import hashlib
import http.client
import math
import struct
import urllib.request
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from odeflow.backends.native.runtime.build import cache_directory
from odeflow.problem.errors import InputError, OdeflowWarning
from odeflow.workflows.atomic import write_bytes

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
"""Of the originals, uncompressed, so that a copy that was unpacked or packed again is still known."""

SIDE = 28
_LIMIT = 2**29
_AGAIN = "Download it again, or leave out --data to have that done."


class Digits(NamedTuple):
    """`images` are `[n, 28, 28]` bytes, and `labels` are `[n]`."""

    images: Tensor
    labels: Tensor

    def pixels(self, rows: Tensor | slice, device: torch.device) -> Tensor:
        """`[rows, 1, 28, 28]`, from 0 to 1."""
        return self.images[rows].to(device)[:, None] / 255


class Mnist(NamedTuple):
    """`is_original` says whether all four files are MNIST's own."""

    training: Digits
    test: Digits
    is_original: bool


def load(folder: Path | None) -> Mnist:
    """Reads the files in `folder`. Without one, downloads them into the cache, once."""
    paths = {name: _find(folder, name) if folder else _download(name) for name in SHA256}
    contents = {name: _read(path) for name, path in paths.items()}
    training, test = (_digits(part, paths, contents) for part in ("train", "t10k"))
    others = [paths[name].name for name, content in contents.items() if not _is_original(name, content)]
    if others:
        warnings.warn(
            f"the checksum of {', '.join(others)} is not that of MNIST's own file, so the results cannot be "
            "compared with the paper's. Leave out --data to download the originals.",
            OdeflowWarning,
            stacklevel=2,
        )
    return Mnist(training, test, not others)


def _is_original(name: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == SHA256[name]


def _find(folder: Path, name: str) -> Path:
    # Some unpackers turn "images-idx3" into "images.idx3".
    for spelling in (f"{name}.gz", name, name.replace("-idx", ".idx")):
        if (folder / spelling).is_file():
            return folder / spelling
    raise InputError(
        f"there is no {name} or {name}.gz in {folder}. Give --data the folder that holds MNIST's four IDX "
        "files, or leave it out to download them."
    )


def _download(name: str) -> Path:
    path = cache_directory() / "mnist" / name
    url = f"{MIRROR}{name}.gz"
    if path.is_file() and _is_original(name, path.read_bytes()):
        return path
    remedy = "Try again, or put MNIST's four IDX files in a folder and pass it as --data."
    try:
        with urllib.request.urlopen(url, timeout=30) as response, gzip.open(response) as file:
            content = file.read(_LIMIT)
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise InputError(f"cannot download {url} ({error}). {remedy}") from error
    if not _is_original(name, content):
        raise InputError(f"{url} gave a file with the wrong checksum. {remedy}")
    write_bytes(path, content)
    return path


def _read(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(_LIMIT + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is cut off or damaged ({error}). {_AGAIN}") from error
    if len(content) > _LIMIT:
        raise InputError(f"{path} holds over {_LIMIT >> 20} MB, ten times MNIST's largest file. {_AGAIN}")
    return content


def _array(path: Path, content: bytes, kind: str, item: tuple[int, ...]) -> Tensor:
    """An IDX file is a type, a number of dimensions, their big-endian sizes, and the entries."""
    rank = 1 + len(item)
    start = 4 + 4 * rank
    if len(content) < start or content[:4] != bytes([0, 0, 8, rank]):
        raise InputError(f"{path} is not an IDX file of {kind}. {_AGAIN}")
    shape = struct.unpack(f">{rank}I", content[4:start])
    if shape[1:] != item or not shape[0]:
        raise InputError(f"{path} holds {kind} of shape {shape}, not MNIST's. {_AGAIN}")
    if len(content) - start != math.prod(shape):
        raise InputError(
            f"{path} is cut off or damaged: its header promises {shape[0]:,} {kind} in "
            f"{math.prod(shape):,} bytes, but {len(content) - start:,} follow. {_AGAIN}"
        )
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=start).reshape(shape)


def _digits(part: str, paths: dict[str, Path], contents: dict[str, bytes]) -> Digits:
    first = f"{part}-images-idx3-ubyte"
    second = f"{part}-labels-idx1-ubyte"
    images = _array(paths[first], contents[first], "images", (SIDE, SIDE))
    labels = _array(paths[second], contents[second], "labels", ())
    if len(images) != len(labels):
        raise InputError(
            f"{paths[first]} holds {len(images):,} images, but {paths[second].name} holds {len(labels):,} "
            f"labels, so one is the wrong file. {_AGAIN}"
        )
    if labels.max() > 9:
        raise InputError(f"{paths[second]} holds the label {int(labels.max())}, which is no digit. {_AGAIN}")
    return Digits(images, labels.long())
