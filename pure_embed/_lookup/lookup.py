"""Defines `lookup`, which reads and pools rows, and sends each call down the quickest path that can serve it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, overload

import torch
from torch import Tensor

from pure_embed_kernels.call.header import header_length
from pure_embed_kernels.call.key_index import UnseenKeys
from pure_embed_kernels.memory.allocation import concatenated
from pure_embed_kernels.operators import call_sites, ops
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.tensors import TensorGuard
from pure_embed_kernels.private_torch.transforms import is_in_forward_mode

from .._base.errors import release_frames
from .._base.tracing import is_exporting
from .._history import under_vmap
from .._history.rewind import as_a_reader, bring_all_back, for_torch, pin, pinned
from .._history.snapshot import Snapshot
from .._ids.containers import Ids, Packed
from .._ids.pack import named_ids, names_of, pack_entries, pack_for_one_call, plan_key_of_tables
from .._ids.packed_tensors import output_shapes
from .._tables.apply_schedules import scheduled
from .._tables.call_plan import plan_for_entries
from .._tables.state import Embeddings, HasTables, Taped, tables_of
from . import export
from .activation_gradients import joined_shape
from .dispatch import CallPath, OperatorCall, cached_call, opaque_call

UnseenRows: TypeAlias = Literal["first", "zeros"]
_UNSEEN_KEYS = {"first": UnseenKeys.FIRST_VALUES, "zeros": UnseenKeys.ZEROS}


@overload
def lookup(
    emb: HasTables,
    ids: Ids,
    *,
    dtype: torch.dtype | None = None,
    unseen: UnseenRows = "first",
    joined: Literal[False] = False,
) -> dict[str, Tensor]: ...
@overload
def lookup(
    emb: HasTables, ids: Ids, *, dtype: torch.dtype | None = None, unseen: UnseenRows = "first", joined: Literal[True]
) -> Tensor: ...
@overload
def lookup(
    emb: HasTables, ids: Ids, *, dtype: torch.dtype | None = None, unseen: UnseenRows = "first", joined: bool
) -> dict[str, Tensor] | Tensor: ...
def lookup(
    emb: HasTables, ids: Ids, *, dtype: torch.dtype | None = None, unseen: UnseenRows = "first", joined: bool = False
) -> dict[str, Tensor] | Tensor:
    """The pooled rows of each feature in `ids`. An empty bag gives zeros.

    Args:
        emb: The `Embeddings` or `TrainState` to read.
        ids: For any of the features, a `[bags]` or `[bags, length]` tensor or a `Jagged`. Or `Columns`, a TorchRec
            `KeyedJaggedTensor`, or what `pack` made of any of these.
        dtype: Of the result. By default float32, or float64 for such a table.
        unseen: The row of a key that a keyed table has not stored: the "first" value that it would train from, or
            "zeros". Either counts towards the length of its bag.
        joined: Return one tensor, with the features side by side on the last axis in the order of `ids`.

    Returns:
        For each feature `[bags, dim]` or, with no pooling, the shape of its ids and then `dim`.

    Example:
        >>> weights = {"t": torch.tensor([[1.0], [10.0]])}
        >>> emb = pe.init({"t": pe.Table(2, 1)}, {"f": pe.Feature("t")}, pe.sgd(), weights=weights)
        >>> pe.lookup(emb, {"f": torch.tensor([[0, 1], [1, 1]])})["f"].tolist()
        [[11.0], [20.0]]
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"A lookup's dtype must be a floating-point one, not {dtype!r}.")
    if unseen not in ("first", "zeros"):
        raise ValueError(f"A lookup's unseen must be 'first' or 'zeros', not {unseen!r}.")
    if type(emb) is not Embeddings:
        emb = tables_of(emb)
        if isinstance(emb, Taped):
            taped = emb._tape.lookup(ids, unseen, joined)
            return (
                _cast(dtype, taped)
                if isinstance(taped, Tensor)
                else {name: _cast(dtype, rows) for name, rows in taped.items()}
            )
    if is_exporting():
        export.require_whole(emb._key)
        if not isinstance(ids, Packed) and export.can_look_up(emb, by_name := named_ids(emb, ids)):
            named = {name: _cast(dtype, rows) for name, rows in export.lookup(emb, by_name).items()}
            return torch.cat(list(named.values()), -1) if joined else named
    if not is_compiling() and not joined and type(ids) is dict and len(ids) == 1:
        ((name, given),) = ids.items()
        if type(given) is Tensor:
            return {name: _cast(dtype, rows_of_feature(emb, name, given, unseen))}
    packed = pack_for_one_call(emb, ids)
    emb = scheduled(emb, updating=False)
    if joined:
        rows = _joined_activations(emb, packed, unseen)
        return rows if dtype is None else rows.to(dtype)
    activations = _activations(emb, packed, unseen)
    if dtype is not None:
        activations = [rows.to(dtype) for rows in activations]
    return dict(zip(names_of(packed._form), activations, strict=True))


