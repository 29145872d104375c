"""The training loop that every workflow and experiment shares."""
