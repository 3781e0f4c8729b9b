"""Table-batched embeddings and fused sparse optimizers as pure functions."""

from . import convert, dense, distributed, schedules, sparse
from ._check import check
from ._checkpoint import load, save
from ._config import Feature, Table
from ._embeddings import Embeddings, lookup, update
from ._fit import Fit, fit
from ._freeze import freeze
from ._hyper import with_hyper
from ._ids import Jagged, Packed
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
from ._packing import pack
from ._quantize import quantize
from ._random import dropout
from ._restrict import Restricted, restrict
from ._sweep import Sweep, stack, sweep, unstack
from ._train import Batch, TrainState, make_step

__all__ = [
    "Batch",
    "Embeddings",
    "Feature",
    "Fit",
    "Jagged",
    "Optimizer",
    "Packed",
    "PerformanceWarning",
    "Restricted",
    "Sweep",
    "Table",
    "TrainState",
    "adagrad",
    "adam",
    "check",
    "convert",
    "counter_adagrad",
    "cowclip_adagrad",
    "dense",
    "distributed",
    "dropout",
    "fit",
    "freeze",
    "ftrl",
    "init",
    "jit",
    "lamb",
    "lars",
    "load",
    "lookup",
    "make_step",
    "pack",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
    "quantize",
    "restrict",
    "row_optimizer",
    "rowwise_adagrad",
    "save",
    "schedules",
    "sgd",
    "sparse",
    "stack",
    "sweep",
    "unstack",
    "update",
    "with_hyper",
    "with_weights",
]