def rows_of_table(emb: Embeddings, table: str, ids: Tensor, unseen: UnseenRows = "first") -> Tensor:
    """Returns a row for each of some flat ids, also for the padding id. In a plain table, `NO_ROW` gives zeros."""
    packed = pack_entries(emb, plan_key_of_tables(emb._key, (table,)), [ids])
    return _activations(scheduled(emb, updating=False), packed, unseen)[0]


def _cast(dtype: torch.dtype | None, rows: Tensor) -> Tensor:
    return rows if dtype is None else rows.to(dtype)


def rows_of_feature(emb: Embeddings, name: str, ids: Tensor, unseen: UnseenRows) -> Tensor:
    """Looks up one feature eagerly. A module does so for each embedding, so one guard covers packing and call."""
    emb = scheduled(emb, updating=False)
    plan = plan_for_entries(emb._spec, (name,))
    purpose = _RepeatedLookup, unseen
    for kept in plan.kept.get(purpose, ()):
        if kept.fits(emb, ids):
            return kept.run(emb, ids)
    packed = pack_entries(emb, plan.key, [ids])
    call = cached_call(_Lookup, (False, unseen), emb, packed)
    (rows,) = call.by_entry(call.run(emb, packed))
    if call.site is not None and not emb._spec.is_frozen:
        plan.keep(purpose, _RepeatedLookup(call, call.site, emb, ids, packed))
    return rows


@opaque_call
def _activations(emb: Embeddings, ids: Packed, unseen: UnseenRows) -> list[Tensor]:
    call = cached_call(_Lookup, (False, unseen), emb, ids)
    return call.by_entry(call.run(emb, ids))


@opaque_call
def _joined_activations(emb: Embeddings, ids: Packed, unseen: UnseenRows) -> Tensor:
    call = cached_call(_Lookup, (True, unseen), emb, ids)
    outputs = call.run(emb, ids)
    if not call.layout.joined_width:
        return torch.cat(call.by_entry(outputs), -1)
    return outputs[0] if len(call.joined_shape) == 2 else outputs[0].view(call.joined_shape)


