"""The knots of a field's signals, as a kernel takes them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.field.signals.pieces import Spline
from odeflow.field.tracing.pure import PureField
from odeflow.problem.knots import Knots, Signals
from odeflow.problem.schedule import Schedule


def tensors(
    pure: PureField, field: Lowered, splines: Sequence[Spline], schedule: Schedule, like: Tensor
) -> dict[int, Tensor]:
    """Those of the kernel's tensors, by their places. `splines` are those of the field's readings."""
    signals = schedule.signals
    if signals is None:
        return {}
    pairs = zip(pure.readings, splines, strict=True)
    times = {call.args[1].value: spline.times for call, spline in pairs}
    return {place: _lines(signals.find(times[value]), like) for place, value in field.knots.items()}


def _lines(knots: Knots | None, like: Tensor) -> Tensor:
    """`[columns, K + 2]` of the `Knot` in kernels/signals.h. It passes for a tensor like `like`."""
    assert knots is not None
    pairs = np.full((knots.given.shape[1], len(knots.given) + 2, 2), np.inf)
    pairs[:, 1:-1, 0] = knots.bounds.T
    pairs[:, 1:-1, 1] = knots.given.T
    pairs[:, 0, 0] = -np.inf
    pairs[:, 0, 1] = knots.given[0]
    return torch.from_numpy(pairs).view(like.dtype).to(like.device)


def _has_own_stops(signals: Signals, field: Lowered) -> bool:
    """Whether each row lands only on its own knots, although the problem has one clock."""
    return not field.one_clock and signals.own.shape[1] == field.rows > 1


def by_row(schedule: Schedule, field: Lowered) -> Schedule:
    """As the kernel's rows follow it."""
    signals = schedule.signals
    if signals is None or schedule.stops is None or not _has_own_stops(signals, field):
        return schedule
    shared = schedule.stops.detach()[len(signals.places) :].expand(-1, field.rows)
    return schedule._replace(stops=torch.cat([torch.from_numpy(signals.own).to(shared.device), shared]))


def from_rows(gradient: Tensor, schedule: Schedule, field: Lowered) -> Tensor:
    """The gradient of the schedule's stops, from that of those `by_row`."""
    signals = schedule.signals
    if signals is None or schedule.stops is None or not _has_own_stops(signals, field):
        return gradient
    of_own, of_shared = gradient.tensor_split([len(signals.own)])
    places = torch.from_numpy(signals.places).to(gradient.device)
    return torch.cat([of_own.flatten()[places], of_shared.sum(1)])[:, None]
