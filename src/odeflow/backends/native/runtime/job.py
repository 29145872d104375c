"""Fills the structures of kernels/job.h, whose declarations are their only schema."""

import re
from ctypes import Structure, c_double, c_longlong, c_void_p
from functools import lru_cache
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
_NUMBERS: dict[str, Any] = {"Long": c_longlong, "double": c_double}


@lru_cache(maxsize=256)
def _structure(name: str, **sizes: int) -> type[Structure]:
    """A member that is not given is zero or null, and one that does not exist is an error."""
    declarations = headers()["job.h"].partition(f"struct {name} {{")[2].partition("};")[0]
    members = []
    for kind, member, size in _MEMBER.findall(declarations):
        item = c_void_p if kind.endswith("*") else _NUMBERS[kind]
        members.append((member, item * sizes[size] if size else item))
    return type(name, (Structure,), {"_fields_": members, "__slots__": ()})


def packed(name: str, field: Lowered, arrays: dict[str, Any], **numbers: Any) -> bytes:
    """The structure of that name, valid while `arrays` live: contiguous tensors, lists of them, or None."""
    for member, array in arrays.items():
        if isinstance(array, list):
            numbers[member] = tuple([x if x is None else x.data_ptr() for x in array])
        else:
            numbers[member] = array.data_ptr()
    return bytes(_structure(name, **array_sizes(field))(**numbers))


class Job:
    """A solve over `times`, for a kernel. `packed` is valid for as long as this object lives.

    Args:
        arrays: Members of the structure, on the kernel's device and of the state's type. So are `numbers`.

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
        **numbers: Any,
    ) -> None:
        self.report = arrays["y0"][0].new_empty((5, field.rows), dtype=torch.int64)
        self.stops = stops
        self.arrays = arrays | {"report": self.report, "times": self._uploaded(times)}
        if stops:
            self.arrays["stops"] = self._uploaded(stops.positions)
            self.arrays["changes"] = self._uploaded(stops.changes)
            self.arrays["last"] = self._uploaded(stops.last)
        self.packed = packed(
            "Job",
            field,
            self.arrays,
            rows=field.rows,
            outputs=times.shape[0],
            time_columns=times.shape[1],
            stop_columns=len(stops.last) if stops else 1,
            max_steps=min(options.max_steps, 2**31 - 2),
            rtol=options.rtol,
            atol=options.atol,
            step_size=options.step_size or 0,
            reached=self.report.data_ptr() + 4 * 8 * field.rows,
            numbers=tuple(field.program.numbers),
            **vars(options.controller) | {"first_step": options.controller.first_step or 0},
            **numbers,
        )

    def _uploaded(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array.copy())
        return tensor if self.report.is_cpu else tensor.to(self.report.device)


def dense(tensor: Tensor, like: Tensor) -> Tensor:
    """The values of `tensor` as a kernel for the state `like` reads them; itself, if it is so already."""
    fits = tensor.dtype is like.dtype and tensor.is_cpu == like.is_cpu and tensor.is_contiguous()
    return tensor if fits and not tensor.is_neg() and tensor.data_ptr() else copied(tensor, like)


def copied(tensor: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(tensor.shape).copy_(tensor.detach())
