"""Turns a user's callable into a pure function and its tensors, for every backend."""
