"""The static descriptions of tables and features."""

from __future__ import annotations

import math
import numbers
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch

from pure_embed_kernels.call.key_index import MAX_CAPACITY
from pure_embed_kernels.call.layout import MAX_ROWS, Pooling

from .._base.numbers import whole_number
from .._optim.algorithm import Optimizer

MAX_DIM = 8192
POOLINGS = tuple(pooling.label for pooling in Pooling)
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Table:
    """A table of `rows` vectors of width `dim`.

    Args:
        rows: The number of ids, which run from 0. For a keyed table, its capacity: how many keys it can store.
        dim: The width of a row.
        dtype: float32, float64, float16 or bfloat16. The last two compute, and keep their slots, in float32.
        padding_id: An id that counts for nothing. It may lie outside the table, as -1 does.
        max_norm: A lookup sees longer rows scaled down to this norm, and an update starts from them.
        optimizer: Used for this table in place of the one given to `init`.
        frozen: Whether updates pass the table by. `with_hyper(emb, frozen=...)` changes it.
        init_scale: Random weights are uniform in ±`init_scale`, by default 1/√dim.
        scale_grad_by_freq: Divide a row's gradient by the number of times that the update names it.
        stochastic_rounding: Round float16 and bfloat16 weights at random, without bias, and not to nearest.
        bad_ids: What an id out of range does: "raise", or "skip" and be counted in `Embeddings.skipped_ids`.
        keyed: Any int64 is an id, then called a *key*, and has a row of its own. Only updated rows are stored.
        when_full: What a keyed table does when it has no room for an update's keys: "grow" to twice the capacity,
            "evict" the keys that were updated longest ago, or "raise".
        admit: The chance that an update stores a new key. If it does not, it drops that key's gradient.
        track: Keep the step of each row's last change, so that `diff` can start from a step. It takes 8 bytes a row.

    Example:
        >>> pe.Table(1000, 16, dtype=torch.bfloat16, padding_id=-1).dim
        16
    """

    rows: int
    dim: int
    _: KW_ONLY
    dtype: torch.dtype = torch.float32
    padding_id: int | None = None
    max_norm: float | None = None
    optimizer: Optimizer | None = None
    frozen: bool = False
    init_scale: float | None = None
    scale_grad_by_freq: bool = False
    stochastic_rounding: bool = True
    bad_ids: Literal["raise", "skip"] = "raise"
    keyed: bool = False
    when_full: Literal["grow", "evict", "raise"] = "grow"
    admit: float = 1.0
    track: bool = False

    def __post_init__(self) -> None:
        limits = {"rows": (0, MAX_CAPACITY if self.keyed else MAX_ROWS), "dim": (1, MAX_DIM)}
        if self.padding_id is not None:
            limits["padding_id"] = (-(2**63), 2**63 - 1)
        for name, (low, high) in limits.items():
            object.__setattr__(self, name, whole_number(f"A table's {name}", getattr(self, name), low, high))
        if self.dtype not in _DTYPES:
            raise ValueError(f"A table's dtype must be one of {_DTYPES}, not {self.dtype!r}.")
        if self.max_norm is not None and not 0 < self.max_norm < math.inf:
            raise ValueError(f"A table's max_norm must be positive and finite, or None, not {self.max_norm!r}.")
        if self.init_scale is not None and not 0 <= self.init_scale < math.inf:
            raise ValueError(f"A table's init_scale must be finite and not negative, not {self.init_scale!r}.")
        self._check_keying()
        # The fields become Python's types, because a checkpoint could not store NumPy's numbers.
        field_types = {"max_norm": float, "init_scale": float, "scale_grad_by_freq": bool, "stochastic_rounding": bool}
        field_types |= {"keyed": bool, "admit": float, "track": bool}
        for name, field_type in field_types.items():
            object.__setattr__(self, name, None if getattr(self, name) is None else field_type(getattr(self, name)))
        if self.optimizer is not None and not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"A table's optimizer must be one such as pe.adam(lr=0.001), not {self.optimizer!r}.")
        if self.bad_ids not in ("raise", "skip"):
            raise ValueError(f"A table's bad_ids must be 'raise' or 'skip', not {self.bad_ids!r}.")

    def _check_keying(self) -> None:
        if self.when_full not in ("grow", "evict", "raise"):
            raise ValueError(f"A table's when_full must be 'grow', 'evict' or 'raise', not {self.when_full!r}.")
        if not isinstance(self.admit, numbers.Real) or not 0 <= self.admit <= 1:
            raise ValueError(f"A table's admit must be a chance from 0 to 1, not {self.admit!r}.")
        if not self.keyed and (self.when_full != "grow" or self.admit != 1):
            raise ValueError("Only a keyed table takes when_full and admit. Pass keyed=True.")


def init_scale_of(table: Table) -> float:
    return table.dim**-0.5 if table.init_scale is None else table.init_scale


@dataclass(frozen=True)
class Feature:
    """An input that reads the table named `table`.

    Args:
        table: Its name. Several features may read one table.
        pooling: How the rows of a bag combine: "sum", "mean", "sqrtn" (the sum over the root of their number) or
            "max". With None, each id gives a row of its own.
        ignore_weights: Leave out any per-id weights that its ids carry.
        include_last_offset: What `convert.to_torch` gives its `EmbeddingBag`. `from_torch` takes it from the
            module. A `Jagged` always has its last offset.

    Example:
        >>> pe.Feature("item", pooling="mean").table
        'item'
    """

    table: str
    _: KW_ONLY
    pooling: Literal["sum", "mean", "sqrtn", "max"] | None = "sum"
    ignore_weights: bool = False
    include_last_offset: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.table, str):
            raise TypeError(f"A feature takes the name of its table, not {self.table!r}.")
        if self.pooling not in POOLINGS:
            raise ValueError(f"A feature's pooling must be one of {POOLINGS}, not {self.pooling!r}.")
        object.__setattr__(self, "ignore_weights", bool(self.ignore_weights))
        object.__setattr__(self, "include_last_offset", bool(self.include_last_offset))
