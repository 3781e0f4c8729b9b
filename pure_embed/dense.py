"""The optimizers over any pytree of tensors, such as the parameters of the model on top of the embeddings."""

from ._dense.state import Dense, init, update

__all__ = ["Dense", "init", "update"]
