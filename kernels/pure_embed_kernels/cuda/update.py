"""The host's side of an update on a GPU.

An update launches `keys_kernel`, torch's sort and `runs_kernel`. Once it may write to the buffers, it launches
`apply_kernel`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..call.descriptors import table_descriptors
from ..call.operands import Operands, bags_in, end_to_end
from ..call.row_format import RowFormat
from ..call.undo_log import History, UndoLog, log_starts
from ..call.vmap_axes import by_member, member_stride
from ..memory.streams import device_constant, stream_of
from . import tiles
from .apply_rule import apply_launcher
from .gradients import KEYS_A_BLOCK
from .launch import Arguments, Launcher
from .log_counts import Tally, ring_of
from .lookup import CudaLookup
from .read_ids import ForEachLength, IdArguments
from .runs import SORTED_A_PROGRAM, runs_launcher
from .sort_keys import KEYS_A_PROGRAM, keys_launcher, scales_launcher

_ALIGNMENT = 16
_MOST_KEYS = 2**31 - 2**20  # kernels count sorted keys in 32 bits, and look a tile ahead
# Enough to fill an H100 eight times over. More would mostly find no run left, where ids repeat.
_MOST_APPLY_PROGRAMS = 1 << 15
# torch's allocator gives a loop's gradients the same few addresses again and again.
_GRADIENT_TABLES_KEPT = 8


class WorkingMemory(NamedTuple):
    """The arrays within an update's one allocation, as sizes, offsets or addresses in bytes."""

    # By position.
    grad_at: int
    table_at: int
    bag_at: int
    weight_at: int
    # By bag.
    bag_scale: int
    # In sorted order.
    sorted_grad: int
    sorted_scale: int
    # By run.
    run_row: int
    run_span: int
    block_sums: int
    uniforms: int


