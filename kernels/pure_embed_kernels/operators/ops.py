"""The operators that graphs hold. None of them writes to an input, and each takes its layout as text."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import collectives
from ..call import checks
from ..call.layout_json import parse
from ..call.operands import split
from ..call.vmap_axes import Members, member_shape
from ..define_operator import define
from ..memory.allocation import concatenated, duplicate, joined_flat
from ..memory.streams import device_constant, stream_of
from ..private_torch.operators import assert_in_graph
from . import call_sites

_CALL = "str layout, Tensor[] buffers, Tensor[] operands, Tensor counters"
_STEP = f"{_CALL}, Tensor[] grads, Tensor? where"


def _checked_members(
    text: str,
    buffers: list[Tensor],
    operands: list[Tensor],
    counters: Tensor,
    grads: list[Tensor] | None = None,
    where: Tensor | None = None,
) -> Members:
    """Checks a fake call, whose results are right only for tensors that pass, and returns its member axes."""
    layout = parse(text)
    members = member_shape(counters, buffers, operands, grads or [], [] if where is None else [where])
    for call, spans in zip(split(layout, buffers, operands, counters, members), layout.spans, strict=True):
        checks.check_operands(call)
        if grads is not None:
            checks.check_gradients(call, grads[spans.grads])
    return members


def _lookup(
    text: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, bags: list[int]
) -> list[Tensor]:
    return call_sites.lookup(parse(text), buffers, operands, counters, list(bags))


def _fake_lookup(
    text: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, bags: list[int]
) -> list[Tensor]:
    layout = parse(text)
    members = _checked_members(text, buffers, operands, counters)
    return [
        counters.new_empty(call_sites.lookup_shape(layout, index, members, bags), dtype=group.rows.compute_dtype)
        for index, group in enumerate(layout.groups[: len(bags)])  # joined activations are one tensor for all groups
    ]


lookup = define("lookup", f"{_CALL}, SymInt[] bags", _lookup, _fake_lookup)
# A rank without samples has no use for its empty result, but the other ranks wait for it to join the lookup.
torch.fx.node.has_side_effect(lookup)


def _update(
    text: str,
    buffers: list[Tensor],
    operands: list[Tensor],
    counters: Tensor,
    grads: list[Tensor],
    where: Tensor | None,
    _access: Sequence[int] = (),
) -> list[Tensor]:
    """Returns the new buffers, and last the new counters."""
    layout = parse(text)
    step = call_sites.prepare_step(layout, buffers, operands, counters, grads, where)
    copies = [duplicate(buffer, (*step.members, *buffer.shape[-2:])) for buffer in buffers]
    for prepared, spans in zip(step.updates, layout.spans, strict=True):
        prepared.write(copies[spans.buffers], None)
    return [*copies, step.counters]


def _fake_update(
    text: str,
    buffers: list[Tensor],
    operands: list[Tensor],
    counters: Tensor,
    grads: list[Tensor],
    where: Tensor | None,
    _access: Sequence[int] = (),
) -> list[Tensor]:
    members = _checked_members(text, buffers, operands, counters, grads, where)
    return [old.new_empty((*members, *old.shape[len(members) :])) for old in (*buffers, counters)]


update = define("update", _STEP, _update, _fake_update)
# What the compiler makes of `update`: `access` says what the hand-over may do with each buffer.
scheduled_update = define("scheduled_update", f"{_STEP}, int[] access", _update, _fake_update)


def _row_sums(
    text: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, grads: list[Tensor], squares: bool
) -> list[Tensor]:
    return call_sites.row_sums(parse(text), buffers, operands, counters, grads, squares)


def _fake_row_sums(
    text: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, grads: list[Tensor], squares: bool
) -> list[Tensor]:
    members = member_shape(counters, buffers, operands, grads)
    results = []
    for call in split(parse(text), buffers, operands, counters):
        rows = call.group.rows
        shape = (*members, checks.position_count(call.group, call.ids.shape))
        results.append(counters.new_empty(shape))
        results.append(counters.new_empty((*shape, 1 if squares else rows.dim), dtype=rows.compute_dtype))
    return [*results, counters.new_empty((*members, counters.shape[-1]))]


row_sums = define("row_sums", f"{_CALL}, Tensor[] grads, bool squares", _row_sums, _fake_row_sums)


@functools.lru_cache(maxsize=256)
def _header(device: torch.device, _stream: int, *numbers: int) -> Tensor:
    """Returns a header on the device. Each stream gets a copy, as it could read another's before that had arrived."""
    return device_constant(numbers, device)


