"""Proves that a field's call is a pure function of what it reads, so that a warm solve need not make it."""
