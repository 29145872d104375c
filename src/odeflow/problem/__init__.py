"""What is to be solved and what comes back: checked, frozen, and free of any choice of how to solve."""