def header_on(device: torch.device, numbers: Sequence[int]) -> Tensor:
    """Returns a tensor that many calls share."""
    return _header(device, stream_of(device), *numbers)


def join(header: Sequence[int], tensors: list[Tensor]) -> list[Tensor]:
    """Puts flat tensors end to end. Packed ids start with the numbers of a header, which make them int64."""
    first = tensors[0]
    if header:
        tensors = [header_on(first.device, header), *tensors]
    if first.dim() == 1:
        return [concatenated(tensors)]
    members = torch.broadcast_shapes(*(tensor.shape[:-1] for tensor in tensors))
    return [torch.cat([tensor.expand(*members, -1) for tensor in tensors], -1)]


def _fake_join(header: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
    members = torch.broadcast_shapes(*(tensor.shape[:-1] for tensor in tensors))
    length = len(header) + sum(tensor.shape[-1] for tensor in tensors)
    return [tensors[0].new_empty((*members, length), dtype=torch.int64 if header else tensors[0].dtype)]


pack = define("pack", "SymInt[] header, Tensor[] parts", join, _fake_join)


def join_flattened(header: Sequence[int], tensors: list[Tensor]) -> list[Tensor]:
    """Does `join` for one member's ids, which may have any shapes."""
    device = tensors[0].device
    pieces = [_header(device, stream_of(device), *header), *tensors]
    return [joined_flat(pieces, sum(map(Tensor.numel, pieces)), torch.int64)]


def _fake_join_flattened(header: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
    return _fake_join(header, [tensor.flatten() for tensor in tensors])


# What the compiler makes of `pack`, so that its code need not make a flat view of each feature's ids.
scheduled_pack = define("scheduled_pack", "SymInt[] header, Tensor[] parts", join_flattened, _fake_join_flattened)


def _fake_sum(tensors: Sequence[Tensor], _process_group: str) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


sum_over_ranks = define("sum_over_ranks", "Tensor[] tensors, str group", collectives.sum_over_ranks, _fake_sum)


def _first_checksum(tensors: list[Tensor], always: list[Tensor], step: Tensor) -> list[Tensor]:
    """Returns 24 bits, which float32 holds, of a checksum of `always` and, at step 0, of `tensors`."""
    checked = always, step, () if step.any() else tensors
    return [torch.full_like(step, collectives.checksum(checked) >> 8, dtype=torch.float32)]


first_checksum = define(
    "first_checksum",
    "Tensor[] tensors, Tensor[] always, Tensor step",
    _first_checksum,
    lambda _, __, step: [step.new_empty(step.shape, dtype=torch.float32)],
)


def _require(value: Tensor, conditions: Tensor, messages: list[str]) -> list[Tensor]:
    """Returns `value`, so that whatever uses that comes after the check. It raises for the first false condition."""
    for holds, message in zip(conditions.reshape(-1, len(messages)).all(0).tolist(), messages, strict=True):
        if not holds:
            raise ValueError(message)
    return [value.clone()]


require = define(
    "require", "Tensor value, Tensor conditions, str[] messages", _require, lambda value, *_: [torch.empty_like(value)]
)


_BAD_CHANCES = (
    "invalid multinomial distribution: a chance is negative, infinite or NaN, or all the chances of a row are zero."
)


def _checked_chances(chances: Tensor) -> list[Tensor]:
    """Returns a copy, so that whatever uses that comes after the check. A GPU asserts without being waited for."""
    least, greatest = chances.aminmax(dim=-1)
    assert_in_graph(((least >= 0) & (greatest > 0) & greatest.isfinite()).all(), _BAD_CHANCES)
    return [chances.clone()]


checked_chances = define(
    "checked_chances", "Tensor chances", _checked_chances, lambda chances: [torch.empty_like(chances)]
)
