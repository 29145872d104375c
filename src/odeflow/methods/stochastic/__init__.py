"""Methods for equations with noise, and the Wiener processes that drive them."""
