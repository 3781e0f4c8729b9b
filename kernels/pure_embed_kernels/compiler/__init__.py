"""Compiles a graph of ATen operations for the CPU: what it can into loops, and the rest into calls of torch."""
