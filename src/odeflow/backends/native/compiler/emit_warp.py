"""A lowered field as CUDA for a whole warp, whose threads share out each loop (kernels/warp_field.h)."""

from collections.abc import Sequence

import numpy as np

from odeflow.backends.native.compiler.emit import Emitter
from odeflow.backends.native.compiler.loops import Nest
from odeflow.backends.native.compiler.program import Buffer, Kind, Statement


class WarpEmitter(Emitter):
    """`a`, `g` and `k` are in shared memory, so other threads do write to them between barriers."""

    restrict = ""
    once = "if (threadIdx.x == 0) "
    prefix = "warp_"

    def _entries(self, arrays: Sequence[np.ndarray]) -> Nest:
        nest = self.loops.nest(arrays)
        strides = np.cumprod([1, *nest.extents])
        counters = [f"i{k} = n / {strides[k]} % {extent}" for k, extent in enumerate(nest.extents)]
        header = f"for (int n = threadIdx.x; n < {strides[-1]}; n += WARP) "
        return nest._replace(header=header + f"if (const int {', '.join(counters)}; true) " * bool(counters))

    def _group(self, group: list[Statement], backward: bool) -> list[str]:
        lines = super()._group(group, backward)
        if not backward:
            return [*lines, "__syncwarp();"]
        return ["__syncwarp();", *lines] if lines else []

    def _add(self, buffer: Buffer, index: str, value: str) -> str:
        if buffer.kind is Kind.CELL:  # Several threads may owe a share to one cell.
            return f"atomicAdd(g + {index}, {value});"
        return super()._add(buffer, index, value)
