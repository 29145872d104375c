"""How much of a reverse pass carries the estimate of its error. On all of it, that would add a half."""

STRIDE = 8
"""A kernel checks one block of rows in so many, and Python one step in so many."""

FEW_CELLS = 768
FEW_ENTRIES = 1024
"""Everything is checked if all blocks compute no more values than the first, or the state is no larger than
the second. The call itself then costs more."""

REACH = 1.5
"""A kernel also checks any block from the step on in which a row's h·|Jᵀλ| / |λ| passes this."""

PHASE = 0.382
"""It keeps the steps that are checked off the ends, and off round times."""


def power(has_kinks: bool) -> float:
    """The error of a part that stands for n is multiplied by this power of n. Kinks err independently."""
    return 0.5 if has_kinks else 1.0
