"""What compiled graphs call in place of our operators.

They bypass the dispatcher, whose references to a buffer would hide whether anything else shares it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels import collectives
from pure_embed_kernels.call.layout_json import parse
from pure_embed_kernels.operators import call_sites, dense, ops, sparse_rows
from pure_embed_kernels.reference.key_index import find, find_for_members
from pure_embed_kernels.reference.read_rows import gather, gather_rows

from .._history import update_buffers
from .._history.rewind import bring_back, pin, pinned
from .._history.snapshot import Snapshot, path_to_root
from .._history.undo_store import holding


def _read_buffers(read: Callable[..., list[Tensor]], buffers: Sequence[Tensor]) -> list[Tensor]:
    """Reads buffers that an earlier update of the graph may have taken, then returns the memory to the newest state."""
    if Snapshot not in map(type, buffers):
        return read(pinned(buffers))
    return holding(buffers, _read_snapshots, read, buffers)


def _read_snapshots(read: Callable[..., list[Tensor]], buffers: Sequence[Tensor]) -> list[Tensor]:
    owners = [path_to_root(buffer).root for buffer in buffers]
    result = read(pinned(buffers))
    for owner in owners:
        bring_back(owner)
    return result


def direct_lookup(
    text: str, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: list[int]
) -> list[Tensor]:
    if Snapshot not in map(type, buffers):
        return call_sites.lookup(parse(text), list(map(pin, buffers)), operands, counters, bags)
    return _read_buffers(lambda pins: call_sites.lookup(parse(text), pins, operands, counters, bags), buffers)


def direct_update(text: str, *arguments: Any) -> list[Tensor]:
    return update_buffers.update(parse(text), *arguments)


def direct_row_sums(
    text: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    squares: bool,
) -> list[Tensor]:
    return _read_buffers(
        lambda pins: call_sites.row_sums(parse(text), pins, operands, counters, grads, squares), buffers
    )


def direct_gather(buffer: Tensor, index: Tensor) -> list[Tensor]:
    return _read_buffers(lambda pins: gather_rows(pins[0], index), [buffer])


def direct_find(index: Tensor, spans: Tensor, keys: Tensor) -> list[Tensor]:
    return _read_buffers(lambda pins: find_for_members(pins[0], spans, keys), [index])


STAND_INS: dict[object, Callable[..., object]] = {
    ops.lookup: direct_lookup,
    ops.scheduled_update: direct_update,
    ops.row_sums: direct_row_sums,
    ops.sum_over_ranks: collectives.sum_over_ranks,
    ops.pack: ops.join,
    dense.step: dense.run_step,
    gather: direct_gather,
    find: direct_find,
    sparse_rows.leaders: sparse_rows.find_leaders,
    sparse_rows.locate: sparse_rows.locate_on_cpu,
}


def name_in_torch_ops(stand_in: Callable[..., object]) -> str:
    return f"torch.ops.pure_embed.stand_in_{stand_in.__name__}"


# Inductor's generated code, also that from its disk cache, can reach these functions only through `torch.ops`.
vars(torch.ops.pure_embed).update(
    {f"stand_in_{function.__name__}": function for function in (*STAND_INS.values(), ops.join_flattened)}
)