class _Lookup(OperatorCall):
    def __init__(self, options: tuple[bool, UnseenRows], emb: Embeddings, ids: Packed) -> None:
        joined, unseen = options
        super().__init__(emb, ids, (), updating=False, joined=joined, unseen_keys=_UNSEEN_KEYS[unseen])
        self.is_served = emb._spec.is_frozen and self.runs_kernels
        self.site: call_sites.LookupSite | None = None
        self.joined_shape = joined_shape(self.plan, ids) if joined else ()
        if self.layout.joined_width:
            self.bags = [math.prod(self.joined_shape[:-1])]
            return
        self.output_shapes = output_shapes(self.plan, ids)
        self.sizes = [[math.prod(self.output_shapes[i]) for i in group_plan.entries] for group_plan in self.plan.groups]
        self.bags = [sum(group_sizes) for group_sizes in self.sizes]

    def run(self, emb: Embeddings, ids: Packed) -> list[Tensor]:
        """Returns the outputs of the operator."""
        if not self.is_served:
            return self._run(emb, ids)
        return as_a_reader(self._leaves(emb), lambda: self._run(emb, ids))

    def _leaves(self, emb: Embeddings) -> list[Tensor]:
        """Returns all buffers of the call's groups, also the slots that it does not read."""
        return [leaf for group_plan in self.plan.groups for leaf in emb._buffers[group_plan.group.buffers]]

    def _run(self, emb: Embeddings, ids: Packed) -> list[Tensor]:
        if not self.bags:
            return []
        buffers, operands = self.buffers(emb._buffers), self.operands(emb, ids)
        if self.path is CallPath.UNWRAPPED:
            under_vmap.bring_stack_back(buffers, self._leaves(emb))
            if outputs := under_vmap.lookup(self.layout, buffers, operands, emb._counters, self.bags):
                return outputs
        if not self.runs_kernels:
            return self._run_in_torch(for_torch(buffers), operands, emb._counters)
        if Snapshot in map(type, buffers):
            bring_all_back(self._leaves(emb))
        try:
            return self._run_kernels(pinned(buffers), operands, emb._counters)
        except BaseException as error:
            release_frames(error)
            raise

    def _run_in_torch(self, buffers: list[Tensor], operands: list[Tensor], counters: Tensor) -> list[Tensor]:
        for spans, is_read in zip(self.layout.spans, self.reads_hyper, strict=True):
            if not is_read:
                operands[spans.operands.start] = operands[spans.operands.start].detach()
        if self.path is CallPath.REFERENCE:
            return self.reference.lookup(self.layout, buffers, operands, counters, self.bags)
        return ops.lookup(self.invocation.text, buffers, operands, counters, self.bags)

    def _run_kernels(self, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor) -> list[Tensor]:
        if not self.is_kept:
            return call_sites.lookup(self.layout, buffers, operands, counters, self.bags)
        site = self.site
        if site is None or not site.is_current():
            site = self.site = call_sites.lookup_site(self.layout, buffers, operands, counters, self.bags)
        return site.run(*operands, *buffers, counters)

    def by_entry(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        shapes = self.output_shapes
        activations = {}
        for group_plan, output, sizes in zip(self.plan.groups, outputs, self.sizes, strict=True):
            pieces = output.split_with_sizes(sizes) if len(sizes) > 1 else [output]
            for i, piece in zip(group_plan.entries, pieces, strict=True):
                activations[i] = piece if len(shapes[i]) == 1 else piece.view(*shapes[i], piece.shape[-1])
        return [activations[i] for i in range(len(shapes))]


class _RepeatedLookup:
    """Repeats a lookup of one feature, for ids and leaves like those that `call` has just had."""

    def __init__(
        self, call: _Lookup, site: call_sites.LookupSite, emb: Embeddings, ids: Tensor, packed: Packed
    ) -> None:
        self.site = site
        self.buffers = call.buffers
        (self.group,) = call.plan.group_indices
        self.guard = TensorGuard((ids, emb._hyper[self.group], emb._counters, *self.buffers(emb._buffers))).check
        self.header = packed._ids[0][: header_length(1)].clone()
        (self.no_weights,) = packed._weights
        self.is_flat = ids.dim() == 1
        self.shape = *call.output_shapes[0], *call.plan.dims

    def fits(self, emb: Embeddings, ids: Tensor) -> bool:
        is_alike = self.guard(ids, emb._hyper[self.group], emb._counters, *self.buffers(emb._buffers))
        return is_alike and self.site.is_current() and not is_in_forward_mode()

    def run(self, emb: Embeddings, ids: Tensor) -> Tensor:
        packed = concatenated([self.header, ids if self.is_flat else ids.flatten()])
        hyper = emb._hyper[self.group]
        try:
            (rows,) = self.site.run(
                hyper, packed, self.no_weights, *map(pin, self.buffers(emb._buffers)), emb._counters
            )
        except BaseException as error:
            release_frames(error)
            raise
        return rows if len(self.shape) == 2 else rows.view(self.shape)
