"""The state of a set of tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import BAD_IDS, STEP
from pure_embed_kernels.call.rows import FROZEN
from pure_embed_kernels.reference.quantized import dequantize
from pure_embed_kernels.torch_private import is_plain_eager

from .._base.errors import described
from .._base.marks import opaque, static
from .._base.sheets import Displayed, Sheet
from .._base.tree import Movable, node
from .._history.copies import Picklable
from .._history.rewind import bring_all_back
from .config import Feature, Table
from .display import describe_tables
from .spec import SPECS, Spec, intern


@node(static=("_spec",), registry=SPECS)
class Embeddings(Movable, Displayed, Picklable):
    """Tables with their optimizer slots and hyperparameters: an immutable pytree, made by `init`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> emb.table("t").shape, float(emb.hyper("t")["lr"]), int(emb.step)
        (torch.Size([9, 4]), 0.1, 0)
    """

    _spec: Spec
    _buffers: tuple[Tensor, ...]  # for each group of tables, the weights and then the slots
    _hyper: tuple[Tensor, ...]  # for each group, `[tables, 1 + hyperparameters]`
    _counters: Tensor

    @property
    def _key(self) -> str:
        return self._spec.key

    def table(self, name: str) -> Tensor:
        """A table's weights, `[rows, dim]`. This is a view: while it lives, the next update copies the table's buffer.

        For a sharded state, this rank's share. For a quantized table, a float32 copy.
        """
        bits = _bits_of(self._key, name)
        return dequantize(self.stored(name), bits) if bits else self.stored(name)

    def stored(self, name: str) -> Tensor:
        """A view of a table as it is stored: for a quantized one, `[rows, bytes]` in FBGEMM's fused format."""
        return self._rows(name)[0]

    def slots(self, name: str) -> dict[str, Tensor]:
        """A table's optimizer state by name, each `[rows, dim]` or `[rows]`. These are views, like `table`."""
        slots = _slots_of(self._key, name)
        views = self._rows(name)[1:]
        return {slot: view if wide else view.squeeze(-1) for (slot, wide), view in zip(slots, views, strict=True)}

    def _rows(self, name: str) -> list[Tensor]:
        start, stop, first_row, rows = _where_is(self._key, name)
        return _rows_of(self._buffers[start:stop], first_row, rows)

    def hyper(self, name: str) -> dict[str, Tensor]:
        """A table's hyperparameters by name. `lr` is the rate before any schedule."""
        names, group, table = _hyper_of(self._key, name)
        values = self._hyper[group][..., table, :]
        return {each: values[..., 1 + i].clone() for i, each in enumerate(names)}

    def frozen(self, name: str) -> Tensor:
        """Whether updates pass a table by."""
        _, group, table = _hyper_of(self._key, name)
        return self._hyper[group][..., table, FROZEN] != 0

    def skipped_ids(self, feature: str) -> Tensor:
        """How many ids out of range the updates so far have skipped in a feature."""
        return self._counters[..., _counter_of(self._key, feature) + BAD_IDS].clone()

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self._counters[..., STEP].clone()

    @property
    def tables(self) -> dict[str, Table]:
        """The tables' descriptions, less what only sets starting values: `optimizer`, `frozen` and `init_scale`."""
        return dict(self._spec.tables)

    @property
    def features(self) -> dict[str, Feature]:
        """The features' descriptions."""
        return dict(self._spec.features)

    @property
    def device(self) -> torch.device:
        """Where all of the state lies."""
        return self._counters.device

    def _reduced(self) -> tuple[object, ...]:
        return _unpickle, (self._spec.description(), self._buffers, self._hyper, self._counters)

    def _sheets(self) -> list[Sheet]:
        return [describe_tables(self._spec, self._buffers, self._hyper, self._counters)]


def _unpickle(description: tuple[Any, ...], *leaves: Any) -> Embeddings:
    return Embeddings(intern(*description), *leaves)


@static
def _where_is(key: str, table: str) -> tuple[int, int, int, int]:
    """The start and the end of its group's buffers, its first row there, and its number of rows."""
    group = SPECS[key].group_of(table)
    held = group.layout.held.tables[SPECS[key].index(table).table]
    return group.buffers.start, group.buffers.stop, held.first_row, held.rows


@static
def _slots_of(key: str, table: str) -> tuple[tuple[str, bool], ...]:
    return tuple((slot.name, slot.wide) for slot in SPECS[key].group_of(table).mode.slots)


@static
def _bits_of(key: str, table: str) -> int:
    return SPECS[key].group_of(table).layout.rows.bits


@static
def _hyper_of(key: str, table: str) -> tuple[tuple[str, ...], int, int]:
    index = SPECS[key].index(table)
    return SPECS[key].modes[table].hyper, index.group, index.table


@static
def _counter_of(key: str, feature: str) -> int:
    SPECS[key].feature(feature)
    return SPECS[key].counter_of[feature]


@opaque
def _rows_of(buffers: Sequence[Tensor], first_row: int, rows: int) -> list[Tensor]:
    if is_plain_eager():
        bring_all_back(buffers)
    return [buffer.narrow(-2, first_row, rows) for buffer in buffers]


def require_embeddings(emb: object) -> None:
    if not isinstance(emb, Embeddings):
        raise TypeError(
            f"Expected the Embeddings that pe.init made (a TrainState's .embeddings), not {described(emb)}."
        )


def require_one(emb: Embeddings) -> None:
    if emb._counters.dim() != 1:
        raise ValueError("This state is a stack of states. Call it under torch.func.vmap, or `pe.unstack` it.")
