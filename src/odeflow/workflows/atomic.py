"""Writes that either finish or leave the old file as it was."""

import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from odeflow.problem.errors import WriteError

_NAME_LENGTH = 80
_TAG_LENGTH = 8


def scratch_beside(path: Path) -> Path:
    """Returns an unused hidden name on `path`'s file system, from which a rename is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:_NAME_LENGTH]}.{uuid.uuid4().hex[:_TAG_LENGTH]}.partial")


def abandoned_beside(path: Path) -> list[Path]:
    """Returns what writers of `path` left behind when they were killed."""
    pattern = f".{glob.escape(path.name[:_NAME_LENGTH])}.{'[0-9a-f]' * _TAG_LENGTH}.partial"
    return list(path.parent.glob(pattern))


def remove_abandoned(path: Path) -> None:
    """Deletes the files among `abandoned_beside(path)`."""
    for leftover in abandoned_beside(path):
        if leftover.is_file():
            leftover.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Waits until a file's bytes are on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Gives a failure in the block the name of the file that the user asked for, not a scratch name."""
    try:
        yield
    except OSError as error:
        failure = WriteError(
            f"cannot write {path}: {error.strerror or error}. Check the folder's free space and permissions, "
            "or choose another path."
        )
        failure.errno = error.errno
        raise failure from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds."""
    with writing(path):
        if path.exists() and not path.is_file():
            yield path  # a pipe or a device is written to, never replaced
            return
        target = path.resolve()
        temporary = scratch_beside(target)
        try:
            yield temporary
            flush(temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        remove_abandoned(target)


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file, whole or not at all."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)
