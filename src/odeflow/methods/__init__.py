"""One step of each method, and the coefficients behind it."""
