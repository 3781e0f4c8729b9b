"""Lookup and update for one group and one member, in ordinary differentiable torch operations."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import noise
from ..call.counters import BAD_IDS, BAD_OFFSETS, SEED, STEP, WORST_ID
from ..call.descriptors import FIRST_ROW, MAX, MEAN, POOLING, SQRTN, TABLE, describe
from ..call.key_index import FIRST_TEMPORARY
from ..call.layout import Group
from ..call.operands import Fetched, Operands
from ..call.row_format import FROZEN, summary
from ..private_torch.transforms import is_tracked
from ..rules.program import Program
from .locate import Located
from .primitives import run_body, run_prelude
from .quantized import dequantize
from .read_rows import gather, gather_with_sparse_gradient, takes_sparse_gradients


def _per_position(values: Sequence[int], located: Located) -> Tensor:
    return torch.tensor(values, device=located.feature.device).index_select(0, located.feature)


def _described(group: Group, column: int, located: Located) -> Tensor:
    return _per_position([describe(group, feature)[column] for feature in group.features], located)


def _across(index: Tensor, like: Tensor) -> Tensor:
    return index if like.dim() == 1 else index.unsqueeze(-1).expand(-1, like.shape[1])


def _at(tensor: Tensor, index: Tensor) -> Tensor:
    """Returns `tensor[index]`. Inductor's CPU code generator fails on the derivative of that, but not of `gather`."""
    return tensor.gather(0, _across(index, tensor))


def _take(tensor: Tensor, index: Tensor) -> Tensor:
    """Returns `tensor[index]`, with zeros for index -1."""
    if not tensor.shape[0]:  # it stays in the graph, so that a rank without rows takes part in a backward pass
        tensor = torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])
    return torch.where((index >= 0).view(-1, *[1] * (tensor.dim() - 1)), _at(tensor, index.clamp(min=0)), 0)


def stored(call: Operands, number: int, located: Located) -> Tensor:
    """Returns each position's row of buffer `number`. On this path there is a temporary row for every position."""
    buffer = call.buffers[number]
    if isinstance(call, Fetched):
        return buffer
    if not is_tracked([buffer]):
        (rows,) = gather(buffer.detach() if buffer.requires_grad else buffer, located.row)
    elif takes_sparse_gradients(buffer):
        rows = gather_with_sparse_gradient(buffer, located.row)
    else:
        rows = _take(buffer, located.row)
    if not call.temporary_rows:
        return rows
    return torch.where((located.row == FIRST_TEMPORARY).unsqueeze(-1), call.temporary_rows[number], rows)


