"""Notes the lookups that a loss makes, so that its gradient can be taken by their results and not by whole tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.transforms import as_constant, as_variables, transform_level

from .._base.tracing import opaque, static
from .._ids.containers import Columns, FeatureIds, Ids, Jagged, Packed
from .._ids.pack import borrowed, named_ids, names_of, pack_entries, plan_key_of_features, plan_key_of_tables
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
    """It is a copy, as a model may write to its ids after the lookup."""
    return as_constant(tensor.clone())


class _OneFeature(NamedTuple):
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
    """For one feature in one lookup."""

    feature: str
    bags: int
    is_used: bool  # whether the loss depends on the result


class Tape:
    """It is written to while a loss runs, and read after that."""

    def __init__(self, emb: Embeddings, protection: Protection) -> None:
        self.emb = emb
        self.level = _level()
        self.is_open = True
        self.is_eager = not torch.compiler.is_compiling()
        self.protection = protection
        self.by_feature: list[_OneFeature] = []
        self.packed: list[_PackedLookup] = []
        self.whole: list[_WholeTable] = []
        self.tables: dict[str, Tensor] = {}  # what `table` has given

    def state(self, micro_batch: int) -> Taped:
        emb = self.emb
        return Taped(emb._spec, emb._buffers, emb._hyper, emb._counters, self, micro_batch)

    def add(self, ids: Packed, rows: dict[str, Tensor] | Tensor, touches_all: bool) -> dict[str, Tensor] | Tensor:
        """Takes a lookup that has been made, and returns what stands for its result."""
        found = variables([rows] if isinstance(rows, Tensor) else list(rows.values()))
        self.packed.append(_PackedLookup(ids, found, isinstance(rows, Tensor), touches_all))
        return found[0] if isinstance(rows, Tensor) else dict(zip(rows, found, strict=True))

    def table(self, name: str) -> Tensor:
        if self.is_eager and is_dynamo_compiling():
            return torch.compiler.disable(self.table)(name)
        self.require_level_of_the_loss()
        if name not in self.tables:
            self.tables[name] = self.protection.add(Protected(self.variable_of_table(name), "table", name))
        return self.tables[name]

    def variable_of_table(self, name: str) -> Tensor:
        """It is a view of the state. If the loss does not use it, it gets no gradient and costs nothing."""
        (weights,) = variables([self.emb.table(name)])
        self.whole.append(_WholeTable(name, weights))
        return weights

    def protected(self, view: Tensor, table: str) -> Tensor:
        return self.protection.add(Protected(view, "optimizer's state of table", table))

    def lookup(self, ids: Ids, unseen: UnseenRows, joined: bool) -> dict[str, Tensor] | Tensor:
        """The results are copies of the variables, as a model may write to them."""
        if (
            self.is_eager and is_dynamo_compiling()
        ):  # the loss has compiled a function, whose graph can hold no variable
            return torch.compiler.disable(self.lookup)(ids, unseen, joined)
        if not torch.is_grad_enabled():
            return lookup(self.emb, ids, unseen=unseen, joined=joined)
        self.require_level_of_the_loss()
        if isinstance(ids, Columns):
            return unobserved(self._columns, Columns(ids.names, _constant(ids.ids)), unseen, joined)
        named = _by_name(self.emb, ids)
        results = unobserved(self._features, named, {name: _as_constants(each) for name, each in named.items()}, unseen)
        return torch.cat(list(results.values()), -1) if joined else results

    def _columns(self, ids: Columns, unseen: UnseenRows, joined: bool) -> dict[str, Tensor] | Tensor:
        packed = borrowed(self.emb, ids)
        rows = self.add(packed, lookup(self.emb, packed, unseen=unseen, joined=joined), touches_all=False)
        return rows.clone() if isinstance(rows, Tensor) else {name: each.clone() for name, each in rows.items()}

    def _features(
        self, given: Mapping[str, FeatureIds], constants: Mapping[str, FeatureIds], unseen: UnseenRows
    ) -> dict[str, Tensor]:
        found = lookup(self.emb, constants, unseen=unseen)
        results = {}
        for name, variable in zip(found, variables(list(found.values())), strict=True):
            self.by_feature.append(_OneFeature(name, constants[name], variable))
            results[name] = with_gradient_for_weights(self.emb, name, given[name], variable, unseen)
        return results

    def rows_of_feature(self, name: str, ids: FeatureIds) -> Tensor:
        """`lookup` for an embedding, which is mostly given one tensor."""
        if not self.is_eager or type(ids) is not Tensor or not torch.is_grad_enabled():
            return self.lookup({name: ids}, "first", joined=False)[name]  # type: ignore[index]
        self.require_level_of_the_loss()
        fixed = as_constant(ids.clone())
        (variable,) = as_variables([rows_of_feature(self.emb, name, fixed, "first")])
        self.by_feature.append(_OneFeature(name, fixed, variable))
        return variable.clone()

    def rows_of_table(self, table: str, ids: Tensor) -> Tensor:
        """`rows_of_table` with a gradient. `ids` are the library's own."""
        self.require_level_of_the_loss()
        fixed = _constant(ids)
        packed = pack_entries(self.emb, plan_key_of_tables(self.emb._key, (table,)), [fixed])
        (rows,) = variables([rows_of_table(self.emb, table, fixed)])
        self.packed.append(_PackedLookup(packed, [rows], is_joined=False, touches_all=True))
        return rows

    def require_level_of_the_loss(self) -> None:
        if _level() != self.level or not self.is_open:
            raise ValueError(
                "A loss read its tables inside a vmap or a grad of its own, or after it had returned, where their "
                "gradient cannot be noted. Look up outside that function, and pass the rows in."
            )

    def variables(self) -> list[Tensor]:
        found: list[Tensor] = []
        for packed in self.packed:
            found += packed.rows
        for call in self.by_feature:
            found.append(call.rows)
        for table in self.whole:
            found.append(table.weights)
        return found

    def completed(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Takes one for each of `variables`, and puts in zeros where rows count as touched without one."""
        completed = list(grads)
        of_packed = [(rows, call.touches_all) for call in self.packed for rows in call.rows]
        for place, (rows, is_touched) in enumerate(of_packed):
            if is_touched and completed[place] is None:
                completed[place] = torch.zeros_like(rows)
        return completed

    def bag_counts(self, is_used: Sequence[bool]) -> list[BagCount]:
        """Takes a flag for each of `variables`."""
        flags = iter(is_used)
        counts = []
        for call in self.packed:
            own = [next(flags) for _ in call.rows]
            entries = zip(_features_of(call.ids._form), unpack(self.emb._key, call.ids), strict=True)
            for place, (feature, ids) in enumerate(entries):
                if feature is not None:
                    counts.append(BagCount(feature, _bags_in(ids), own[0 if call.is_joined else place]))
        return counts + [BagCount(call.name, _bags_in(call.ids), next(flags)) for call in self.by_feature]

    def gradient(self, grads: Sequence[Tensor | None]) -> Gradient:
        """Takes what `completed` gave. A row whose lookup the loss did not use does not count as touched."""
        rest: Any = iter(grads)
        parts: list[Gradient] = []
        entries: list[tuple[str, FeatureIds, Tensor | None]] = []
        for call in self.packed:
            own = tuple([next(rest) for _ in call.rows])
            if all([grad is not None for grad in own]):  # noqa: C419  (quicker to trace)
                parts.append(Gradient((call.ids,), (own[0] if call.is_joined else own,)))
            elif not call.is_joined:
                entries += list(zip(names_of(call.ids._form), unpack(self.emb._key, call.ids), own, strict=True))
        entries += [(call.name, call.ids, next(rest)) for call in self.by_feature]
        used: list[Any] = [entry for entry in entries if entry[2] is not None]
        if used or not parts:
            form = plan_key_of_features(self.emb._key, tuple([name for name, _, _ in used]))
            ids = pack_entries(self.emb, form, [each for _, each, _ in used])
            parts.append(Gradient((ids,), (tuple([grad for _, _, grad in used]),)))
        tables: dict[str, Tensor] = {}
        for table in self.whole:
            grad = next(rest)
            if grad is not None:
                tables[table.name] = tables[table.name] + grad if table.name in tables else grad
        total = sum(parts[1:], parts[0])
        return total + of_whole_tables(self.emb, tables) if tables else total


@static
def _features_of(form: str) -> tuple[str | None, ...]:
    """None stands for rows that are taken from a table itself."""
    return tuple(entry if isinstance(entry, str) else None for entry in entries_of(form))


def _bags_in(ids: FeatureIds) -> int:
    return ids.offsets.shape[0] - 1 if isinstance(ids, Jagged) else ids.shape[0]


def _by_name(emb: Embeddings, ids: Ids) -> Mapping[str, FeatureIds]:
    if isinstance(ids, Packed):
        return dict(zip(names_of(ids._form), unpack(emb._key, ids), strict=True))
    return named_ids(emb, ids)


def _as_constants(ids: FeatureIds) -> FeatureIds:
    """What is not a tensor is left for the lookup to refuse."""
    if isinstance(ids, Tensor) and ids.layout != torch.jagged:
        return _constant(ids)
    if isinstance(ids, Tensor):
        nested: Any = ids.contiguous()
        ids = Jagged(nested.values(), nested.offsets())
    return pytree.tree_map_only(Tensor, _constant, ids)
