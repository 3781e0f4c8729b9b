"""Records the lookups of a loss, so that its gradient is taken with respect to their results, not whole tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import as_constant, as_variables, transform_level

from .._base.tracing import opaque, static
from .._ids.containers import Columns, FeatureIds, Ids, Jagged, Packed
from .._ids.pack import named_ids, names_of, pack_entries, pack_for_one_call, plan_key_of_features, plan_key_of_tables
from .._ids.packed_tensors import unpack
from .._lookup.lookup import UnseenRows, lookup, rows_of_feature, rows_of_table
from .._lookup.sparse_gradient import Gradient, of_whole_tables
from .._purity.protection import Protected, Protection, unobserved
from .._tables.call_plan import entries_of
from .._tables.state import Embeddings, Taped
from .per_id_weights import with_gradient_for_weights


@opaque
def variables(tensors: list[Tensor]) -> list[Tensor]:
    return as_variables(tensors)


@static
def _level() -> int | None:
    return transform_level()


@opaque
def _constant(tensor: Tensor) -> Tensor:
    """Returns a copy without a gradient. It is a copy because a model may write to its ids after the lookup."""
    return as_constant(tensor.clone())


class _FeatureLookup(NamedTuple):
    name: str
    ids: FeatureIds
    rows: Tensor  # the variable that stands for its result


class _PackedLookup(NamedTuple):
    ids: Packed
    rows: list[Tensor]  # the variables that stand for its results
    is_joined: bool
    touches_all: bool  # whether a feature's rows count as touched even if the loss does not use them


class _WholeTable(NamedTuple):
    name: str
    weights: Tensor  # a variable


class BagCount(NamedTuple):
    """The number of bags that one feature has in one lookup."""

    feature: str
    bags: int
    is_used: bool  # whether the loss depends on the result


class Tape:
    """Records lookups while a loss runs, and afterwards makes one sparse gradient from those of their results.

    Each result becomes a *variable*, a leaf of autograd's graph that stands for the rows that were read.
    """

    def __init__(self, emb: Embeddings, protection: Protection) -> None:
        self.emb = emb
        self.level = _level()
        self.is_open = True
        self.is_eager = not is_compiling()
        self.protection = protection
        self.by_feature: list[_FeatureLookup] = []
        self.packed: list[_PackedLookup] = []
        self.whole_tables: list[_WholeTable] = []
        self.tables: dict[str, Tensor] = {}  # what `table` has returned

    def state(self, micro_batch: int) -> Taped:
        """Returns the embeddings as a loss gets them, with lookups that go to this tape."""
        emb = self.emb
        return Taped(emb._spec, emb._buffers, emb._hyper, emb._counters, self, micro_batch)

    def add(self, ids: Packed, rows: dict[str, Tensor] | Tensor, touches_all: bool) -> dict[str, Tensor] | Tensor:
        """Records a lookup that has already been made, and returns the variables for its result."""
        leaves = variables([rows] if isinstance(rows, Tensor) else list(rows.values()))
        self.packed.append(_PackedLookup(ids, leaves, isinstance(rows, Tensor), touches_all))
        return leaves[0] if isinstance(rows, Tensor) else dict(zip(rows, leaves, strict=True))

    def table(self, name: str) -> Tensor:
        if self.is_eager and is_dynamo_compiling():
            return torch.compiler.disable(self.table)(name)
        self.require_loss_level()
        if name not in self.tables:
            self.tables[name] = self.protection.add(Protected(self.variable_of_table(name), "table", name))
        return self.tables[name]

    def variable_of_table(self, name: str) -> Tensor:
        """Returns a variable that is a view of the whole table. It costs nothing if the loss does not use it."""
        (weights,) = variables([self.emb.table(name)])
        self.whole_tables.append(_WholeTable(name, weights))
        return weights

    def protected(self, view: Tensor, table: str) -> Tensor:
        return self.protection.add(Protected(view, "optimizer's state of table", table))

    def lookup(self, ids: Ids, unseen: UnseenRows, joined: bool) -> dict[str, Tensor] | Tensor:
        """Looks up and records. It returns copies of the variables, as a model may write to its results."""
        # An eager loss may call a compiled function, whose graph cannot hold a variable.
        if self.is_eager and is_dynamo_compiling():
            return torch.compiler.disable(self.lookup)(ids, unseen, joined)
        if not torch.is_grad_enabled():
            return lookup(self.emb, ids, unseen=unseen, joined=joined)
        self.require_loss_level()
        if isinstance(ids, Columns):
            return unobserved(self._columns, Columns(ids.names, _constant(ids.ids)), unseen, joined)
        named = _by_name(self.emb, ids)
        results = unobserved(
            self._features, named, {name: _as_constants(feature_ids) for name, feature_ids in named.items()}, unseen
        )
        return torch.cat(list(results.values()), -1) if joined else results

    def _columns(self, ids: Columns, unseen: UnseenRows, joined: bool) -> dict[str, Tensor] | Tensor:
        packed = pack_for_one_call(self.emb, ids)
        rows = self.add(packed, lookup(self.emb, packed, unseen=unseen, joined=joined), touches_all=False)
        return rows.clone() if isinstance(rows, Tensor) else {name: variable.clone() for name, variable in rows.items()}

    def _features(
        self, given: Mapping[str, FeatureIds], constants: Mapping[str, FeatureIds], unseen: UnseenRows
    ) -> dict[str, Tensor]:
        pooled = lookup(self.emb, constants, unseen=unseen)
        results = {}
        for name, variable in zip(pooled, variables(list(pooled.values())), strict=True):
            self.by_feature.append(_FeatureLookup(name, constants[name], variable))
            results[name] = with_gradient_for_weights(self.emb, name, given[name], variable, unseen)
        return results

    def rows_of_feature(self, name: str, ids: FeatureIds) -> Tensor:
        """Does `lookup` for one feature, with a fast path for the plain tensor that an `nn.Embedding` is given."""
        if not self.is_eager or type(ids) is not Tensor or not torch.is_grad_enabled():
            return self.lookup({name: ids}, "first", joined=False)[name]  # type: ignore[index]
        self.require_loss_level()
        constant_ids = as_constant(ids.clone())
        (variable,) = as_variables([rows_of_feature(self.emb, name, constant_ids, "first")])
        self.by_feature.append(_FeatureLookup(name, constant_ids, variable))
        return variable.clone()

    def rows_of_table(self, table: str, ids: Tensor) -> Tensor:
        """Does `rows_of_table` with a gradient. The library has made `ids`, so they need no conversion."""
        self.require_loss_level()
        constant_ids = _constant(ids)
        packed = pack_entries(self.emb, plan_key_of_tables(self.emb._key, (table,)), [constant_ids])
        (rows,) = variables([rows_of_table(self.emb, table, constant_ids)])
        self.packed.append(_PackedLookup(packed, [rows], is_joined=False, touches_all=True))
        return rows

    def require_loss_level(self) -> None:
        if _level() != self.level or not self.is_open:
            raise ValueError(
                "A loss read its tables inside a vmap or a grad of its own, or after it had returned, where their "
                "gradient cannot be recorded. Look up outside that function, and pass the rows in."
            )

    def variables(self) -> list[Tensor]:
        leaves: list[Tensor] = []
        for packed in self.packed:
            leaves += packed.rows
        for call in self.by_feature:
            leaves.append(call.rows)
        for table in self.whole_tables:
            leaves.append(table.weights)
        return leaves

    def completed(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Takes a gradient for each of `variables`, and fills in zeros where unused rows still count as touched."""
        completed = list(grads)
        packed_rows = [(rows, call.touches_all) for call in self.packed for rows in call.rows]
        for index, (rows, is_touched) in enumerate(packed_rows):
            if is_touched and completed[index] is None:
                completed[index] = torch.zeros_like(rows)
        return completed

    def bag_counts(self, is_used: Sequence[bool]) -> list[BagCount]:
        """Counts the bags of each feature in each lookup. `is_used` has a flag for each of `variables`."""
        flags = iter(is_used)
        counts = []
        for call in self.packed:
            call_flags = [next(flags) for _ in call.rows]
            entries = zip(_features_of(call.ids._form), unpack(self.emb._key, call.ids), strict=True)
            for index, (feature, ids) in enumerate(entries):
                if feature is not None:
                    counts.append(BagCount(feature, _bags_in(ids), call_flags[0 if call.is_joined else index]))
        return counts + [BagCount(call.name, _bags_in(call.ids), next(flags)) for call in self.by_feature]

    def gradient(self, grads: Sequence[Tensor | None]) -> Gradient:
        """Joins the gradients that `completed` gave.

        A row whose lookup the loss did not use does not count as touched.
        """
        remaining: Any = iter(grads)
        terms: list[Gradient] = []
        entries: list[tuple[str, FeatureIds, Tensor | None]] = []
        for call in self.packed:
            call_grads = tuple([next(remaining) for _ in call.rows])
            if all([grad is not None for grad in call_grads]):  # noqa: C419  (quicker to trace)
                terms.append(Gradient((call.ids,), (call_grads[0] if call.is_joined else call_grads,)))
            elif not call.is_joined:
                entries += list(zip(names_of(call.ids._form), unpack(self.emb._key, call.ids), call_grads, strict=True))
        entries += [(call.name, call.ids, next(remaining)) for call in self.by_feature]
        used: list[Any] = [entry for entry in entries if entry[2] is not None]
        if used or not terms:
            plan_key = plan_key_of_features(self.emb._key, tuple([name for name, _, _ in used]))
            ids = pack_entries(self.emb, plan_key, [feature_ids for _, feature_ids, _ in used])
            terms.append(Gradient((ids,), (tuple([grad for _, _, grad in used]),)))
        tables: dict[str, Tensor] = {}
        for table in self.whole_tables:
            grad = next(remaining)
            if grad is not None:
                tables[table.name] = tables[table.name] + grad if table.name in tables else grad
        total = sum(terms[1:], terms[0])
        return total + of_whole_tables(self.emb, tables) if tables else total


@static
def _features_of(plan_key: str) -> tuple[str | None, ...]:
    """Returns the feature of each entry of a plan, or None for rows that are read from a table directly."""
    return tuple(entry if isinstance(entry, str) else None for entry in entries_of(plan_key))


def _bags_in(ids: FeatureIds) -> int:
    return ids.offsets.shape[0] - 1 if isinstance(ids, Jagged) else ids.shape[0]


def _by_name(emb: Embeddings, ids: Ids) -> Mapping[str, FeatureIds]:
    if isinstance(ids, Packed):
        return dict(zip(names_of(ids._form), unpack(emb._key, ids), strict=True))
    return named_ids(emb, ids)


def _as_constants(ids: FeatureIds) -> FeatureIds:
    """Returns copies of the ids without gradients. What is not a tensor is left for the lookup to refuse."""
    if isinstance(ids, Tensor) and ids.layout != torch.jagged:
        return _constant(ids)
    if isinstance(ids, Tensor):
        nested: Any = ids.contiguous()
        ids = Jagged(nested.values(), nested.offsets())
    return pytree.tree_map_only(Tensor, _constant, ids)
