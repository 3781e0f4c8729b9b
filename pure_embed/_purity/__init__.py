"""Keeps a loss or a module from writing to the tensors of a state."""
