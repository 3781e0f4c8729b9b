"""Randomness as a pure function of a key."""
