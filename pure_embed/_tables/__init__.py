"""Tables, their state, and the lookup and the update."""
