"""Measured inputs that a field reads."""
