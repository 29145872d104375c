"""The engines that run a checked problem."""
