"""Where in a step the events fire, and what they do."""
