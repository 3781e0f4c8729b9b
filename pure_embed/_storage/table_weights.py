"""What a module gets as the weight of an embedding. A call of torch that takes some of its rows becomes a lookup."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.torch_private import is_plain_eager

from .._base.errors import described
from .._base.marks import is_exporting, static
from .._base.protection import Arguments, Keywords, Protected
from .._base.torch_functions import BagCall, EmbeddingCall, TorchFunction
from .._tables.config import Table
from .._tables.ids import FeatureIds, Jagged
from .._tables.lookup import lookup, rows_of_table
from .._tables.plan import NO_ROW
from .._tables.spec import SPECS
from .._tables.state import Embeddings, is_keyed
from .._tables.tape import Tape

_INTEGERS = torch.int64, torch.int32


class ModuleTable(NamedTuple):
    """An embedding's weight as the module has it."""

    name: str  # in the state
    table: Table
    features: Mapping[str | None, str]  # by pooling


@static
def _form_in_state(key: str, name: str, dtype: torch.dtype) -> tuple[bool, bool, int, int]:
    """Returns whether the state has the table whole, whether a view of it is like the module's, and its shape."""
    spec = SPECS[key]
    spec.index(name)
    table = spec.tables[name]
    is_whole = not table.keyed and spec.placement(name) == "replicated"
    return is_whole, is_whole and not spec.group_of(name).layout.rows.bits and table.dtype == dtype, table.rows, table.dim


