"""The stepping loop in Python, with its events, outputs and checkpoints."""
