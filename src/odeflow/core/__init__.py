"""What every layer shares: errors, the state's layout, the problem and its solution."""
