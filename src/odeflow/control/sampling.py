"""How much of a reverse pass carries the estimate of its error. On all of it, that would add a half."""

STRIDE = 7
"""A kernel checks one block of rows in so many, and lets it stand for the others."""

FEW_CELLS = 256
"""It checks all blocks if together they compute no more values than this, which costs less than the call."""

REACH = 1.5
"""It also checks any block from the step on in which a row's h·|Jᵀλ| / |λ| passes this."""
