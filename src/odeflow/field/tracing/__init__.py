"""Turns a field into a graph by watching real calls of it, for the compiled backends."""
