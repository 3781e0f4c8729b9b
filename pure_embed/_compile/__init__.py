"""Compiled functions and loops."""
