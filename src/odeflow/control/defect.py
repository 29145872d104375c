"""How a stiff method controls the error between a step's ends; methods/implicit/stiff.py has the reasons."""

CHECKED_AT = 0.3
"""The fraction of the step at which the interpolant's defect is measured."""

SLACK = 3.0
"""Errors between the ends are not carried on, so they may be so many tolerances."""

NEGLIGIBLE = 1e-2
"""No trend is read from an error ratio below this."""
