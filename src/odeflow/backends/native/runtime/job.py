"""Fills the structures of kernels/job.h, whose declarations are their only schema."""

import re
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.lower import Lowered
from odeflow.backends.native.compiler.source import array_sizes, headers
from odeflow.integrate.options import Options
from odeflow.problem.schedule import Stops

EPSILON = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}

_MEMBER = re.compile(r"^  (?:const )?(\w+\*?) (\w+)(?:\[(\w+)\])?;", re.MULTILINE)
_FORMATS = {"Long": "q", "double": "d"}


def _schema(name: str, field: Lowered) -> tuple[Struct, dict[str, int]]:
    """A structure's format, and each member's place in it. Every entry takes eight bytes."""
    declarations = headers()["job.h"].partition(f"struct {name} {{")[2].partition("};")[0]
    codes = ""
    places = {}
    for kind, member, size in _MEMBER.findall(declarations):
        places[member] = len(codes)
        codes += ("Q" if kind.endswith("*") else _FORMATS[kind]) * array_sizes(field).get(size, 1)
    return Struct(codes), places


def packed(name: str, field: Lowered, arrays: dict[str, Any], numbers: dict[str, Any]) -> bytes:
    """The structure of that name, with zeros for what is not given. It is valid while `arrays` live.

    Args:
        arrays: Contiguous tensors, or lists of them in which None is null, or of floats.
    """
    if name not in field.schemas:
        field.schemas[name] = _schema(name, field)
    form, places = field.schemas[name]
    values: list[Any] = [0] * (form.size // 8)
    for member, number in numbers.items():
        values[places[member]] = number
    for member, array in arrays.items():
        place = places[member]
        for x in array if type(array) is list else (array,):
            values[place] = 0 if x is None else x if type(x) is float else x.data_ptr()
            place += 1
    return form.pack(*values)


class Job:
    """A solve over `times`, for a kernel. `packed` is valid for as long as this object lives.

    Args:
        arrays: Members of the structure, on the kernel's device and of the state's type.
        numbers: Its scalar members, beside those that `options` gives.

    Attributes:
        report: `[5, rows]` of int64: status, accepted, rejected, evaluations, and the last time's bits.
    """

    def __init__(
        self,
        field: Lowered,
        options: Options,
        times: np.ndarray,
        stops: Stops | None,
        arrays: dict[str, Any],
        numbers: dict[str, Any],
    ) -> None:
        self.report = arrays["y0"][0].new_empty((5, field.rows), dtype=torch.int64)
        self.stops = stops
        self.arrays = arrays
        arrays.update(report=self.report, times=self._uploaded(times), numbers=field.program.numbers)
        if stops:
            arrays["stops"] = self._uploaded(stops.positions)
            arrays["changes"] = self._uploaded(stops.changes)
            arrays["last"] = self._uploaded(stops.last)
        own = {
            "rows": field.rows,
            "outputs": times.shape[0],
            "time_columns": times.shape[1],
            "stop_columns": len(stops.last) if stops else 1,
            "max_steps": min(options.max_steps, 2**31 - 2),
            "rtol": options.rtol,
            "atol": options.atol,
            "step_size": options.step_size or 0,
            "first_step": options.controller.first_step or 0,
            "reached": self.report.data_ptr() + 4 * 8 * field.rows,
        }
        self.packed = packed("Job", field, arrays, vars(options.controller) | own | numbers)

    def _uploaded(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array.copy())
        return tensor if self.report.is_cpu else tensor.to(self.report.device)


def dense(tensor: Tensor, like: Tensor) -> Tensor:
    """The values of `tensor` as a kernel for the state `like` reads them; itself, if it is so already."""
    fits = tensor.dtype is like.dtype and tensor.is_cpu == like.is_cpu and tensor.is_contiguous()
    return tensor if fits and not tensor.is_neg() and tensor.data_ptr() else copied(tensor, like)


def copied(tensor: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(tensor.shape).copy_(tensor.detach())
