"""Figures 4 and 5: continuous against discrete planar flows."""
