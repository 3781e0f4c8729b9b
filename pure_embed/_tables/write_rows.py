"""Sets rows of a state between steps."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pure_embed_kernels.call.named_buffers import LAST_CHANGED, LAST_USED, WEIGHTS, BufferName, slot_name
from pure_embed_kernels.call.undo_log import History
from pure_embed_kernels.keyed.admission import Admission
from pure_embed_kernels.keyed.write_rows import RowChange, write_rows
from pure_embed_kernels.reference.quantized import greatest_values, stored_as
from pure_embed_kernels.rules.steps import stored_step

from .._history import update_buffers
from .spec import Spec, TableGroup


def values_to_write(
    spec: Spec, name: str, ids: Sequence[int] | Tensor, weights: Tensor, step: Tensor
) -> dict[BufferName, Tensor]:
    """Returns what to write to each buffer when rows are given these weights. `ids` name the rows in an error."""
    group = spec.group_of(name)
    row_format = group.layout.rows
    stored = in_quantized_format(weights, spec, name, ids) if row_format.bits else weights.to(row_format.stored_dtype)
    return {WEIGHTS: stored, **stamps_beside(group, stored, step)}


def stamps_beside(group: TableGroup, weights: Tensor, step: Tensor) -> dict[BufferName, Tensor]:
    """Returns the stamps that go with new weights, in each buffer's dtype. Both may have the axes of a stack."""
    # A delta up to this step may have been sent already, so the change counts as one of the next step.
    stamps: dict[BufferName, Tensor] = {
        buffer_name: step + 1 for buffer_name in (LAST_USED, LAST_CHANGED) if buffer_name in group.buffer_names
    }
    if group.usage.read:  # or the new rows would be given the decay that was due to the old ones
        stamps[slot_name("last_step")] = stored_step(step.double()).to(group.layout.rows.compute_dtype)
    return {
        buffer_name: stamp[..., None, None].expand(*step.shape, weights.shape[-2], 1)
        for buffer_name, stamp in stamps.items()
    }


def in_quantized_format(rows: Tensor, spec: Spec, name: str, ids: Sequence[int] | Tensor) -> Tensor:
    """Returns `rows` in the format of a table that `quantize` made. `ids` name the rows in an error."""
    row_format = spec.group_of(name).layout.rows
    stored = stored_as(rows, row_format)
    fits = (greatest_values(stored, row_format.bits) if row_format.bits else stored.abs().amax(-1)).isfinite()
    if not fits.all():
        row = int(ids[int((~fits).nonzero()[0])])
        bits = row_format.bits or 8 * row_format.stored_dtype.itemsize
        raise ValueError(f"Row {row} of table {name!r} has a NaN, or a number too large for {bits} bits.")
    return stored


def with_changes(
    buffers: Sequence[Tensor], group: TableGroup, changes: Sequence[RowChange], admission: Admission | None = None
) -> tuple[Tensor, ...]:
    """Returns a state's buffers after changes to one group, at the cost of their rows. New keys are stored first."""

    def edit(group_buffers: Sequence[Tensor], history: History | None) -> None:
        if admission is not None:
            admission.write(group_buffers, history)
        for change in changes:
            write_rows(group.layout, group_buffers, change, history)

    later = list(buffers)
    later[group.buffers] = update_buffers.edited(group.layout, later[group.buffers], edit)
    return tuple(later)
