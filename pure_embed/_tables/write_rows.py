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


def new_lines(
    spec: Spec, name: str, ids: Sequence[int] | Tensor, weights: Tensor, step: Tensor
) -> dict[BufferName, Tensor]:
    """Returns the lines that change when rows are given these weights. `ids` are for an error."""
    group = spec.group_of(name)
    form = group.layout.rows
    stored = converted(weights, spec, name, ids) if form.bits else weights.to(form.stored_dtype)
    return {WEIGHTS: stored, **stamps_beside(group, stored, step)}


def stamps_beside(group: TableGroup, weights: Tensor, step: Tensor) -> dict[BufferName, Tensor]:
    """Returns the lines that go with new weights, in the dtype of each buffer. Both may have the axes of a stack."""
    # The state at this step may have been shipped already, so the change counts as one of the next.
    stamps: dict[BufferName, Tensor] = {
        kind: step + 1 for kind in (LAST_USED, LAST_CHANGED) if kind in group.buffer_names
    }
    if group.usage.read:  # or the new rows would be given the decay that was due to the old ones
        stamps[slot_name("last_step")] = stored_step(step.double()).to(group.layout.rows.compute_dtype)
    return {kind: stamp[..., None, None].expand(*step.shape, weights.shape[-2], 1) for kind, stamp in stamps.items()}


def converted(rows: Tensor, spec: Spec, name: str, ids: Sequence[int] | Tensor) -> Tensor:
    """`rows` as a table that `quantize` made stores them. `ids` are for the error."""
    form = spec.group_of(name).layout.rows
    stored = stored_as(rows, form)
    fits = (greatest_values(stored, form.bits) if form.bits else stored.abs().amax(-1)).isfinite()
    if not fits.all():
        row = int(ids[int((~fits).nonzero()[0])])
        bits = form.bits or 8 * form.stored_dtype.itemsize
        raise ValueError(f"Row {row} of table {name!r} has a NaN, or a number too large for {bits} bits.")
    return stored


def with_changes(
    buffers: Sequence[Tensor], group: TableGroup, changes: Sequence[RowChange], admission: Admission | None = None
) -> tuple[Tensor, ...]:
    """Returns a state's buffers after changes to one group, at the cost of their rows. New keys are stored first."""

    def edit(own: Sequence[Tensor], history: History | None) -> None:
        if admission is not None:
            admission.write(own, history)
        for change in changes:
            write_rows(group.layout, own, change, history)

    later = list(buffers)
    later[group.buffers] = update_buffers.edited(group.layout, later[group.buffers], edit)
    return tuple(later)
