"""Builds, caches and launches kernels."""
