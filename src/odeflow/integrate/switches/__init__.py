"""Steps up to the switches inside a field, and the gradient of their times."""
