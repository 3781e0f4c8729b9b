"""Table-batched embeddings and fused sparse optimizers as pure functions."""

from . import dense, schedules, sparse
from ._check import check
from ._config import Feature, Table
from ._embeddings import Embeddings, lookup, update
from ._hyper import with_hyper
from ._ids import Jagged, Packed, pack
from ._init import init, with_weights
from ._jit import jit
from ._messages import PerformanceWarning
from ._method import Optimizer
from ._optimizers import (
    adagrad,
    adam,
    counter_adagrad,
    cowclip_adagrad,
    ftrl,
    lamb,
    lars,
    partial_rowwise_adam,
    partial_rowwise_lamb,
    row_optimizer,
    rowwise_adagrad,
    sgd,
)
from ._random import dropout
from ._train import Batch, TrainState, make_step

__all__ = [
    "Batch",
    "Embeddings",
    "Feature",
    "Jagged",
    "Optimizer",
    "Packed",
    "PerformanceWarning",
    "Table",
    "TrainState",
    "adagrad",
    "adam",
    "check",
    "counter_adagrad",
    "cowclip_adagrad",
    "dense",
    "dropout",
    "ftrl",
    "init",
    "jit",
    "lamb",
    "lars",
    "lookup",
    "make_step",
    "pack",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
    "row_optimizer",
    "rowwise_adagrad",
    "schedules",
    "sgd",
    "sparse",
    "update",
    "with_hyper",
    "with_weights",
]
