"""The optimizers over a pytree of ordinary tensors."""
