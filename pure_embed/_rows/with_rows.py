"""Sets some rows of a table."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from pure_embed_kernels.call.header import MAX_IDS, FeatureSizes, header_length, write_header
from pure_embed_kernels.call.layout import FeatureLayout, Group, Pooling
from pure_embed_kernels.call.named_buffers import BufferName, RowValues, slot_name
from pure_embed_kernels.call.operands import Operands
from pure_embed_kernels.call.row_format import FROZEN
from pure_embed_kernels.keyed.admission import Admission
from pure_embed_kernels.keyed.write_rows import RowChange
from pure_embed_kernels.reference.key_index import TorchKeys
from pure_embed_kernels.sharded.errors import failing_together

from .._base.derivative_ends import as_initial_value
from .._base.errors import described, unknown
from .._base.from_arrays import as_tensor, check_tensor
from .._base.torch_modes import without_gradients
from .._history.rewind import pinned
from .._stacks.stacks import for_each_member
from .._tables.extents import layout_now
from .._tables.growth import growing
from .._tables.read_shards import is_wide, require_equal
from .._tables.spec import Spec
from .._tables.state import Embeddings, WithTables, embeddings_of, with_embeddings
from .._tables.write_rows import values_to_write, with_changes
from .rebuild import require_between_steps


def with_rows(
    emb: WithTables, table: str, ids: Tensor, weights: Tensor, *, slots: Mapping[str, Tensor] | None = None
) -> WithTables:
    """`emb` with other values in some rows, at the cost of those rows. `emb` stays as it is, and no step is counted.

    A keyed table stores the keys that it lacks, whatever its `admit`, and grows or evicts as in an update.

    Args:
        emb: Any state. Each member of a stack gets these rows, in a copy. All ranks of a sharded state pass the same
            rows, and each keeps its share.
        table: Its name.
        ids: `[n]` distinct ids. Arrays of NumPy and pandas will do, here and below.
        weights: `[n, dim]`. They are copied, and a module's are detached.
        slots: For any of the optimizer's slots, by name, the values for these rows. The others stay as they are.

    Returns:
        A state of the same kind.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 2, keyed=True)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> emb = pe.with_rows(emb, "t", torch.tensor([10**15]), torch.tensor([[1.0, 2.0]]))
        >>> pe.lookup(emb, {"f": torch.tensor([10**15])})["f"].tolist()
        [[1.0, 2.0]]
    """
    old = embeddings_of(emb)
    require_between_steps("with_rows", old)
    ids = _checked_ids(old, table, ids)

    def with_rows_in(member: Embeddings) -> Embeddings:
        given = _checked_row_values(member, table, ids, weights, slots)
        require_equal(member._spec.all_ranks, member.device, {f"the rows for table {table!r}": (ids, given)})
        local_ids, row_values = _local_share(member._spec, table, ids, given)
        with failing_together(member._spec.all_ranks, member.device):
            return growing(
                functools.partial(_with_row_values, name=table, ids=local_ids, row_values=row_values), member
            )

    return with_embeddings(emb, for_each_member(with_rows_in, old))


def _local_share(spec: Spec, name: str, ids: Tensor, row_values: RowValues) -> tuple[Tensor, RowValues]:
    """Returns the rows or keys among `ids` that this rank holds, and this rank's columns of their values."""
    rows, columns = spec.span(name)
    is_local = spec.holds(name, ids)
    local = {
        buffer_name: values[is_local]
        for buffer_name, values in row_values.items()
        if buffer_name in spec.group_of(name).buffer_names
    }
    wide = {
        buffer_name: values[:, columns.start : columns.stop]
        for buffer_name, values in local.items()
        if is_wide(spec, name, buffer_name)
    }
    return ids[is_local] - (0 if spec.tables[name].keyed else rows.start), local | wide


