"""The state of a set of tables, and the two pure functions on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.call import layout as L
from pure_embed_kernels.reference.quantized import dequantize
from pure_embed_kernels.torch_private import is_plain_eager

from .._base import sheets as _display
from .._base.errors import described, listed
from .._base.marks import constant, is_exporting, opaque
from .._base.tree import Movable, node
from .._history import handover
from .._history.records import LOCK
from . import export as _export
from . import paths as _dispatch
from .config import Feature, Table
from .ids import Ids, Packed, by_feature, names_of
from .packing import pack
from .plan import plan_of
from .spec import SPECS, intern


@node(static=("_key",))
class Embeddings(Movable):
    """Tables with their optimizer slots and hyperparameters: an immutable pytree, made by `init`."""

    _key: str
    _buffers: tuple[Tensor, ...]  # for each group of tables, the weights and then the slots
    _hyper: tuple[Tensor, ...]  # for each group, `[tables, 1 + hyperparameters]`
    _counters: Tensor

    def table(self, name: str) -> Tensor:
        """A table's weights, `[rows, dim]`. This is a view: while it lives, the next update has to copy.

        For a sharded state, this rank's share. For a quantized table, a float32 copy.
        """
        bits = _bits_of(self._key, name)
        return dequantize(self.stored(name), bits) if bits else self.stored(name)

    def stored(self, name: str) -> Tensor:
        """A view of a table as it is stored: for a quantized one, `[rows, bytes]` in FBGEMM's fused format."""
        _, index, first_row, rows = _where_is(self._key, name)
        return _rows_of(self._buffers[index], first_row, rows)

    def slots(self, name: str) -> dict[str, Tensor]:
        """A table's optimizer state by name, each `[rows, dim]` or `[rows]`. These are views, like `table`."""
        slots, index, first_row, rows = _where_is(self._key, name)
        views = [_rows_of(self._buffers[index + 1 + i], first_row, rows) for i in range(len(slots))]
        return {slot: view if wide else view.squeeze(-1) for (slot, wide), view in zip(slots, views, strict=True)}

    def hyper(self, name: str) -> dict[str, Tensor]:
        """A table's hyperparameters by name. `lr` is the rate before any schedule."""
        names, group, table = _hyper_of(self._key, name)
        values = self._hyper[group][..., table, :]
        return {each: values[..., 1 + i].clone() for i, each in enumerate(names)}

    def frozen(self, name: str) -> Tensor:
        """Whether updates pass a table by."""
        _, group, table = _hyper_of(self._key, name)
        return self._hyper[group][..., table, L.FROZEN] != 0

    def skipped_ids(self, feature: str) -> Tensor:
        """How many ids out of range the updates so far have skipped in a feature."""
        return self._counters[..., _counter_of(self._key, feature) + L.BAD_IDS].clone()

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self._counters[..., L.STEP].clone()

    @property
    def tables(self) -> dict[str, Table]:
        """The tables' descriptions, less what only sets starting values: `optimizer`, `frozen` and `init_scale`."""
        return dict(SPECS[self._key].tables)

    @property
    def features(self) -> dict[str, Feature]:
        return dict(SPECS[self._key].features)

    @property
    def device(self) -> torch.device:
        return self._counters.device

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (SPECS[self._key].description(), self._buffers, self._hyper, self._counters)

    def __repr__(self) -> str:
        return _display.as_text(_display.of_embeddings(self))

    def _repr_html_(self) -> str:
        return _display.as_html(_display.of_embeddings(self))


def _unpickle(description: tuple[Any, ...], *leaves: Any) -> Embeddings:
    return Embeddings(intern(*description).key, *leaves)


@constant
def _where_is(key: str, table: str) -> tuple[tuple[tuple[str, bool], ...], int, int, int]:
    place = SPECS[key].place(table)
    group = SPECS[key].groups[place.group]
    return tuple((name, wide) for name, wide in group.method.slots), group.buffers.start, place.first_row, place.rows


@constant
def _bits_of(key: str, table: str) -> int:
    return SPECS[key].groups[SPECS[key].place(table).group].rows.bits


