"""Changes a state's shape, or some of its rows, between steps."""
