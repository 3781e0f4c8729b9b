"""Tables and features, and the state that holds them."""
