"""A signal's value at a time.

At a field's own t, that is one operation, `read_signal`: the solve lands on the knots, and tells it the time
in float64. At any other time it is a search, `find_piece`, and plain arithmetic. Torch function modes see
each of the two as a single call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from odeflow.field.ambient import outside_compile
from odeflow.field.signals.log import CALL, SignalLog, writes_into
from odeflow.field.signals.pieces import Spline, horner
from odeflow.problem.checks import as_tensor
from odeflow.problem.devices import moved, widest_float
from odeflow.problem.errors import InputError
from odeflow.problem.knots import Knots
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import is_batched, is_transformed, to_host, version

_MOST_TABLES = 64


@outside_compile
def evaluate(t: Any, *parts: Any) -> Tensor:
    """The `Spline` of those parts. Inside a solve, the result has the state's type and device."""
    if CALL.current is None:
        return _at(as_tensor("t", t), Spline(*parts), in_solve=False)
    own_t, writes, y, log = CALL.current
    like = leaves_of(y)[0]
    spline = Spline(*parts)._replace(dtype=like.dtype.to_real())
    if t is own_t and writes in (None, writes_into(t)):
        return read_signal(t, *spline).to(like.device)
    log.is_shifted = True
    t = t.to(own_t.dtype) if isinstance(t, Tensor) else own_t.new_tensor(t)
    spline = spline._replace(
        times=moved(spline.times, t.device, t.dtype),
        values=moved(spline.values, t.device, spline.working_dtype),
        neighbours=spline.neighbours.to(t.device),
    )
    return _at(t, spline, in_solve=True).to(like.device)


def read_signal(t: Tensor, *parts: Any) -> Tensor:
    """The `Spline` of those parts, at a field's own t."""
    tensors = t, *parts[:3]
    if has_torch_function(tensors):
        return handle_torch_function(read_signal, tensors, t, *parts)
    spline = Spline(*parts)
    if t.ndim and spline.samples not in (None, 1, len(t)):
        raise InputError(
            f"A Signal has {spline.samples} samples, but the state has {len(t)} rows. "
            "Give it a sample for each row, or one for all."
        )
    if CALL.current is None or t is not CALL.current[0] or is_batched(t):
        return _at(t, spline, in_solve=True)
    return _at_clock(t, spline, CALL.current[-1])


def find_piece(knots: Tensor, t: Tensor) -> Tensor:
    """A search on which a solve lands even if the field only bends there."""
    if has_torch_function((knots, t)):
        return handle_torch_function(find_piece, (knots, t), knots, t)
    return torch.searchsorted(knots, t, right=True)


def _arranged(t: Tensor, samples: int | None, in_solve: bool) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The shape `[n, 1 or samples]` in which to take the times, and the result's but for its channels."""
    is_column = t.ndim > 0 and t.numel() == len(t)
    if samples is None:
        return (t.numel(), 1), t.shape[:1] if is_column else t.shape
    if not t.ndim:
        return (1, 1), (samples,)
    if is_column and (in_solve or t.ndim > 1) and samples in (1, len(t)):
        return (len(t) // samples, samples), (len(t),)
    if t.ndim == 1 or t.shape[1:] == (samples,):
        return (len(t), samples if t.ndim > 1 else 1), (len(t), samples)
    raise InputError(
        f"A Signal of {samples} samples was called at times of shape {tuple(t.shape)}. "
        f"Give one time, (N,) for all samples, ({samples}, 1) for one each, or (N, {samples})."
    )


def _at_clock(t: Tensor, spline: Spline, log: SignalLog) -> Tensor:
    """The host finds the pieces."""
    knots = log.knots_of(spline)
    exact = log.known.exact(t) if log.known else None
    grid, shape = _arranged(t, spline.samples, True)
    times = (to_host(t) if exact is None else exact).reshape(grid)
    found = (knots or Knots.of(spline.times)).locate(times)
    device = spline.values.device
    piece = torch.from_numpy(found[0]).to(device)
    offset = moved(torch.from_numpy(found[1]), device, spline.working_dtype)
    if t.requires_grad or is_transformed():
        offset = offset + moved(t - t.detach(), device, offset.dtype).reshape(grid)
    terms = _looked_up(spline, piece, knots) if knots and _is_constant(spline) else spline.coefficients(piece)
    return _value(terms, offset, shape, spline.dtype)


def _is_constant(spline: Spline) -> bool:
    is_learned = spline.times.requires_grad or spline.values.requires_grad
    return not (is_transformed() or (is_learned and torch.is_grad_enabled()))


def _looked_up(spline: Spline, piece: Tensor, knots: Knots) -> list[Tensor]:
    """The coefficients, from a table that lasts as long as the solve."""
    key = id(spline.values), version(spline.values), *spline[3:]
    if key not in knots.tables:
        if len(knots.tables) == _MOST_TABLES:
            knots.tables.clear()
        knots.tables[key] = spline.table(), spline.values  # While that lives, its id is no other tensor's.
    table, _ = knots.tables[key]
    index = piece[:, :, None, None].expand(-1, *table.shape[1:])
    return list(table.gather(0, index).unbind(2))


def _at(t: Tensor, spline: Spline, in_solve: bool) -> Tensor:
    """In tensor operations alone."""
    grid, shape = _arranged(t, spline.samples, in_solve)
    times = spline.times.reshape(len(spline.times), -1)
    dtype = torch.promote_types(t.dtype, times.dtype) if in_solve else widest_float(times.device)
    t = moved(t, times.device, dtype).reshape(grid)
    t = t.expand(-1, max(grid[1], times.shape[1]))
    piece = _pieces(t, times.to(dtype).nan_to_num(torch.inf))
    if not in_solve:
        t, piece = _within(t, piece, spline)
    offset = (t - spline.origins(piece)).to(spline.working_dtype)
    return _value(spline.coefficients(piece), offset, shape, spline.dtype)


def _pieces(t: Tensor, knots: Tensor) -> Tensor:
    if knots.shape[1] == 1:
        return find_piece(knots[:, 0], t.contiguous())
    return find_piece(knots.T.contiguous(), t.T.contiguous()).T


def _within(t: Tensor, piece: Tensor, spline: Spline) -> tuple[Tensor, Tensor]:
    """With no infinite time; and with the last knot in the piece that it ends, where that has a slope."""
    last = spline.neighbours[1, -1].amax(-1)[None]
    ends = (t == spline.origins(last + 1)) & (spline.kind != "hold")
    return t.where(~t.isinf(), spline.origins(piece)), last.where(ends, piece)


def _value(terms: list[Tensor], offset: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    value = horner(terms, offset[..., None])
    return value.reshape((*shape, value.shape[-1])).to(dtype)