def working_memory(like: Operands, length: int, bags: int, sorts: int) -> tuple[WorkingMemory, int]:
    """Returns the offset of each array, and the size of the whole allocation."""
    group = like.group
    members = math.prod(like.members)
    real_bytes = group.rows.compute_dtype.itemsize
    key_count = sorts * length
    runs = sorts * min(length, group.total_rows)
    weighted = like.weights.numel() > 0
    assert group.rows.rule is not None
    sizes = WorkingMemory(
        grad_at=8 * key_count,
        table_at=4 * key_count,
        bag_at=4 * key_count if group.divides or group.has_max else 0,
        weight_at=real_bytes * key_count if weighted else 0,
        bag_scale=real_bytes * sorts * bags if group.divides else 0,
        sorted_grad=8 * key_count,
        sorted_scale=real_bytes * key_count if weighted or group.divides else 0,
        run_row=8 * runs,
        run_span=8 * runs,
        block_sums=real_bytes * group.rows.dim * (members * length // KEYS_A_BLOCK.value),
        uniforms=real_bytes * members * len(group.tables) * len(group.rows.rule.prelude.outputs),
    )
    offsets = []
    end = 0
    for size in sizes:
        offsets.append(end)
        end += size + -size % _ALIGNMENT
    return WorkingMemory(*offsets), end


class _GradientLocator:
    """Tells kernels where each feature's gradient lies, as an offset from one of them, so that none is copied."""

    def __init__(self, like: Operands, grads: Sequence[Tensor], alignment: int) -> None:
        group = like.group
        unit = alignment * group.rows.compute_dtype.itemsize
        self.step = (group.joined_width or group.rows.dim) // alignment
        if group.joined_width:
            self.rows = [grads[0].shape[-2]] * len(group.features)
            adjoining = tuple(feature.joined_column // alignment for feature in group.features)
        else:
            self.rows = [grad.shape[-2] for grad in grads]
            adjoining = tuple(self.step * row for row in itertools.accumulate(self.rows[:-1], initial=0))
        self.base = next((index for index, rows in enumerate(self.rows) if rows), 0)
        self.table = functools.lru_cache(_GRADIENT_TABLES_KEPT)(
            functools.partial(_gradient_table, self.rows, unit, like.ids.device)
        )
        self.table_of_one_tensor = device_constant(list(zip(adjoining, self.rows, strict=True)), like.ids.device)
        self.members = like.members
        whole = end_to_end(grads, like.members) if like.members else grads[0]
        self.is_one_tensor = len(grads) == 1 and whole is grads[0]
        self.member_stride = member_stride(whole, like.members) // alignment

    def located(self, grads: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the tensor that offsets count from, and each feature's offset and number of rows."""
        if self.is_one_tensor:
            return grads[0], self.table_of_one_tensor
        if not self.members:
            base = grads[self.base]
            table = self.table(*map(base.data_ptr().__rsub__, map(Tensor.data_ptr, grads)))
            if table is not None:
                return base, table
        return end_to_end(grads, self.members), self.table_of_one_tensor


def _gradient_table(rows: list[int], unit: int, device: torch.device, *distances: int) -> Tensor | None:
    """Returns each gradient's offset and number of rows, or None if an offset is not a whole number of units."""
    distances = tuple(map(operator.mul, distances, map(bool, rows)))  # an empty gradient has no address
    if math.gcd(unit, *distances) != unit:
        return None
    return device_constant(list(zip(map(unit.__rfloordiv__, distances), rows, strict=True)), device)


class Launches:
    """The launches of an update whose ids have a certain length."""

    def __init__(self, like: Operands, source: IdArguments, *, bags: int, gradients: _GradientLocator) -> None:
        group, members, device = like.group, like.members, like.ids.device
        shares_ids = not members or max(len(like.ids), len(like.weights)) <= 1
        sorts = 1 if shares_ids else math.prod(members)
        copies = math.prod(members) if shares_ids else 1
        key_count = sorts * source.length
        if max(key_count, sorts * bags) > _MOST_KEYS:
            raise ValueError(
                f"The members of this stack have {key_count:,} ids and offsets for table {group.tables[0].name!r} "
                f"and those like it, but an update on CUDA takes at most {_MOST_KEYS:,}, and as many bags."
            )
        key_dtype = torch.int32 if sorts * group.total_rows < 2**31 else torch.int64
        self.new_keys = functools.partial(torch.empty, key_count, dtype=key_dtype, device=device)
        self.offsets, size = working_memory(like, source.length, bags, sorts)
        self.new_memory = functools.partial(torch.empty, size, dtype=torch.uint8, device=device)
        source.fixed.update(
            sorts=sorts,
            copies=copies,
            tables=len(group.tables),
            tables_ptr=table_descriptors(group).on(device),
            total_rows=group.total_rows,
            hyper_stride=member_stride(like.hyper, members),
            counters_stride=member_stride(like.counters, members),
            new_counters_stride=like.counters.shape[-1],
            grad_step=gradients.step,
            grads_stride=gradients.member_stride,
            where_ptr=like.ids.new_empty(0),  # any pointer stands in for none
            where_stride=0,
            winners=0,
            index=0,
        )

        context = group, device, stream_of(device)
        weighted = source.is_weighted
        keys = keys_launcher(*context, key_dtype=key_dtype, weighted=weighted)
        self.before_sort = [(keys, sorts * tiles.divided_up(source.length, KEYS_A_PROGRAM))]
        if group.divides and bags:
            tile = tiles.bag_tile(KEYS_A_PROGRAM, source.length // bags)
            self.before_sort.append((scales_launcher(*context, tile=tile), sorts * tiles.divided_up(bags, tile.bags)))
        self.runs = runs_launcher(*context, key_dtype=key_dtype, weighted=weighted)
        self.runs_programs = copies * tiles.divided_up(key_count, SORTED_A_PROGRAM)
        self.apply = functools.cache(
            functools.partial(apply_launcher, *context, weighted=weighted, stacked=bool(members))
        )
        most_runs = sorts * min(source.length, group.total_rows)
        self.apply_programs = copies * min(
            tiles.divided_up(most_runs, tiles.runs_in_a_tile(group.rows)), _MOST_APPLY_PROGRAMS
        )
        self.log_capacity = copies * most_runs
        self.log_starts = log_starts(group.rows, self.log_capacity)


class CudaUpdater:
    """Checks and sorts the ids of calls like `like`, and returns a `CudaUpdate` that can then apply the rule."""

    def __init__(self, like: Operands, grads: Sequence[Tensor]) -> None:
        self.group = like.group
        self.members = like.members
        self.device = like.ids.device
        self.ring = ring_of(self.device)
        self.bags = bags_in(like.group, grads)
        self.gradients = _GradientLocator(like, grads, tiles.activation_alignment(like.group))
        self.by_length = ForEachLength(
            like, self.bags, functools.partial(Launches, bags=self.bags, gradients=self.gradients)
        )
        self.find_winners: dict[bool, CudaLookup] = {}  # by whether there are temporary rows

    def __call__(
        self,
        grads: Sequence[Tensor],
        where: Tensor | None,
        new_counters: Tensor,
        *tensors: Tensor,
        reading: Operands | None = None,
    ) -> CudaUpdate:
        arguments, launches = self.by_length(*tensors)
        tally = Tally(self.ring)
        base, grad_table = self.gradients.located(grads)
        memory = launches.new_memory()
        arguments.update(
            zip(WorkingMemory._fields, map(memory.data_ptr().__add__, launches.offsets), strict=True),
            new_counters_ptr=new_counters,
            grads_ptr=base,
            grad_table_ptr=grad_table,
            keys_ptr=launches.new_keys(),
            tally_ptr=tally.numbers,
            host_count=tally.address,
            host_count_tag=tally.tag,
        )
        if where is not None:
            where = by_member(where, self.members)
            arguments.update(where_ptr=where, where_stride=member_stride(where, self.members))
        winners = None
        if self.group.has_max:
            winners = self._winners(reading or Operands.of(self.group, self.members, *tensors), arguments)
        for launch, programs in launches.before_sort:
            launch(programs, arguments)
        arguments["keys_ptr"], arguments["order_ptr"] = arguments["keys_ptr"].sort(stable=True)
        launches.runs(launches.runs_programs, arguments, base)
        return CudaUpdate(self, launches, arguments, tally, where is not None, held=(memory, grads, winners))

    def _winners(self, reading: Operands, arguments: Arguments) -> Tensor:
        has_temporary_rows = bool(reading.temporary_rows)
        if has_temporary_rows not in self.find_winners:
            self.find_winners[has_temporary_rows] = CudaLookup(reading, self.bags, winners=True)
        winners = reading.ids.new_empty((math.prod(reading.members), self.bags, self.group.rows.dim), dtype=torch.int32)
        self.find_winners[has_temporary_rows](winners, *reading.tensors)
        arguments["winners"] = winners.data_ptr()
        return winners


class CudaUpdate:
    """One group's update, once it is sorted. `held` keeps alive the tensors that `arguments` names only by address."""

    def __init__(
        self,
        updater: CudaUpdater,
        launches: Launches,
        arguments: Arguments,
        tally: Tally,
        has_where: bool,
        held: object,
    ) -> None:
        self.updater = updater
        self.launches = launches
        self.arguments = arguments
        self.tally = tally
        self.has_where = has_where
        self.held = held

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        updater, launches, arguments = self.updater, self.launches, self.arguments
        if updater.group.is_translated:
            *buffers, index = buffers
            arguments["index"] = index.data_ptr()
        address = 0
        logs: tuple[int, ...] = ()
        if history is not None:
            # Only the device knows how many rows it will log.
            log = UndoLog(updater.group.rows, launches.log_capacity, updater.device, history.allocate)
            log.late_count = self.tally
            history.add(log)
            address = log.block.data_ptr()
            logs = tuple(map(address.__add__, launches.log_starts))
        arguments.update(buffers=tuple(buffers), log_rows=address, logs=logs)
        apply: Launcher = launches.apply(summary=None, has_where=self.has_where, has_log=history is not None)
        apply(launches.apply_programs, arguments, arguments["grads_ptr"], *buffers)

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        assert summary.rule is not None and not summary.rule.prelude.outputs  # the uniforms are the rule's
        self.arguments.update(buffers=(sums,), log_rows=rows.data_ptr(), logs=())
        apply: Launcher = self.launches.apply(summary=summary, has_where=self.has_where, has_log=False)
        apply(self.launches.apply_programs, self.arguments, self.arguments["grads_ptr"], sums)
