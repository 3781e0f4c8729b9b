"""Notes the lookups that a loss makes, so that its gradient can be taken by their results and not by whole tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.torch_private import as_constant, as_variables, pytree, transform_level

from .._base.marks import opaque, static
from .gradient import Gradient, of_whole_tables
from .ids import Columns, FeatureIds, Ids, Jagged, Packed
from .lookup import UnseenRows, lookup
from .pack import borrowed, form_of_features, named_ids, names_of, pack_entries
from .packing import unpack
from .per_id_weights import with_gradient_for_weights
from .state import Embeddings, Taped


@opaque
def variables(tensors: list[Tensor]) -> list[Tensor]:
    return as_variables(tensors)


@static
def _level() -> int | None:
    return transform_level()


@opaque
def _constant(tensor: Tensor) -> Tensor:
    """It is a copy, as a model may write to its ids after the lookup."""
    return as_constant(tensor.clone())


class _Call(NamedTuple):
    """One lookup. Either its ids are packed, or it has one feature's."""

    ids: Packed | tuple[str, FeatureIds]
    rows: list[Tensor]  # the variables that stand for its results
    is_joined: bool


class Tape:
    """It is made and written to inside one `grad`, and read after that."""

    def __init__(self, emb: Embeddings) -> None:
        self.emb = emb
        self.level = _level()
        self.calls: list[_Call] = []
        self.tables: dict[str, Tensor] = {}

    def state(self, micro_batch: int) -> Taped:
        emb = self.emb
        return Taped(emb._spec, emb._buffers, emb._hyper, emb._counters, self, micro_batch)

    def add(self, ids: Packed, rows: dict[str, Tensor] | Tensor) -> dict[str, Tensor] | Tensor:
        """Takes a lookup that was made before the loss began, and returns what stands for its result."""
        found = variables([rows] if isinstance(rows, Tensor) else list(rows.values()))
        self.calls.append(_Call(ids, found, is_joined=isinstance(rows, Tensor)))
        return found[0] if isinstance(rows, Tensor) else dict(zip(rows, found, strict=True))

    def table(self, name: str) -> Tensor:
        self._require_own_level()
        if name not in self.tables:
            self.tables[name] = variables([self.emb.table(name)])[0]
        return self.tables[name]

    def lookup(self, ids: Ids, unseen: UnseenRows, joined: bool) -> dict[str, Tensor] | Tensor:
        """The results are copies of the variables, as a model may write to them."""
        if not torch.is_grad_enabled():
            return lookup(self.emb, ids, unseen=unseen, joined=joined)
        self._require_own_level()
        if isinstance(ids, Columns):
            packed = borrowed(self.emb, Columns(ids.names, _constant(ids.ids)))
            rows = self.add(packed, lookup(self.emb, packed, unseen=unseen, joined=joined))
            return rows.clone() if isinstance(rows, Tensor) else {name: each.clone() for name, each in rows.items()}
        named = _by_name(self.emb, ids)
        fixed = {name: _as_constants(each) for name, each in named.items()}
        found = lookup(self.emb, fixed, unseen=unseen)
        results = {}
        for name, variable in zip(found, variables(list(found.values())), strict=True):
            self.calls.append(_Call((name, fixed[name]), [variable], is_joined=False))
            results[name] = with_gradient_for_weights(self.emb, name, named[name], variable, unseen)
        return torch.cat(list(results.values()), -1) if joined else results

    def _require_own_level(self) -> None:
        if _level() != self.level:
            raise ValueError(
                "A loss read its tables inside a vmap or a grad of its own, or after it had returned, where their "
                "gradient cannot be noted. Look up outside that function, and pass the rows in."
            )

    def variables(self) -> list[Tensor]:
        return [*(rows for call in self.calls for rows in call.rows), *self.tables.values()]

    def completed(self, grads: list[Tensor | None]) -> list[Tensor | None]:
        """Packed ids cannot leave out a feature that the loss did not use, so its gradient is zeros."""
        is_needed = [isinstance(call.ids, Packed) for call in self.calls for _ in call.rows] + [False] * len(
            self.tables
        )
        return [
            torch.zeros_like(variable) if grad is None and needed else grad
            for grad, variable, needed in zip(grads, self.variables(), is_needed, strict=True)
        ]

    def gradient(self, grads: Sequence[Tensor | None]) -> Gradient:
        """Takes one for each of `variables`. A row whose lookup the loss did not use does not count as touched."""
        rest: list[Any] = list(grads)
        packed: list[Gradient] = []
        entries: list[tuple[str, FeatureIds, Tensor]] = []
        for call in self.calls:
            own, rest = rest[: len(call.rows)], rest[len(call.rows) :]
            if isinstance(call.ids, Packed):
                packed.append(Gradient((call.ids,), (own[0] if call.is_joined else tuple(own),)))
            elif own[0] is not None:
                entries.append((*call.ids, own[0]))
        tables = {name: grad for name, grad in zip(self.tables, rest, strict=True) if grad is not None}
        if entries or not packed:
            form = form_of_features(self.emb._key, tuple([name for name, _, _ in entries]))
            ids = pack_entries(self.emb, form, [each for _, each, _ in entries])
            packed.append(Gradient((ids,), (tuple([grad for _, _, grad in entries]),)))
        total = sum(packed[1:], packed[0])
        return total + of_whole_tables(self.emb, tables) if tables else total


def _by_name(emb: Embeddings, ids: Ids) -> Mapping[str, FeatureIds]:
    if isinstance(ids, Packed):
        return dict(zip(names_of(ids._form), unpack(emb._key, ids), strict=True))
    return named_ids(emb, ids)


def _as_constants(ids: FeatureIds) -> FeatureIds:
    """What is not a tensor is left for the lookup to refuse."""
    if isinstance(ids, Tensor) and ids.layout == torch.jagged:
        nested: Any = ids.contiguous()
        ids = Jagged(nested.values(), nested.offsets())
    return pytree.tree_map_only(Tensor, _constant, ids)
