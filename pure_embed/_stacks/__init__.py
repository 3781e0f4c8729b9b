"""Stacks of states, for `torch.func.vmap`."""
