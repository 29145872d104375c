"""The native backend: a small compiler from a field to one kernel for the solve, and one for its way back."""