def _sum_by(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Sums the `values` that share an index, leaving out index -1. It uses float64, so that long sums do not drift."""
    exact = values.double()
    sums = exact.new_zeros(size + 1, *values.shape[1:]).scatter_add(0, _across(index + 1, exact), exact)
    return sums[1:].to(values.dtype)


def _run(
    program: Program, call: Operands, located: Located, inputs: dict[str, Tensor], is_used: Tensor | None = None
) -> list[Tensor]:
    """Runs `program` on the row at each position. Where a result is not used, not even a slope of NaN goes back."""

    def guarded(values: Tensor) -> Tensor:
        return values if is_used is None else torch.where(is_used.unsqueeze(-1), values, values.detach())

    dtype, table = call.group.rows.compute_dtype, _described(call.group, TABLE, located)
    by_table = run_prelude(program, call.hyper, call.counters[STEP] + 1)
    uniforms = [guarded(_at(uniform.to(dtype), table).unsqueeze(-1)) for uniform in by_table]
    rows = [guarded(stored(call, number, located).to(dtype)) for number in range(len(call.group.rows.learned))]
    return run_body(
        program, uniforms, rows, {name: guarded(values) for name, values in inputs.items()}, call.group.column_shard
    )


def _read(call: Operands, located: Located) -> Tensor:
    rows = call.group.rows
    if rows.bits:
        return dequantize(stored(call, 0, located), rows.bits)
    if rows.read is None:
        return stored(call, 0, located).to(rows.compute_dtype)
    return _run(rows.read, call, located, {})[0]


def _scales(call: Operands, located: Located, bags: int) -> Tensor:
    """Returns what each id's row is multiplied by in its bag's sum, `[positions, 1]`."""
    usable = (located.bag >= 0).to(call.group.rows.compute_dtype)
    weights = usable
    if call.weights.shape[0]:
        weights = torch.where(located.weight >= 0, _take(call.weights, located.weight), usable)
    if not call.group.divides:
        return weights.unsqueeze(-1)
    length = _take(_sum_by(located.bag, usable, bags), located.bag).clamp(min=1)
    pooling = _described(call.group, POOLING, located)
    divisor = torch.where(pooling == MEAN, length, torch.where(pooling == SQRTN, length.sqrt(), 1))
    return (weights / divisor).unsqueeze(-1)


def _counted(call: Operands, located: Located, rows: Tensor, bags: int) -> Tensor:
    """Returns `[positions, dim]`, false where max pooling passes over an element. The first maximum, or NaN, wins."""
    index = (located.bag + 1).unsqueeze(-1).expand_as(rows)
    rows, length = rows.detach(), rows.shape[0]
    peak = rows.new_full((bags + 1, rows.shape[1]), -torch.inf).scatter_reduce(0, index, rows, "amax").gather(0, index)
    position = torch.arange(length, device=rows.device).unsqueeze(-1)
    candidate = torch.where((rows == peak) | rows.isnan(), position, length)
    first = index.new_full((bags + 1, rows.shape[1]), length).scatter_reduce(0, index, candidate, "amin")
    return (position == first.gather(0, index)) | (_described(call.group, POOLING, located) != MAX).unsqueeze(-1)


def lookup(call: Operands, located: Located, bags: int) -> Tensor:
    rows = _read(call, located)
    if call.group.has_max:
        rows = torch.where(_counted(call, located, rows, bags), rows, 0)
    return _sum_by(located.bag, rows * _scales(call, located, bags), bags)


def position_grads(call: Operands, located: Located, grads: Sequence[Tensor]) -> Tensor:
    """Returns the gradient of the row at each position, `[positions, dim]`."""
    grad = torch.cat(list(grads))
    spread = _take(grad, located.bag) * _scales(call, located, grad.shape[0])
    if call.group.has_max:
        return torch.where(_counted(call, located, _read(call, located), grad.shape[0]), spread, 0)
    return spread


def new_rows(
    call: Operands, located: Located, grad: Tensor, count: Tensor, is_used: Tensor | None = None
) -> list[Tensor]:
    """Returns, for each buffer, what the rule makes of the row at each position."""
    group, step, inputs = call.group, call.counters[STEP] + 1, {"grad": grad, "count": count}
    assert group.rows.rule is not None
    if group.rows.rule.uses("noise"):
        tables = [group.tables[feature.table] for feature in group.features]
        key = noise.table_key(call.counters[SEED], step, _per_position([table.salt for table in tables], located))
        ids = located.row + _per_position([table.first_id - table.first_row for table in tables], located)
        first = group.column_shard.first_column if group.column_shard else 0
        columns = range(first, first + group.rows.dim)
        inputs["noise"] = noise.row_noise(key, call.ids if group.keying else ids, columns, grad.dtype)
    stamps = [step.view(1, 1)] * (len(group.rows.buffers) - len(group.rows.learned))
    return _run(group.rows.rule, call, located, inputs, is_used) + stamps


def _trains(call: Operands, located: Located) -> Tensor:
    return _at(call.hyper[:, FROZEN] == 0, _described(call.group, TABLE, located))


def leaders_by_sorting(identities: Tensor) -> Tensor:
    """Returns each position's *leader*, which is the first one with its identity, or -1 if that is negative."""
    in_order, order = identities.sort(stable=True)
    first = order[torch.searchsorted(in_order, identities.contiguous())]
    return torch.where(identities >= 0, first, -1)


def written_rows(call: Operands, located: Located, where: Tensor | None) -> Tensor:
    """Returns each position's row if an update writes that, and else -1."""
    is_written = (located.row >= 0) & _trains(call, located) & (True if where is None else where)
    return torch.where(is_written, located.row, -1)


def is_leader(leader: Tensor) -> Tensor:
    return leader == torch.arange(leader.shape[0], device=leader.device)


def updated_rows(call: Operands, located: Located, leader: Tensor, grads: Sequence[Tensor]) -> list[Tensor]:
    """Returns, for each buffer, a row for each position. At a leader it is that row after the update."""
    spread, length = position_grads(call, located, grads), leader.shape[0]
    count = _sum_by(leader, torch.ones_like(spread[:, :1]), length).clamp(min=1)
    return new_rows(call, located, _sum_by(leader, spread, length), count, is_leader(leader))


def update(call: Operands, located: Located, grads: Sequence[Tensor], where: Tensor | None) -> list[Tensor]:
    rows = written_rows(call, located, where)
    leader = leaders_by_sorting(rows)
    results, length = updated_rows(call, located, leader, grads), leader.shape[0]
    first = rows.new_full((call.buffers[0].shape[0] + 1,), length).scatter(0, rows + 1, leader)
    touched, origin = (first[1:] < length).unsqueeze(-1), first[1:].clamp(max=length - 1)
    return [
        torch.where(touched, _at(new.expand(length, old.shape[-1]).to(old.dtype), origin), old)
        for new, old in zip(results, call.buffers, strict=True)
    ]


def row_sums(call: Operands, located: Located, grads: Sequence[Tensor], squares: bool) -> list[Tensor]:
    """Returns one group's ids and sums, as `operators.call_sites.row_sums` describes them."""
    group = call.group
    table = _described(group, TABLE, located)
    identity = located.row
    if group.keying:  # a key that is not stored has no row
        identity = table * table.shape[0] + torch.searchsorted(call.ids.sort().values, call.ids)
    leader = leaders_by_sorting(torch.where((located.bag >= 0) & _trains(call, located), identity, -1))
    length = leader.shape[0]
    spread = position_grads(call, located, grads)
    count = _sum_by(leader, torch.ones_like(spread[:, :1]), length)
    inputs = {"grad": _sum_by(leader, spread, length), "count": count.clamp(min=1)}
    rule = summary(group.rows, squares).rule
    assert rule is not None
    if group.keying:
        ids = torch.arange(length, device=leader.device)
    else:
        ids = located.row - _described(group, FIRST_ROW, located)
    return [torch.where(count[:, 0] > 0, ids, -1), *run_body(rule, [], [spread], inputs)]


def count_faults(group: Group, counters: Tensor, all_faults: Sequence[Tensor]) -> Tensor:
    """Returns `counters` with the `[features, FAULTS_WIDTH]` faults of each rank's call counted."""
    starts = torch.tensor([feature.counter for feature in group.features], device=counters.device)
    for faults in all_faults:
        for column in (BAD_IDS, BAD_OFFSETS):
            counters = counters.scatter_add(0, starts + column, faults[:, column])
        counters = counters.scatter_reduce(0, starts + WORST_ID, faults[:, WORST_ID], "amax")
    return counters
