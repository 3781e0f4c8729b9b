"""Applies a delta."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels import back_ends
from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.call.keying import INDEX, LINE_WORDS, MAX_CAPACITY
from pure_embed_kernels.call.layout import TableLayout, share_of
from pure_embed_kernels.call.undo import History
from pure_embed_kernels.places import rows_at, set_rows
from pure_embed_kernels.reference.index import head_words, link
from pure_embed_kernels.reference.reading import row_source
from pure_embed_kernels.sharded.faults import failing_together

from .._base.errors import described, listed
from .._base.modes import without_gradients
from .._dense.state import Dense
from .._history import access
from .._optim.method import Serving, same_mode
from .._tables.blank import blank, copy_counters, copy_hyper, hyper_row
from .._tables.extents import Occupancy, layout_now
from .._tables.filling import converted
from .._tables.growth import with_capacities_of
from .._tables.shards import Block, positions_in, redistributed
from .._tables.spec import KEYS, WEIGHTS, Kind, Spec
from .._tables.state import Embeddings
from .._training.stacks import unstack
from .delta import Delta, ShardChange, StateChange, TableChange, Unstacked
from .freeze import freeze
from .nests import map_nest, parts_in, restacked, unstacked
from .witnesses import AS_STORED, KEYS_ALONE, digest, rows_to_compare

State = TypeVar("State")


@without_gradients
def patch(state: State, delta: Delta) -> State:
    """The later state of a delta, from the earlier one, at the cost of the delta. `state` stays as it is.

    It raises for a delta that starts at another step, or whose tables, seed or sample of rows are not those of `state`.

    Args:
        state: The state that the delta starts from, or a frozen or quantized copy of it. It may also be the embeddings
            alone, where the delta is of a nest that holds one such.
        delta: From `diff`, or from `load`. All ranks of a sharded state call this together, each with its own.

    Returns:
        The later state, frozen or quantized as `state` is.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4, track=True)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> server = pe.quantize(emb, bits=8)
        >>> emb = pe.update(emb, {"f": torch.tensor([3, 5])}, {"f": torch.ones(2, 4)})
        >>> server = pe.patch(server, pe.diff(emb, since=server.step))
        >>> torch.equal(server.stored("t"), pe.quantize(emb, bits=8).stored("t"))
        True
    """
    if not isinstance(delta, Delta):
        raise TypeError(f"patch takes a state and then a Delta from pe.diff, not {described(delta)}.")
    later = delta._nest
    changes = parts_in(later, StateChange)
    outermost = parts_in(later, StateChange, Unstacked)
    if isinstance(state, Embeddings) and len(outermost) == 1:
        later = outermost[0]
    state = unstacked(state, members_of=unstack)
    tables, dense = parts_in(state, Embeddings), parts_in(state, Dense)
    if len(tables) != len(changes) or len(dense) != len(parts_in(later, Dense)):
        raise ValueError(
            f"The delta is of {len(changes)} embeddings and {len(parts_in(later, Dense))} dense states, "
            f"but this state has {len(tables)} and {len(dense)}."
        )
    changes = [_checked(emb, change) for emb, change in zip(tables, changes, strict=True)]
    each_embeddings, each_change, each_dense = iter(tables), iter(changes), iter(dense)

    def patched(part: Any) -> Any:
        if isinstance(part, StateChange):
            return _patched(next(each_embeddings), next(each_change))
        if isinstance(part, Dense) and all(isinstance(mode, Serving) for mode in next(each_dense)._spec.modes):
            part = freeze(part)
        return part.to(tables[0].device)

    return restacked(map_nest(patched, later))


def _checked(emb: Embeddings, change: StateChange) -> StateChange:
    """Returns the change as it applies to the rows that this rank holds."""
    with failing_together(emb._spec.all_ranks, emb.device):
        _check_ranks(emb._spec, change)
        _check(emb, change)
    moved = {name: _with_whole_rows(emb, change, name) for name in _split_otherwise(emb._spec, change)}
    return dataclasses.replace(change, tables=change.tables | moved)


def _split_otherwise(spec: Spec, change: StateChange) -> list[str]:
    if not isinstance(change, ShardChange):
        return []
    return [name for name in spec.tables if change.placements.get(name, spec.placement(name)) != spec.placement(name)]


def _check_ranks(spec: Spec, change: StateChange) -> None:
    theirs = f"rank {change.rank} of {change.ranks}" if isinstance(change, ShardChange) else "whole tables"
    mine = f"rank {spec.ranks.own} of {spec.ranks.size}" if spec.ranks else "whole tables"
    if mine != theirs:
        raise ValueError(f"The delta is for {theirs}, but this state is for {mine}.")
    for name in _split_otherwise(spec, change):
        assert isinstance(change, ShardChange)
        if not spec.is_frozen or (change.placements[name], spec.placement(name)) != ("columns", "rows"):
            raise ValueError(
                f"The delta is from another plan: table {name!r} is placed {change.placements[name]!r} there."
            )


def _with_whole_rows(emb: Embeddings, change: StateChange, name: str) -> TableChange:
    """`quantize` has split by rows a table that the delta has split by columns."""
    spec, table, ranks = emb._spec, change.tables[name], emb._spec.all_ranks
    rows, dim = table.rows.to(emb.device), spec.tables[name].dim
    held = [Block(range(len(rows)), share_of(dim, rank, ranks.size)) for rank in range(ranks.size)]
    wanted = [Block(positions_in(rows, spec.span(name, rank)[0]), range(dim)) for rank in range(ranks.size)]
    weights = redistributed(table.lines[WEIGHTS], held, wanted, ranks, emb.device)
    own, chosen = spec.span(name)[0], wanted[ranks.own].rows
    numbers = rows[chosen.start : chosen.stop] - own.start
    return dataclasses.replace(table, used=len(own), rows=numbers, lines={WEIGHTS: weights})


def _check(emb: Embeddings, change: StateChange) -> None:
    spec, source = emb._spec, change.outline._spec
    if odd := spec.tables.keys() ^ source.tables.keys():
        raise ValueError(f"The delta is from another model: only one of the two has table {listed(sorted(odd))}.")
    for name in spec.tables:
        _check_description(spec, source, name, change.tables[name])
    if int(emb._counters[SEED]) != int(change.outline._counters[SEED]):
        raise ValueError("The delta is from another run: its seed is not this state's.")
    step, end = int(emb.step), int(change.outline.step)
    if step != change.since:
        cause = "One before it is missing" if step < change.since else "It has been applied, or is out of order"
        raise ValueError(f"The delta goes from step {change.since} to {end}, but the state is at step {step}. {cause}.")
    views = emb._views()
    unchecked = set(_split_otherwise(spec, change))
    for name, table in change.tables.items():
        if name in unchecked:  # whose sample has only some columns of its rows
            continue
        if not _starts_from(views[name], table, spec.tables[name].dim, _form_of(spec, source, name)):
            raise ValueError(
                f"The delta is from another run, or another branch of this one: at step {step}, its table {name!r} "
                "had other rows than this state has."
            )


def _check_description(spec: Spec, source: Spec, name: str, change: TableChange) -> None:
    mine = spec.tables[name]
    theirs = dataclasses.replace(source.tables[name], rows=mine.rows if mine.keyed else change.size)
    if spec.is_frozen and _form_of(spec, source, name) != AS_STORED:
        theirs = dataclasses.replace(theirs, dtype=mine.dtype, max_norm=None)
    has_its_optimizer = spec.is_frozen or same_mode(spec.modes[name], source.modes[name])
    if mine != theirs or not has_its_optimizer:
        raise ValueError(f"The delta is from another model: table {name!r} has another description or optimizer there.")
    least = 0 if spec.ranks else change.first_size
    if mine.keyed and not (0 <= change.used <= change.size and least <= change.size <= MAX_CAPACITY):
        raise ValueError(f"The delta is damaged: table {name!r} cannot have a capacity of {change.size}.")
    if spec.is_frozen and source.modes[name].read:
        raise ValueError(
            f"Table {name!r} has global decay, which changes every row of a frozen copy in every step. "
            "Patch a state that has its optimizer, and freeze that."
        )


def _form_of(spec: Spec, source: Spec, name: str) -> int:
    """`AS_STORED`, or the bits that `spec` has converted the table to."""
    mine, theirs = (each.group_of(name).layout.rows for each in (spec, source))
    same_norm = spec.tables[name].max_norm == source.tables[name].max_norm
    if same_norm and (mine.stored_dtype, mine.bits) == (theirs.stored_dtype, theirs.bits):
        return AS_STORED
    return mine.bits or 8 * mine.stored_dtype.itemsize


def _starts_from(views: Mapping[Kind, Tensor], change: TableChange, dim: int, form: int) -> bool:
    used = len(views[WEIGHTS])
    rows = rows_to_compare(change.sampled, dim, change.rows, change.witnesses)
    if (rows >= used).any() or int((change.rows >= used).sum()) != max(change.used - used, 0):
        return False
    kinds = {KEYS, WEIGHTS} if form in change.digests else {KEYS}
    lines = {kind: rows_at(views[kind], rows) for kind in kinds & views.keys()}
    return digest(lines) == change.digests.get(form, change.digests[KEYS_ALONE])


def _patched(emb: Embeddings, change: StateChange) -> Embeddings:
    old = emb._spec
    sizes = {
        name: dataclasses.replace(table, rows=change.tables[name].first_size) for name, table in old.tables.items()
    }
    spec = old if sizes == old.tables else old.like(sizes, old.modes)
    if spec.key_counts_at:
        emb = with_capacities_of(emb, spec, {name: change.tables[name].size for name in spec.key_counts_at})
    before = emb._occupancies()
    buffers = list(emb._buffers)
    with failing_together(spec.all_ranks, emb.device):
        tables = [layout_now(group, before).tables for group in spec.groups]
        all_writes = [[_table_write(emb, change, each, before.get(each.name)) for each in own] for own in tables]
    for group, writes in zip(spec.groups, all_writes, strict=True):

        def edit(own: Sequence[Tensor], history: History | None, writes: list[_TableWrite] = writes) -> None:
            for write in writes:
                write.apply(own, history)

        buffers[group.buffers] = access.edited(group.layout, buffers[group.buffers], edit)
    after = {name: Occupancy(each.capacity, change.tables[name].used) for name, each in before.items()}
    result = blank(spec, emb.device, buffers=tuple(buffers), occupied=after)
    copy_counters(change.outline, result)
    for name in spec.tables:
        copy_hyper(change.outline, result, name)
    return result


class _TableWrite(NamedTuple):
    table: TableLayout
    rows: Tensor
    lines: list[Tensor]  # for each buffer but the index
    keys: Tensor | None
    stored_before: int
    stored: int

    def apply(self, buffers: Sequence[Tensor], history: History | None) -> None:
        first = self.table.first_row
        vacated = first + torch.arange(self.stored, max(self.stored, self.stored_before), device=self.rows.device)
        if history is not None:
            history.keep(buffers, range(len(self.lines)), torch.cat([first + self.rows, vacated]))
        for buffer, values in zip(buffers, self.lines, strict=False):
            set_rows(buffer, first + self.rows, values)
            buffer[first + self.stored : first + self.stored_before] = 0
        if self.keys is not None:
            self._enter_keys(buffers, self.keys, history)

    def _enter_keys(self, buffers: Sequence[Tensor], keys: Tensor, history: History | None) -> None:
        first, capacity = self.table.first_row, self.table.rows
        index, only_index = buffers[INDEX], range(len(buffers) - 1, len(buffers))
        is_new = self.rows >= self.stored_before
        own = index[first : first + capacity]
        if self.stored >= self.stored_before and (is_new | (own[self.rows, 0] == keys)).all():
            rows, keys = first + self.rows[is_new], keys[is_new]
            spans = keys.new_tensor([first, capacity]).expand(len(keys), 2)
            if history is not None:
                history.keep(buffers, only_index, torch.cat([rows, head_words(spans, keys) // LINE_WORDS]))
            link(index, spans, rows, keys)
            return
        # Keys have been evicted, which happens to many at a time.
        if history is not None:
            history.keep(buffers, only_index, range(first, first + capacity))
        own[self.rows, 0] = keys
        own[self.stored :, 0] = 0
        back_ends.key_kernels(index.device).relink(own, self.stored)


def _table_write(emb: Embeddings, change: StateChange, table: TableLayout, before: Occupancy | None) -> _TableWrite:
    spec, source, name = emb._spec, change.outline._spec, table.name
    own = change.tables[name]
    rows = own.rows.to(emb.device, torch.int64)
    if len(rows) and (rows[0] < 0 or rows[-1] >= own.used or (rows.diff() <= 0).any()):
        raise ValueError(f"The delta is damaged: it names rows that table {name!r} does not have.")
    lines = dict(own.lines)
    keys = lines[KEYS][:, 0].to(emb.device, torch.int64) if before else None
    if _form_of(spec, source, name) != AS_STORED:
        form = source.group_of(name).layout.rows.for_lookup
        read = row_source(form, [lines[WEIGHTS]], hyper_row(change.outline, name), change.outline._counters)
        lines[WEIGHTS] = converted(read(slice(None)), spec, name, rows if keys is None else keys)
    kinds = [kind for kind in spec.group_of(name).kinds if kind != KEYS]
    return _TableWrite(
        table, rows, [lines[kind] for kind in kinds], keys, before.stored if before else own.used, own.used
    )
