"""Persistent arrays: the newest state owns a buffer, and older states are undo logs against it."""
