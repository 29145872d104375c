"""Fills the structures of kernels/job.h, whose declarations are their only schema."""

import re
from collections.abc import Sequence
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.backends.native.compiler.source import array_sizes, headers
from odeflow.integrate.options import Options
from odeflow.problem.schedule import Stops, directions

_MOST_STEPS = 2**31 - 2
_MEMBER = re.compile(r"^  (?:const )?(\w+\*?) (\w+)(?:\[(\w+)\])?;", re.MULTILINE)
_PLAIN = (float, int, type(None))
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
        arrays: Contiguous tensors or NumPy arrays; or lists of tensors, in which None is null, or of numbers.
    """
    if name not in field.schemas:
        field.schemas[name] = _schema(name, field)
    form, places = field.schemas[name]
    values: list[Any] = [0] * (form.size // 8)
    for member, number in numbers.items():
        values[places[member]] = number
    for member, array in arrays.items():
        place = places[member]
        if type(array) is list:
            values[place : place + len(array)] = [
                x.data_ptr() if type(x) not in _PLAIN else x or 0 for x in array
            ]
        else:
            values[place] = (
                array.__array_interface__["data"][0] if type(array) is np.ndarray else array.data_ptr()
            )
    return form.pack(*values)


class Report(NamedTuple):
    """What a kernel says of each clock. From `culprit` to `shortfall`, only a kernel for one clock does.

    Attributes:
        shortfall: How far before the end the last stage was.
        halted: Whether an event has stopped it, if there are any.
    """

    status: np.ndarray
    accepted: np.ndarray
    rejected: np.ndarray
    evaluations: np.ndarray
    reached: np.ndarray
    culprit: np.ndarray
    is_stiff: np.ndarray
    shortfall: np.ndarray
    halted: np.ndarray

    def as_one_clock(self) -> "Report":
        """That of a row that has failed, or else of the busiest."""
        row = int(self.status.argmax() if self.status.any() else self.evaluations.argmax())
        one = Report(*(member[row : row + 1] for member in self))
        return one if len(self.status) == 1 else one._replace(culprit=np.array([row]))


class Job:
    """A solve over `times`, for a kernel. `packed` is valid for as long as this object lives.

    Args:
        arrays: Members of the structure, on the kernel's device and of the state's type.
        numbers: Its scalar members, beside those that `options` gives.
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
        like = arrays["y0"][0]
        clocks = 1 if field.one_clock else field.rows
        self.report = like.new_empty((len(Report._fields), clocks), dtype=torch.int64)
        self.stops = stops
        self.arrays = arrays
        arrays.update(report=self.report, times=self._uploaded(times))
        arrays["rtol"] = _per_leaf(options.rtol, len(field.widths))
        arrays["atol"] = _per_leaf(options.atol, len(field.widths))
        if not isinstance(options.rtol, float):
            arrays["rtols"] = _per_entry(options.rtol, arrays["y0"])
        if not isinstance(options.atol, float):
            arrays["atols"] = _per_entry(options.atol, arrays["y0"])
        if stops:
            arrays["stops"] = self._uploaded(stops.positions)
            arrays["changes"] = self._uploaded(stops.changes)
            arrays["last"] = self._uploaded(stops.last)
        duties = getattr(options.observer, "duties", None)
        if duties and duties.most_steps < _MOST_STEPS:
            arrays["legs"] = np.append(np.sort(duties.outputs * directions(times)), np.inf)
        own = {
            "rows": field.rows,
            "rows_per_norm": max(field.rows // len(like), 1) if field.rows > 1 else 1,
            "outputs": times.shape[0],
            "time_columns": times.shape[1],
            "stop_columns": len(stops.last) if stops else 1,
            "max_steps": min(options.max_steps, _MOST_STEPS),
            "steps_per_leg": duties.most_steps if duties else 0,
            "stiff_steps": options.stiff_steps,
            "chatter_steps": options.chatter_steps,
            "is_lenient": options.patience is not None,
            "row_allowance": options.norm.row_allowance,  # type: ignore[attr-defined]
            "entry_allowance": options.norm.entry_allowance,  # type: ignore[attr-defined]
            "nudges_ends": options.perturb,
            "step_size": options.step_size or 0,
            "check_gradient": options.checks_gradient,
            "first_step": options.controller.first_step or 0,
            "reached": self.report.data_ptr() + Report._fields.index("reached") * 8 * clocks,
        }
        self.packed = packed("Job", field, arrays, vars(options.controller) | own | numbers)

    def _uploaded(self, array: np.ndarray) -> Tensor | np.ndarray:
        array = np.ascontiguousarray(array)
        return array if self.report.is_cpu else torch.from_numpy(array.copy()).to(self.report.device)

    def read_report(self) -> Report:
        integers = (self.report if self.report.is_cpu else self.report.cpu()).numpy()
        floats = integers.view(np.float64)
        return Report._make([*integers[:4], floats[4], integers[5], integers[6], floats[7], integers[8]])


def _per_leaf(tolerance: float | Sequence[Tensor], leaves: int) -> list[float]:
    return [tolerance] * leaves if isinstance(tolerance, float) else [float(x.min()) for x in tolerance]


def _per_entry(tolerance: Sequence[Tensor], leaves: list[Tensor]) -> list[Tensor | None]:
    pairs = zip(tolerance, leaves, strict=True)
    return [dense(x.expand_as(leaf), leaf) if x.numel() > 1 else None for x, leaf in pairs]


def dense(tensor: Tensor, like: Tensor) -> Tensor:
    """The values of `tensor` as a kernel for the state `like` reads them; itself, if it is so already."""
    fits = tensor.dtype is like.dtype and tensor.is_cpu == like.is_cpu and tensor.is_contiguous()
    return tensor if fits and not tensor.is_neg() and tensor.data_ptr() else copied(tensor, like)


def copied(tensor: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(tensor.shape).copy_(tensor.detach())
