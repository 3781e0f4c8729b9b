"""Launches a lookup."""

from __future__ import annotations

import math

from torch import Tensor

from ..call.members import member_stride
from ..call.operands import Operands
from ..memory import refuse_capture
from . import tiles
from .arguments import IdArguments
from .launchers import UNIFORMS_A_PROGRAM, Launchers


class CudaLookup:
    """With `winners`, it stores the position of each maximum in place of the rows."""

    def __init__(self, launchers: Launchers, like: Operands, bags: int, winners: bool = False) -> None:
        group = like.group
        self.launchers = launchers
        self.ids = IdArguments(like, bags)
        self.bags = bags
        self.winners = winners
        self.members = math.prod(like.members)
        self.buffers = len(group.rows.for_lookup.buffers)
        self.stacked = tuple(member_stride(buffer, like.members) > 0 for buffer in like.buffers[: self.buffers])
        self.rows_in_flight = tiles.lookup_rows(group)
        self.no_uniforms = like.ids.new_empty(0, dtype=group.rows.compute_dtype)

    def __call__(self, call: Operands, out: Tensor) -> None:
        refuse_capture(self.launchers.device)
        if not self.bags:
            return
        group = call.group
        ids = self.ids.of(call)
        tile = tiles.bag_tile(self.rows_in_flight, ids["length"] // self.bags)
        # A program takes features one after another, so where they have few bags it gets few.
        bags_a_program = min(tile.bags, tiles.divided_up(self.bags, len(group.features)))
        pool = self.launchers.pool(
            tile=tile,
            stacked=self.stacked,
            weighted=ids["weights_length"] > 0,
            winners=self.winners,
        )
        pool(
            self.members * tiles.divided_up(self.bags, bags_a_program),
            **ids,
            bags_a_program=bags_a_program,
            buffers=tuple(call.buffers[: self.buffers]),
            guests=tuple(call.guests[: self.buffers]),
            guest_count=len(call.guests[0]) if call.guests else 0,
            total_rows=group.total_rows,
            uniforms_ptr=self._uniforms(call) if group.rows.read else self.no_uniforms,
            tables=len(group.tables),
            out_ptr=out,
        )

    def _uniforms(self, call: Operands) -> Tensor:
        assert call.group.rows.read is not None
        tables = len(call.group.tables)
        uniforms = self.no_uniforms.new_empty(self.members * tables * len(call.group.rows.read.prelude.outputs))
        self.launchers.uniforms_for_reading()(
            tiles.divided_up(self.members * tables, UNIFORMS_A_PROGRAM) if len(uniforms) else 0,
            hyper_ptr=call.hyper,
            hyper_stride=member_stride(call.hyper, call.members),
            counters_ptr=call.counters,
            counters_stride=member_stride(call.counters, call.members),
            uniforms_ptr=uniforms,
            members=self.members,
            tables=tables,
        )
        return uniforms