def _checked_ids(emb: Embeddings, name: str, given: object) -> Tensor:
    emb._spec.index(name)
    table = emb._spec.tables[name]
    ids = check_tensor(f"table {name!r}", "ids", as_tensor(given, "The ids"), device=None)
    if ids.numel() > MAX_IDS - header_length(1):
        raise ValueError(f"Table {name!r} got {ids.numel():,} ids, but one call takes under {MAX_IDS:,}. Split them.")
    ids = ids.to(emb.device, torch.int64)
    if ids.dim() != 1:
        raise ValueError(f"The ids for table {name!r} have the shape {list(ids.shape)}, not [n].")
    distinct, counts = ids.unique(return_counts=True)
    if len(distinct) < len(ids):
        raise ValueError(f"The id {int(distinct[counts > 1][0])} is given more than once for table {name!r}.")
    if table.keyed and table.padding_id is not None and (ids == table.padding_id).any():
        raise ValueError(f"The key {table.padding_id} is the padding of table {name!r}, which has no row.")
    outside = ids[(ids < 0) | (ids >= table.rows)]
    if not table.keyed and len(outside):
        raise IndexError(f"The id {int(outside[0])} is outside the range [0, {table.rows}) of table {name!r}.")
    return ids


def _checked_values(given: object, what: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    values = as_tensor(given, what)
    if not isinstance(values, Tensor) or values.is_complex() or values.shape != shape:
        raise ValueError(f"{what} must be real numbers of shape {list(shape)}, not {described(values)}.")
    return as_initial_value(values, f"The tensor for {what[0].lower()}{what[1:]}", "Detach it.").to(device, copy=True)


def _checked_row_values(
    emb: Embeddings, name: str, ids: Tensor, weights: object, slots: object
) -> dict[BufferName, Tensor]:
    """Checks the given weights and slots, and returns the values for each buffer that they change."""
    spec, group = emb._spec, emb._spec.group_of(name)
    count, dim = len(ids), spec.tables[name].dim
    rows = _checked_values(weights, f"The weights of table {name!r}", (count, dim), emb.device)
    row_values = values_to_write(spec, name, ids, rows, emb.step)
    slots = {} if slots is None else slots
    if not isinstance(slots, Mapping):
        raise TypeError(f"slots must be a dict from names of slots to tensors, not {described(slots)}.")
    is_wide_slot = dict(group.usage.slots)
    for slot, given in slots.items():
        if slot not in is_wide_slot:
            raise unknown("slot", slot, is_wide_slot, f" in table {name!r}")
        shape = (count, dim) if is_wide_slot[slot] else (count,)
        values = _checked_values(given, f"The slot {slot!r}", shape, emb.device)
        row_values[slot_name(slot)] = values if is_wide_slot[slot] else values.unsqueeze(-1)
    return row_values


@without_gradients
def _with_row_values(emb: Embeddings, name: str, ids: Tensor, row_values: Mapping[BufferName, Tensor]) -> Embeddings:
    spec, group = emb._spec, emb._spec.group_of(name)
    layout = layout_now(group, emb._occupancies())
    counters = emb._counters.clone()
    rows, admission = _admitted(emb, name, layout, ids, counters) if layout.keying else (ids, None)
    change = RowChange(layout.tables[spec.index(name).table], rows, row_values)
    return Embeddings(spec, with_changes(emb._buffers, group, [change], admission), emb._hyper, counters)


def _admitted(
    emb: Embeddings, name: str, layout: Group, keys: Tensor, counters: Tensor
) -> tuple[Tensor, Admission | None]:
    """Returns the rows that these keys will have, and the admission that stores the new keys.

    The new keys are counted in `counters`, in place.
    """
    assert layout.keying is not None
    table_index = emb._spec.index(name)
    group = dataclasses.replace(
        layout,
        features=(FeatureLayout(name, table_index.table, Pooling.NONE, padding_id=None, counter=0),),
        keying=layout.keying._replace(admit=(1.0,) * len(layout.tables)),
    )
    header = write_header([FeatureSizes(values=len(keys), offsets=0, weights=0, outputs=len(keys))])
    hyper = emb._hyper[table_index.group].clone()
    hyper[:, FROZEN] = 0
    buffers = pinned(emb._buffers[emb._spec.groups[table_index.group].buffers])
    call = Operands(group, (), buffers, emb._counters.contiguous(), hyper, torch.cat([keys.new_tensor(header), keys]))
    kernels = TorchKeys(call, bags=len(keys))
    found = kernels.find(call.counters, hyper, call.ids, call.weights, call.index)
    admission = Admission(kernels, found, None, counters, call.counters, hyper, buffers) if found.count else None
    return found.ids[len(header) :], admission
