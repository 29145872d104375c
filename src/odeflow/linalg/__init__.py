"""Jacobians, linear systems and Newton's method, with derivatives through their roots."""
