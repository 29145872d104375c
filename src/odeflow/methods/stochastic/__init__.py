"""Methods for equations with noise."""
