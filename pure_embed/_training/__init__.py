"""Whole training steps, loops and sweeps."""
