"""What an ODE layer cannot do, and what its gradient costs."""
