"""odeflow's errors as torchdiffeq's callers catch them: `AssertionError`s, known by their first words."""

from odeflow.problem.errors import ADVICE, InputError, OdeflowError, SolveError, Status


class InputAssertion(InputError, AssertionError):
    """An argument that cannot be used."""


class SolveAssertion(SolveError, AssertionError):
    """A solve that stopped early."""


class UnsupportedImport(OdeflowError, ImportError):
    """A private module of torchdiffeq that the drop-in does not have."""


def solve_assertion(status: Status, time: float, sample: int | None = None) -> SolveAssertion:
    """The error for a failure at `time`, with `solve`'s advice in torchdiffeq's names."""
    start = "max_num_steps exceeded" if status is Status.MAX_STEPS else "underflow in dt"
    where = "" if sample is None else f" in sample {sample}"
    advice = ADVICE[status].replace("max_steps", "max_num_steps")
    advice = advice.replace("method=", "odeflow.solve with method=")
    return SolveAssertion(f"{start} at t = {time:.9g}{where}: {advice}.", status, time, sample)
