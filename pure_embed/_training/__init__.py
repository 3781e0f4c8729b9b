"""A whole training step, from the loss to the next state, and the loop `fit`."""
