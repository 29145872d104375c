"""odeflow's errors as torchdiffeq's callers catch them: `AssertionError`s, known by their first words."""

from odeflow.problem.errors import InputError, SolveError
from odeflow.problem.problem import Outcome
from odeflow.problem.status import Status


class InputAssertion(InputError, AssertionError):
    """An argument that cannot be used."""


class SolveAssertion(SolveError, AssertionError):
    """A solve that stopped early."""


_UNDERFLOW = "underflow in dt"
_CAUSES = {
    Status.MAX_STEPS: (
        "max_num_steps exceeded",
        "raise it or loosen the tolerances; if the problem is stiff, use odeflow.solve with a stiff method",
    ),
    Status.STEP_UNDERFLOW: (
        _UNDERFLOW,
        "the solution probably blows up or is singular there. End the solve earlier, bound the field, "
        "or loosen the tolerances",
    ),
    Status.NOT_FINITE: (
        _UNDERFLOW,
        "the field returned NaN or infinity, and no shorter step avoided it. Check its weights and domain",
    ),
    Status.BAD_START: (_UNDERFLOW, "y0 holds NaN or infinity. Check what produced it"),
    Status.CHATTER: (
        _UNDERFLOW,
        "the state chatters. It slides along a discontinuity of the field, as under dry friction or a relay, "
        "and every step crosses it. Smooth the switch, as in tanh(v / 1e-3) for sign(v); or stop there with "
        "odeint_event; or give a large max_num_steps to go on regardless",
    ),
}


def check_outcome(outcome: Outcome) -> None:
    """Raises if the solve, which has one clock, failed."""
    if status := Status(outcome.status[0]):
        (start, advice), time, sample = _CAUSES[status], float(outcome.reached_t[0]), outcome.culprit
        where = "" if sample is None else f" in sample {sample}"
        raise SolveAssertion(f"{start} at t = {time:.9g}{where}: {advice}.", status, time, sample)
