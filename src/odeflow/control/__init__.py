"""Error norms and the choice of step sizes."""
