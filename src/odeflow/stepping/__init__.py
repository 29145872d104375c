"""One transition of a solve: attempt, judge, save, locate events."""