class TableWeight(Protected):
    """It is a view of the table if that is like the module's weight, and else it has no memory until it is needed."""

    has_own_rows = True

    def __init__(self, emb: Embeddings, tape: Tape | None, described: ModuleTable, path: str) -> None:
        """`emb` is the state as the loss has it, if there is a `tape`."""
        self.emb = emb
        self.tape = tape
        self.name, self.table, self.features = described
        self.is_whole, has_view, self.count, dim = _form_in_state(emb._key, self.name, self.table.dtype)
        # The tracer does not show every use of a tensor, and drops one that has none.
        self.has_values = has_view or (self.is_whole and is_dynamo_compiling())
        self.stand_in: Tensor | None = None
        if not self.has_values:
            self.stand_in = torch.full((), math.nan, dtype=self.table.dtype, device=emb.device).expand(self.count, dim)
        super().__init__(self._whole() if self.stand_in is None else self.stand_in, "parameter", path)

    def _whole(self) -> Tensor:
        if self.tape is None:
            return self.emb.table(self.name).to(self.table.dtype)
        weights = self.tape.emb.table(self.name) if self.table.frozen else self.tape.variable_of_table(self.name)
        return weights.to(self.table.dtype)

    def for_reading(self) -> Tensor:
        if not self.is_whole:
            raise ValueError(
                f"The module uses table {self.name!r} whole, as a tied head does. So it cannot be keyed or sharded."
            )
        if self.tape is not None and torch.is_grad_enabled():
            self._require_trainable_whole(self.tape)
        if not self.has_values:
            with torch.enable_grad():
                self.tensor, self.has_values = self._whole(), True
        return super().for_reading()

    def _require_trainable_whole(self, tape: Tape) -> None:
        if self.table.max_norm is not None and not self.table.frozen:
            raise ValueError(
                f"The module uses table {self.name!r} whole, so its max_norm would limit rows that no id names. Call "
                "the embedding for the rows that you need, or read its weight under torch.no_grad()."
            )
        can_look = not is_dynamo_compiling() and is_plain_eager() and tape.emb._counters.is_cpu
        if self.table.frozen and can_look and not tape.emb.frozen(self.name):
            raise ValueError(
                f"Table {self.name!r} trains in the state, but the module uses it whole and has it frozen. Call "
                "requires_grad_() on its weight, and take a new apply from pe.convert.functional."
            )

    def rows(self, function: TorchFunction, args: Arguments, kwargs: Keywords) -> Tensor | None:
        if function is F.embedding:
            return self._embedding(EmbeddingCall(*args, **kwargs))
        if function is F.embedding_bag:
            return self._bags(BagCall(*args, **kwargs))
        if self.table.max_norm is not None or kwargs or not args or args[0] is not self.tensor:
            return None
        if function is Tensor.__getitem__:
            return self._indexed(args[1])
        if function in (torch.index_select, Tensor.index_select) and args[1] in (0, -2) and _are_ids(args[2]):
            return self._rows(args[2].reshape(-1))
        return None

    def _has_options_of(self, call: EmbeddingCall | BagCall) -> bool:
        if call.weight is not self.tensor or call.scale_grad_by_freq:
            return False
        return call.max_norm == self.table.max_norm and (call.max_norm is None or call.norm_type == 2)

    def _embedding(self, call: EmbeddingCall) -> Tensor | None:
        if not self._has_options_of(call):
            return None
        if call.padding_idx == self.table.padding_id:
            return self._rows(call.input, trains_padding=False)
        return self._rows(call.input) if call.padding_idx is None else None

    def _bags(self, call: BagCall) -> Tensor | None:
        if not self._has_options_of(call) or call.padding_idx != self.table.padding_id or call.mode not in self.features:
            return None
        feature = self.features[call.mode]
        return lookup(self.emb, {feature: _as_bags(feature, call)}, dtype=self.table.dtype)[feature]

    def _indexed(self, index: Any) -> Tensor | None:
        """Takes ids or one number, and then any plain indices of the columns."""
        first, *others = index if type(index) is tuple and index else (index,)
        if not all([each is None or each is Ellipsis or type(each) in (int, slice) for each in others]):  # noqa: C419
            return None
        if type(first) is int:
            first = torch.full((), first, device=self.emb.device)
        if not _are_ids(first):
            return None
        ids = first.to(self.emb.device)
        if not is_keyed(self.emb._key, self.name):
            ids = torch.where((ids < 0) & (ids >= -self.count), ids + self.count, ids)
        rows = self._rows(ids)
        return rows[(*[slice(None)] * ids.dim(), *others)] if others else rows

    def _rows(self, ids: Tensor, trains_padding: bool = True) -> Tensor:
        if None in self.features:
            feature, given = self.features[None], ids if ids.dim() in (1, 2) else ids.reshape(-1)
        else:  # a bag of one id is its row
            feature, given = next(iter(self.features.values())), ids.reshape(-1, 1)
        rows = lookup(self.emb, {feature: given}, dtype=self.table.dtype)[feature]
        if given is not ids:
            rows = rows.view(*ids.shape, rows.shape[-1])
        if self.table.padding_id is None or is_keyed(self.emb._key, self.name):
            return rows
        return self._with_padding_row(rows, ids, trains_padding)

    def _with_padding_row(self, rows: Tensor, ids: Tensor, trains_padding: bool) -> Tensor:
        """A lookup gives zeros for it. torch gives the row, which a tied head may have trained."""
        assert self.table.padding_id is not None
        number = min(self.table.padding_id, self.count - 1)  # `restrict` puts it last
        if trains_padding and self.tape is not None and torch.is_grad_enabled():
            is_padding = ids == self.table.padding_id
            row = self.tape.rows_of_table(self.name, torch.where(is_padding.any(), number, NO_ROW).reshape(1))
            return torch.where(is_padding.unsqueeze(-1), row[0].to(rows.dtype), rows)
        if self.has_values and is_exporting():
            row = self.tensor[number]
        elif self._is_zero(number):
            return rows
        else:
            emb = self.emb if self.tape is None else self.tape.emb
            row = rows_of_table(emb, self.name, torch.full((1,), number, device=emb.device))[0]
        return torch.where((ids == self.table.padding_id).unsqueeze(-1), row.to(rows.dtype), rows)

    def _is_zero(self, row: int) -> bool:
        """Says no where the answer would wait for a GPU, or cut a derivative."""
        if is_dynamo_compiling() or not self.has_values or not is_plain_eager() or not self.tensor.is_cpu:
            return False
        return not any(buffer.requires_grad for buffer in self.emb._buffers) and not self.tensor.detach()[row].any()


def _are_ids(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype in _INTEGERS


def _as_bags(feature: str, call: BagCall) -> FeatureIds:
    ids, offsets, weights = call.input, call.offsets, call.per_sample_weights
    if isinstance(ids, Jagged):
        if offsets is not None or (weights is not None and ids.weights is not None):
            raise ValueError(f"Bag {feature!r} was given a Jagged, and offsets or weights beside those of the Jagged.")
        return ids if weights is None else Jagged(ids.values, ids.offsets, weights)
    if ids.layout == torch.jagged:
        nested: Any = ids.contiguous()
        return Jagged(nested.values(), nested.offsets(), None if weights is None else weights.contiguous().values())
    if ids.dim() != (2 if offsets is None else 1):
        raise ValueError(f"Bag {feature!r} takes flat ids with offsets, or a matrix without, not {described(ids)}.")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"Bag {feature!r} has ids of shape {list(ids.shape)}, but weights of {list(weights.shape)}.")
    if offsets is not None and not call.include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
    if offsets is not None:
        return Jagged(ids, offsets, weights)
    if weights is None:
        return ids
    return Jagged(ids.flatten(), torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1], weights.flatten())
