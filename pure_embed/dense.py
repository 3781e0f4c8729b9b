"""The optimizers over any pytree of tensors, such as the parameters of the model on top of the embeddings."""

from ._dense.init import init
from ._dense.state import Dense
from ._dense.update import update
from ._optim.tensor_optimizers import optimizer

__all__ = ["Dense", "init", "optimizer", "update"]
