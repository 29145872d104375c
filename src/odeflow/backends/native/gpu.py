"""What the CUDA kernels accept, and which of that `"auto"` gives them.

Their independent rows always take their own steps. `"auto"` changes the speed and not the steps, so it leaves
to eager the rows that are to share a clock under error control.
"""

import torch

from odeflow.backends.native.compiler.cost import is_worth_a_cuda_kernel
from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.backends.native.compiler.source import THREAD_CELLS, Holder, asked_layout, cuda_holder
from odeflow.field.tracing.graph import AtenGraph
from odeflow.field.tracing.refusal import Refusal
from odeflow.integrate.options import Options
from odeflow.problem.errors import BackendError
from odeflow.problem.problem import Problem
from odeflow.problem.tree import leaves_of

_OWN_STEPS = (
    "on CUDA its rows take their own steps, and these share a clock. "
    "If they are independent, pass per_sample=True"
)


def cuda_refusal(problem: Problem, options: Options, is_optional: bool) -> str | None:
    """What can be told without tracing the field."""
    schedule = problem.schedule
    if options.patience:
        return "its CUDA kernels cannot take torchdiffeq's steps"
    if schedule.events or schedule.dense or options.method.is_stiff:
        return "its CUDA kernels have no events, dense output or stiff methods"
    return _reason_for_eager(problem, options) if is_optional else None


def _reason_for_eager(problem: Problem, options: Options) -> str | None:
    leaves = leaves_of(problem.y0)
    rows = leaves[0].shape[:1].numel()
    if torch.are_deterministic_algorithms_enabled():
        return "its CUDA kernels sum gradients in no fixed order, and deterministic algorithms are on"
    if sum(leaf.numel() for leaf in leaves) > rows * THREAD_CELLS:
        return "the state's rows are too wide for its CUDA kernels"
    # The entries of a 1-D state may yet turn out to be a single system.
    return _OWN_STEPS if rows > 1 and leaves[0].ndim > 1 and _share_a_clock(problem, options) else None


def _share_a_clock(problem: Problem, options: Options) -> bool:
    """Whether the steps of each row depend on the others. Even fixed ones land on the knots of all."""
    schedule = problem.schedule
    return not schedule.per_sample and (options.is_adaptive or schedule.signals is not None)


def check_worthwhile(aten: AtenGraph, field: Lowered, problem: Problem, options: Options) -> None:
    """Raises `BackendError` unless the field's kernel takes eager's steps, and should take them sooner."""
    if field.rows > 1 and _share_a_clock(problem, options):
        raise BackendError(_OWN_STEPS)
    layout = asked_layout()
    if layout not in field.is_worthwhile:
        field.is_worthwhile[layout] = _should_win(aten, field)
    if not field.is_worthwhile[layout]:
        raise Refusal("is too large for a CUDA kernel to be faster", "Leave it to the eager backend")


def _should_win(aten: AtenGraph, field: Lowered) -> bool:
    try:
        holder = cuda_holder(field)
    except BackendError as error:  # As a refusal it is remembered, which spares later solves their trace.
        raise Refusal(f"has no CUDA kernel ({error})", "Leave it to the eager backend") from None
    return is_worth_a_cuda_kernel(aten, field, holder is Holder.WARP)
