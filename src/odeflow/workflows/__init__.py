"""From a table to a stored model: reading, training, model folders and plots."""
