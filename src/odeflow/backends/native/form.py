"""What a solve asks of its field's program, and whether its rows keep to one clock."""

from torch import Tensor

from odeflow.backends.native.compiler.frontend import lowered
from odeflow.backends.native.compiler.lowered import EventForm, Form, Lowered
from odeflow.field.tracing.pure import PureField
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
    form = Form(bool(schedule.per_sample), one_clock, is_stiff, has_mass, schedule.dense, events)
    field = lowered(pure, like.dtype, form)
    # Stiff rows turn sharply, each at its own time. On one clock, each would take the steps of all turns.
    wants_clocks = is_stiff and one_clock and schedule.may_part and options.is_adaptive and not schedule.dense
    if wants_clocks and field.rows == like.shape[:1].numel() > 1 and not field.shares_time:
        return lowered(pure, like.dtype, form._replace(one_clock=False))
    return field
