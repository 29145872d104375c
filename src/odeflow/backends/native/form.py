"""What a solve asks of its field's program, and whether its rows keep to one clock."""

import math
from contextlib import suppress

from torch import Tensor

from odeflow.backends.native.compiler.frontend import lowered
from odeflow.backends.native.compiler.lowered import EventForm, Form, Lowered
from odeflow.field.tracing.pure import PureField
from odeflow.field.tracing.refusal import Refusal
from odeflow.integrate.options import Options
from odeflow.problem.problem import Problem


def lowered_for(pure: PureField, problem: Problem, options: Options, like: Tensor) -> Lowered:
    """For a state that is where `like` is, and of its type."""
    schedule = problem.schedule
    events = tuple([EventForm(event.direction, event.action is not None) for event in schedule.events])
    # An event's condition sees the whole state, which on one clock is therefore a single row.
    one_clock = like.is_cpu and not schedule.per_sample and not events
    is_stiff = options.method.is_stiff
    has_mass = problem.terms.mass is not None
    noise = problem.terms.noise.form if problem.terms.noise else None
    form = Form(bool(schedule.per_sample), one_clock, is_stiff, has_mass, schedule.dense, events, noise)
    field = lowered(pure, like.dtype, form)
    # Stiff rows turn sharply, each at its own time. On one clock, each would take the steps of all turns.
    # So it would land on the knots of all, if each has its own.
    has_own_knots = any(math.prod(pure.graph.values[x].shape[1:]) > 1 for x in field.knots.values())
    # With noise, the steps are the same either way, and a block that runs to its end stays in the cache.
    wants_clocks = (is_stiff and options.is_adaptive) or has_own_knots or noise is not None
    may_part = one_clock and schedule.may_part and not schedule.dense and not field.shares_time
    if wants_clocks and may_part and field.rows > 1 and (has_own_knots or field.rows == len(like)):
        with suppress(Refusal):
            parted = lowered(pure, like.dtype, form._replace(one_clock=False))
            return parted if parted.rows > 1 else field
    return field
