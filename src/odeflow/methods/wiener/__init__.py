"""The Wiener processes that drive an equation with noise."""
