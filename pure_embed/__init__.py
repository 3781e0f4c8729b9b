"""Table-batched embeddings and fused sparse optimizers as pure functions.

The examples in its docstrings follow `import torch` and `import pure_embed as pe`.
"""

from . import convert, dense, distributed, pickles, random, retrieval, schedules, sparse
from ._base.errors import PerformanceWarning
from ._compile.jit import jit
from ._compile.scan import scan
from ._compile.tune import Tuning, tune
from ._optim.factories import (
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
from ._optim.method import Optimizer
from ._random.draws import dropout
from ._storage.checkpoint import load, save
from ._storage.delta import Delta
from ._storage.diff import diff
from ._storage.freeze import freeze
from ._storage.patch import patch
from ._storage.quantize import quantize
from ._surgery.rebuild import rebuild, resize
from ._surgery.removal import without_keys
from ._surgery.rows import with_rows
from ._tables.check import check
from ._tables.config import Feature, Table
from ._tables.hashing import hash_keys
from ._tables.ids import Columns, Jagged, Packed
from ._tables.init import init, with_weights
from ._tables.lookup import lookup
from ._tables.pack import pack
from ._tables.state import Embeddings
from ._tables.update import update
from ._training.batch import Batch
from ._training.fit import Fit, fit
from ._training.gradients import Gradients, apply_gradients, value_and_grad
from ._training.hyper import with_hyper
from ._training.lerp import lerp
from ._training.loss_tape import with_extra
from ._training.micro_batches import MicroBatches
from ._training.restrict import Restricted, restrict
from ._training.stacks import stack, take, unstack
from ._training.state import TrainState
from ._training.step import make_step
from ._training.sweep import Sweep, sweep

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "Columns",
    "Delta",
    "Embeddings",
    "Feature",
    "Fit",
    "Gradients",
    "Jagged",
    "MicroBatches",
    "Optimizer",
    "Packed",
    "PerformanceWarning",
    "Restricted",
    "Sweep",
    "Table",
    "TrainState",
    "Tuning",
    "adagrad",
    "adam",
    "apply_gradients",
    "check",
    "convert",
    "counter_adagrad",
    "cowclip_adagrad",
    "dense",
    "diff",
    "distributed",
    "dropout",
    "fit",
    "freeze",
    "ftrl",
    "hash_keys",
    "init",
    "jit",
    "lamb",
    "lars",
    "lerp",
    "load",
    "lookup",
    "make_step",
    "pack",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
    "patch",
    "quantize",
    "random",
    "rebuild",
    "resize",
    "restrict",
    "retrieval",
    "row_optimizer",
    "rowwise_adagrad",
    "save",
    "scan",
    "schedules",
    "sgd",
    "sparse",
    "stack",
    "sweep",
    "take",
    "tune",
    "unstack",
    "update",
    "value_and_grad",
    "with_extra",
    "with_hyper",
    "with_rows",
    "with_weights",
    "without_keys",
]

pickles.install()
