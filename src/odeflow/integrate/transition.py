"""What goes into a transition, and what comes out."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from odeflow.field.state import Snapshot
from odeflow.integrate.events.locator import Hits
from odeflow.integrate.events.sides import Sides
from odeflow.integrate.interpolation import Piece
from odeflow.integrate.outputs import Saved
from odeflow.integrate.state import Carry, Clocks, Plan


class State(NamedTuple):
    """A solve between two transitions."""

    clocks: Clocks
    carry: Carry
    dormant: Tensor | None = None
    sides: Sides | None = None


class Record(NamedTuple):
    """What it takes to repeat a transition without deciding anything again.

    Attributes:
        state: The carry from before it, beside clocks and watches that already reflect its decisions.
        field_states: The field's own state before the transition's first evaluation, and before its attempt.
            Rejected attempts and the guards' probes lie between the two.
    """

    state: State
    plan: Plan
    accepted: np.ndarray
    hits: Hits | None
    field_states: tuple[Snapshot | None, Snapshot | None]


class Move(NamedTuple):
    """The result of a transition.

    Attributes:
        covered: Per clock, the position below which `piece` gives the path.
    """

    state: State
    saved: list[Saved]
    piece: Piece | None = None
    record: Record | None = None
    covered: np.ndarray | None = None
