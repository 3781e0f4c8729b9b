"""Launches an update: the keys, torch's sort and the runs, and then, once the buffers are at hand, the rule."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.backend import Edit
from ..call.descriptors import table_descriptors
from ..call.members import by_member, member_stride
from ..call.operands import Operands, bags_in, end_to_end
from ..call.rows import RowFormat
from ..call.undo import LateCount, UndoLog
from ..memory import device_constant, refuse_capture, scratch
from . import tiles
from .arguments import Arguments, IdArguments, working_memory
from .keys import KEYS_A_PROGRAM
from .launchers import Launchers
from .pooling import CudaLookup
from .runs import SORTED_A_PROGRAM
from .tally import Tally

_MOST_PLACES = 2**31 - 2**20  # kernels count sorted keys in 32 bits, and look a tile ahead
# Enough to fill an H100 eight times over. More would mostly find no run left, where ids repeat.
_MOST_APPLY_PROGRAMS = 1 << 15
# torch's allocator gives a loop's gradients the same few addresses again and again.
_GRADIENT_TABLES_KEPT = 8


class _GradientPlaces:
    """Tells kernels where each feature's gradient lies, as an offset from one of them. So none is copied."""

    def __init__(self, like: Operands, grads: Sequence[Tensor], alignment: int) -> None:
        group = like.group
        self.alignment = alignment
        self.unit = alignment * group.rows.compute_dtype.itemsize
        self.step = (group.joined_width or group.rows.dim) // alignment
        if group.joined_width:
            self.rows = [grads[0].shape[-2]] * len(group.features)
            self.adjoining = tuple(feature.joined_column // alignment for feature in group.features)
        else:
            self.rows = [grad.shape[-2] for grad in grads]
            self.adjoining = tuple(self.step * row for row in itertools.accumulate(self.rows[:-1], initial=0))
        self.base = next((index for index, rows in enumerate(self.rows) if rows), 0)  # an empty one has no address
        self.table = functools.lru_cache(_GRADIENT_TABLES_KEPT)(functools.partial(_table, self.rows, like.ids.device))
        self.table_of_one_tensor = functools.cache(functools.partial(self.table, self.adjoining, 0, 1))

    def located(self, call: Operands, grads: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The tensor that offsets count from, and each feature's offset and number of rows."""
        if len(grads) > 1 and not call.members:
            addresses = tuple(map(Tensor.data_ptr, grads))
            table = self.table(addresses, addresses[self.base], self.unit)
            if table is not None:
                return grads[self.base], table
        whole = grads[0] if len(grads) == 1 and not call.members else end_to_end(grads, call.members)
        table = self.table_of_one_tensor()
        assert table is not None
        return whole, table


def _table(rows: list[int], device: torch.device, starts: tuple[int, ...], base: int, unit: int) -> Tensor | None:
    """None if some gradient is not a whole number of units from the base."""
    distances = [start - base if count else 0 for start, count in zip(starts, rows, strict=True)]
    if any(distance % unit for distance in distances):
        return None
    return device_constant([(distance // unit, count) for distance, count in zip(distances, rows, strict=True)], device)


class CudaUpdater:
    """Bound to a kind of call."""

    def __init__(self, launchers: Launchers, like: Operands, grads: Sequence[Tensor]) -> None:
        group, members = like.group, like.members
        self.launchers = launchers
        self.bags = bags_in(group, grads)
        self.ids = IdArguments(like, self.bags)
        self.gradients = _GradientPlaces(like, grads, launchers.alignment)
        self.find_winners = None
        if group.has_max:
            reading = like.reading or like
            own = launchers if reading.group is group else Launchers(reading.group, launchers.device)
            self.find_winners = CudaLookup(own, reading, self.bags, winners=True)
        self.members = math.prod(members)
        shares_ids = not members or max(len(like.ids), len(like.weights)) <= 1
        self.sorts = 1 if shares_ids else self.members
        self.copies = self.members if shares_ids else 1
        self.key_dtype = torch.int32 if self.sorts * group.total_rows < 2**31 else torch.int64
        self.runs_in_a_tile = tiles.runs_in_a_tile(group.rows)
        self.memory_layout = (-1, -1), *working_memory(like, 0, self.bags, self.sorts)
        self.fixed: Arguments = {
            "sorts": self.sorts,
            "copies": self.copies,
            "tables": len(group.tables),
            "tables_ptr": table_descriptors(group).on(launchers.device),
            "total_rows": group.total_rows,
            "hyper_stride": member_stride(like.hyper, members),
            "counters_stride": member_stride(like.counters, members),
            "new_counters_stride": like.counters.shape[-1],
            "grad_step": self.gradients.step,
            "index": 0,
        }

    def __call__(
        self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> CudaUpdate:
        device = self.launchers.device
        refuse_capture(device)
        arguments = self.ids.of(call)
        places = self.sorts * arguments["length"]
        if max(places, self.sorts * self.bags) > _MOST_PLACES:
            raise ValueError(
                f"The members of this stack have {places:,} ids and offsets for table {call.group.tables[0].name!r} "
                f"and those like it, but an update on CUDA takes at most {_MOST_PLACES:,}, and as many bags."
            )
        tally = Tally(device)
        base, grad_table = self.gradients.located(call, grads)
        memory = self._add_working_memory(call, arguments)
        winners = self._winners(call)
        arguments.update(
            self.fixed,
            hyper_ptr=call.hyper,
            counters_ptr=call.counters,
            new_counters_ptr=new_counters,
            grads_ptr=base,
            grads_stride=member_stride(base, call.members) // self.launchers.alignment,
            grad_table_ptr=grad_table,
            keys_ptr=torch.empty(places, dtype=self.key_dtype, device=device),
            tally_ptr=tally.numbers,
            winners=0 if winners is None else winners.data_ptr(),
        )
        self._find_runs(call, arguments)
        return CudaUpdate(self, call, arguments, where, tally, held=(memory, grads, winners))

    def _add_working_memory(self, call: Operands, arguments: Arguments) -> Tensor:
        lengths, offsets, size = self.memory_layout
        if lengths != (arguments["length"], arguments["weights_length"]):
            offsets, size = working_memory(call, arguments["length"], self.bags, self.sorts)
            self.memory_layout = (arguments["length"], arguments["weights_length"]), offsets, size
        memory = scratch(size, self.launchers.device)
        arguments.update(zip(offsets._fields, map(memory.data_ptr().__add__, offsets), strict=True))
        return memory

    def _winners(self, call: Operands) -> Tensor | None:
        if self.find_winners is None:
            return None
        winners = call.ids.new_empty((self.members, self.bags, call.group.rows.dim), dtype=torch.int32)
        self.find_winners(call.reading or call, winners)
        return winners

    def _find_runs(self, call: Operands, arguments: Arguments) -> None:
        launchers = self.launchers
        length = arguments["length"]
        weighted = arguments["weights_length"] > 0
        keys = launchers.keys(key_dtype=self.key_dtype, weighted=weighted)
        keys(self.sorts * tiles.divided_up(length, KEYS_A_PROGRAM), **arguments)
        if call.group.divides and self.bags:
            tile = tiles.bag_tile(KEYS_A_PROGRAM, length // self.bags)
            launchers.scales(tile=tile)(self.sorts * tiles.divided_up(self.bags, tile.bags), **arguments)
        arguments["keys_ptr"], arguments["order_ptr"] = arguments["keys_ptr"].sort(stable=True)
        runs = launchers.runs(key_dtype=self.key_dtype, weighted=weighted)
        runs(self.copies * tiles.divided_up(self.sorts * length, SORTED_A_PROGRAM), **arguments)


class CudaUpdate:
    """One group's update. `held` has the tensors that `arguments` names only by address."""

    edit: Edit | None = None
    logs_rows_once = False

    def __init__(
        self, bound: CudaUpdater, call: Operands, arguments: Arguments, where: Tensor | None, tally: Tally, held: object
    ) -> None:
        self.bound = bound
        self.arguments = arguments
        self.held = held
        self.is_stacked = bool(call.members)
        self.has_where = where is not None
        self.lines = call.group.rows.lines
        self.most_runs = bound.sorts * min(arguments["length"], call.group.total_rows)
        self.capacity = bound.copies * self.most_runs
        self.late_count: LateCount | None = tally
        where = tally.numbers if where is None else by_member(where, call.members)  # any pointer stands in for none
        arguments["where_ptr"] = where
        arguments["where_stride"] = member_stride(where, call.members) if self.has_where else 0
        arguments["notice"] = tally.address
        arguments["notice_tag"] = tally.tag

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        if self.bound.launchers.group.is_translated:
            *buffers, index = buffers
            self.arguments["index"] = index.data_ptr()
        if log is None:
            self._run(None, buffers, log_rows=0, logs=())
            return
        address = log.block.data_ptr()
        self._run(None, buffers, log_rows=address, logs=tuple(map(address.__add__, log.starts)))

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        assert summary.rule is not None and not summary.rule.prelude.outputs  # the uniforms are the rule's
        self._run(summary, [sums], log_rows=rows.data_ptr(), logs=())

    def _run(self, summary: RowFormat | None, buffers: Sequence[Tensor], log_rows: int, logs: tuple[int, ...]) -> None:
        bound = self.bound
        apply = bound.launchers.apply(
            summary=summary,
            weighted=self.arguments["weights_length"] > 0,
            stacked=self.is_stacked,
            has_where=self.has_where,
            has_log=bool(logs),
        )
        programs = min(tiles.divided_up(self.most_runs, bound.runs_in_a_tile), _MOST_APPLY_PROGRAMS)
        apply(bound.copies * programs, **self.arguments, buffers=tuple(buffers), log_rows=log_rows, logs=logs)
