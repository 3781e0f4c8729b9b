"""Table-batched embeddings and fused sparse optimizers as pure functions.

The examples in its docstrings follow `import torch` and `import pure_embed as pe`.
"""

from . import convert, dense, distributed, pickles, random, retrieval, schedules, sparse
from ._base.errors import PerformanceWarning
from ._checkpoint.load import load
from ._checkpoint.save import save
from ._compile.jit import jit
from ._deltas.delta import Delta
from ._deltas.diff import diff
from ._deltas.patch import patch
from ._ids.containers import Columns, Jagged, Packed
from ._ids.hashing import hash_keys
from ._ids.pack import pack
from ._lookup.check import check
from ._lookup.lookup import lookup
from ._lookup.update import update
from ._optim.algorithm import Optimizer
from ._optim.optimizers import (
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
from ._random.distributions import dropout
from ._rows.lerp import lerp
from ._rows.rebuild import rebuild, resize
from ._rows.restrict import Restricted, restrict
from ._rows.with_rows import with_rows
from ._rows.without_keys import without_keys
from ._scan.scan import scan
from ._serving.freeze import freeze
from ._serving.quantize import quantize
from ._stacks.stacks import stack, take, unstack
from ._sweeps.sweep import Sweep, sweep
from ._sweeps.tune import Tuning, tune
from ._tables.config import Feature, Table
from ._tables.init import init, with_weights
from ._tables.state import Embeddings
from ._training.batch import Batch
from ._training.fit import Fit, fit
from ._training.loss_tape import with_extra
from ._training.micro_batches import MicroBatches
from ._training.step import make_step
from ._training.train_state import TrainState
from ._training.value_and_grad import Gradients, apply_gradients, value_and_grad
from ._training.with_hyper import with_hyper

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
