"""Keeps steps short enough for the sensitivity of entries that do not move.

Error control sees only what moves. On y′ = -y from y = 0 every step is exact, so steps grow without
bound, and the derivative of those steps is far from the derivative of the ODE. An entry is *at rest* while
it has barely moved since the start or the last stop. As long as there are any, and only when a gradient is
needed, one more evaluation per step measures how fast a nudge to them grows or decays.
"""

FEWEST_STEPS = 32
"""A clock whose whole state is at rest takes at least this many steps: nothing else tells its time scale."""


def visibility(rtol: float) -> float:
    """An entry that moves by less than its tolerance over this, in the whole solve, hides its error."""
    return min(max(rtol, 1e-8), 1e-2) ** 0.5


def reach(rtol: float, order: int) -> float:
    """The h·|λ| at which a method of that order resolves a rate λ to about `rtol`."""
    return min(1.0, 3 * max(rtol, 1e-12) ** (1 / (min(order, 8) + 1)))
