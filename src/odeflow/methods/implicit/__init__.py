"""Methods that solve for their stages."""
