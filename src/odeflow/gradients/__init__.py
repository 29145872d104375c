"""The ways to differentiate a solve, one file each."""