@constant
def _hyper_of(key: str, table: str) -> tuple[tuple[str, ...], int, int]:
    place = SPECS[key].place(table)
    return SPECS[key].methods[table].hyper, place.group, place.table


@constant
def _counter_of(key: str, feature: str) -> int:
    SPECS[key].feature(feature)
    return SPECS[key].counter_of[feature]


@opaque
def _rows_of(buffer: Tensor, first_row: int, rows: int) -> Tensor:
    if not is_plain_eager():
        return buffer.narrow(-2, first_row, rows)
    with LOCK:
        handover.bring_back(buffer)
        return buffer.narrow(-2, first_row, rows)


def inputs(emb: Embeddings, ids: Packed) -> tuple[Any, ...]:
    """The fields of `_dispatch.Inputs`."""
    return emb._key, emb._buffers, emb._hyper, emb._counters, ids._form, ids._shapes, ids._ids, ids._weights


def require_embeddings(emb: Any) -> None:
    if not isinstance(emb, Embeddings):
        raise TypeError(
            f"Expected the Embeddings that pe.init made (a TrainState's .embeddings), not {described(emb)}."
        )


def lookup(emb: Embeddings, ids: Ids, *, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """The pooled rows of each feature in `ids`. An empty bag gives zeros.

    Args:
        ids: For any of the features, a `[bags]` or `[bags, length]` tensor or a `Jagged`. Or what `pack` made of that.
        dtype: Of the result. By default float32, or float64 for such a table.

    Returns:
        For each feature `[bags, dim]` or, with no pooling, the shape of its ids and then `dim`.
    """
    require_embeddings(emb)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"A lookup's dtype must be a floating-point one, not {dtype!r}.")
    if is_exporting() and not isinstance(ids, Packed) and _export.is_portable(emb._key):
        activations = _export.lookup(emb, by_feature(ids))
    else:
        packed = pack(emb, ids)
        activations = dict(zip(names_of(packed._form), _dispatch.lookup(*inputs(emb, packed)), strict=True))
    return activations if dtype is None else {name: rows.to(dtype) for name, rows in activations.items()}


def update(emb: Embeddings, ids: Ids, grads: Mapping[str, Tensor], *, where: Tensor | None = None) -> Embeddings:
    """The state after one optimizer step on the rows that `ids` name. `emb` stays as it is.

    Args:
        grads: The gradient of the loss with respect to each result of `lookup(emb, ids)`.
        where: One boolean. If it is false, the result equals `emb`, and no step is counted.
    """
    require_embeddings(emb)
    packed = pack(emb, ids)
    return update_entries(emb, packed, in_order(packed, grads), where)


def in_order(ids: Packed, grads: Mapping[str, Tensor]) -> list[Tensor]:
    names = names_of(ids._form)
    if type(grads) is not dict and not isinstance(grads, Mapping):
        raise TypeError(f"grads must be a dict from feature names to tensors, not {described(grads)}.")
    if len(grads) != len(names) or not all([name in grads for name in names]):  # noqa: C419  (quicker to trace)
        _refuse_names(names, tuple(grads))
    return [grads[name] for name in names]


@constant
def _refuse_names(names: tuple[str, ...], given: tuple[str, ...]) -> None:
    faults = [f"feature {listed([name])} has ids but no gradient" for name in names if name not in given]
    faults += [f"feature {listed([name])} has a gradient but no ids" for name in given if name not in names]
    raise ValueError(f"The ids and the gradients differ: {'; '.join(faults[:4])}.")


def update_entries(emb: Embeddings, ids: Packed, grads: Sequence[Tensor], where: Tensor | None) -> Embeddings:
    *results, counters = _dispatch.update(grads, where, *inputs(emb, ids))
    buffers = list(emb._buffers)
    for index, result in zip(_updated(emb._key, ids._form), results, strict=True):
        buffers[index] = result
    return Embeddings(emb._key, tuple(buffers), emb._hyper, counters)


@constant
def _updated(key: str, form: str) -> tuple[int, ...]:
    return plan_of(key, form).update.buffers
