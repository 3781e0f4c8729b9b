"""Stacks of states, and walking through nests that hold states."""
