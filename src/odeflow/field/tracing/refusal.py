"""Why a field is not compiled, with the line of the user's code that is the cause."""

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

from odeflow.problem.errors import BackendError

_LIBRARIES = ("torch", "odeflow")
_NUMERICS = ("numpy", "scipy")
_STANDARD_FOLDER = os.path.dirname(linecache.__file__)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f" (`{text}`)" if text else "")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """Whether the frame runs PyTorch's code or our own."""
    return package_of(frame) in _LIBRARIES


def is_standard(frame: FrameType) -> bool:
    """Whether it runs a part of Python's own library, and no module of the user's that has such a name."""
    file = frame.f_code.co_filename
    return file.startswith((_STANDARD_FOLDER, "<frozen")) and package_of(frame) in sys.stdlib_module_names


def user_frame() -> FrameType | None:
    """The innermost frame that runs the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_library(frame) or is_standard(frame) or package_of(frame) in _NUMERICS):
        frame = frame.f_back
    return frame


def user_line() -> Line | None:
    frame = user_frame()
    return frame and Line(frame.f_code.co_filename, frame.f_lineno)


class Refusal(BackendError):
    """The field does something that no compiled backend can repeat.

    Attributes:
        cause: It continues "the field ...".
        lasts: Whether the same field would meet it again in the next solve.
    """

    def __init__(self, cause: str, remedy: str, line: Line | None = None, lasts: bool = True) -> None:
        super().__init__(cause, remedy, line, lasts)
        self.cause = cause
        self.remedy = remedy
        self.line = line
        self.lasts = lasts

    def __str__(self) -> str:
        return f"the field {self.cause}{f', at {self.line}' if self.line else ''}. {self.remedy}"
