"""Tensor operations and host reads per step of the eager backend, beside torchdiffeq's.

python -m benchmarks.operations

On a GPU each operation is a launch and each read a wait, so these counts carry over where times do not.
Views are left out, and so is what the field does, in either direction.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torchdiffeq
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import odeflow
import odeflow.torchdiffeq as dropin

Field = Callable[[Tensor, Tensor], Tensor]
Solver = Callable[[Field, Tensor, Tensor], Tensor]

TOLERANCES = {"rtol": 1e-5, "atol": 1e-5}
EAGER = {"backend": "eager"}
SOLVERS: dict[str, Solver] = {
    "odeflow.solve": lambda *posed: odeflow.solve(*posed, method="dopri5", **TOLERANCES, **EAGER).ys,
    "drop-in odeint": lambda *posed: dropin.odeint(*posed, options=EAGER, **TOLERANCES),
    "torchdiffeq odeint": lambda *posed: torchdiffeq.odeint(*posed, **TOLERANCES),
}
STAGES = 6

_aten = torch.ops.aten
_READS = {_aten._local_scalar_dense, _aten.equal, _aten.is_nonzero}
_UNLAUNCHED = {_aten._unsafe_view, _aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided}
_OF_FIELD = {_aten.linalg_cross}
"""The field is one cross product, which no solver uses, and whose derivatives are cross products too."""


class Counts(NamedTuple):
    """What a step costs."""

    operations: float
    reads: float


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _READS:
            self.counts["reads"] += 1
        elif not (func.is_view or func.overloadpacket in _UNLAUNCHED | _OF_FIELD):
            self.counts["operations"] += 1
        return func(*args, **kwargs or {})

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Counts the calls of a method that reads a tensor, and that is no operation on a CPU."""
        method = getattr(Tensor, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.counts["reads"] += 1
            return method(*args, **kwargs)

        with patch.object(Tensor, name, counted):
            yield


def _totals(solver: Solver, rows: int, end: int, outputs: int, has_gradient: bool) -> Counter[str]:
    """Those of one solve of a rotation, with the attempts of its forward pass."""
    y0 = torch.randn(rows, 3, generator=torch.Generator().manual_seed(0))
    axes = torch.tensor([0.6, 0.0, 0.8]).repeat(rows, 1).requires_grad_()
    t = torch.linspace(0, end, outputs)
    tally = _Tally()

    def field(t: Tensor, y: Tensor) -> Tensor:
        tally.counts["evaluations"] += 1
        return torch.linalg.cross(axes, y)

    with torch.set_grad_enabled(has_gradient), tally, tally.reading("numpy"), tally.reading("tolist"):
        ys = solver(field, y0, t)
        tally.counts["attempts"] = tally.counts["evaluations"] // STAGES
        if has_gradient:
            ys[-1].sum().backward()
    return tally.counts


def per_step(solver: Solver, rows: int, outputs_per_time: int, has_gradient: bool) -> Counts:
    """From the difference between a long solve and a short one, in which the set-up cancels."""
    short, long = (_totals(solver, rows, end, 2 + end * outputs_per_time, has_gradient) for end in (5, 20))
    steps = long["attempts"] - short["attempts"]
    return Counts(*((long[name] - short[name]) / steps for name in Counts._fields))


def main() -> None:
    cases = {"1 row": (1, 0), "1,024 rows": (1024, 0), "1,024 rows, 4 outputs a step": (1024, 10)}
    print("| Operations, host reads per step | State | Forward | With gradient |\n" + "| --- " * 4 + "|")
    for case, shape in cases.items():
        for name, solver in SOLVERS.items():
            both = (per_step(solver, *shape, has_gradient) for has_gradient in (False, True))
            cells = (f"{counts.operations:.0f}, {counts.reads:.1f}" for counts in both)
            print(f"| {name} | {case} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
