"""Launches the kernels that work on a keyed group's index. None of this waits for the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from ..call.backend import Found, NewRows, Unseen
from ..call.descriptors import table_descriptors
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from ..call.rows import is_accumulator
from ..memory import refuse_capture, stream_of
from ..reference.index import TorchFind, TorchKeys
from . import tiles
from .arguments import IdArguments
from .find import find_kernel, first_values_kernel
from .keys import KEYS_A_PROGRAM, KEYS_WARPS
from .launch import Launcher


class CudaFind(TorchFind):
    def __init__(self, like: Operands, bags: int) -> None:
        self.ids = IdArguments(like, bags)
        is_matrix = bool(like.group.matrix_features)
        self.launch = Launcher(find_kernel, like.ids.device, KEYS_WARPS, BLOCK=KEYS_A_PROGRAM, IS_MATRIX=is_matrix)

    def __call__(self, call: Operands, *, keep_keys: bool = False) -> Found:
        refuse_capture(call.ids.device)
        arguments = self.ids.of(call)
        out = call.ids.new_empty((4, arguments["length"]))
        self.launch(
            tiles.divided_up(arguments["length"], KEYS_A_PROGRAM),
            **arguments,
            tables=len(call.group.tables),
            index_ptr=call.buffers[-1],
            out_ptr=out,
        )
        ids, *unseen = out.unbind()
        return Found(ids, Unseen(*unseen))


@kept_with_group
def _first_values_launcher(group: Group, device: torch.device, _stream: int) -> Launcher:
    rows = group.rows
    return Launcher(
        first_values_kernel,
        device,
        tiles.warps_for(rows.dim),
        DIM=rows.dim,
        BLOCK_DIM=tiles.block_dim(rows.dim),
        ROWS=tiles.runs_in_a_tile(rows),
        WIDE=rows.wide,
        IS_ACCUMULATOR=tuple(map(is_accumulator, rows.buffers)),
        HYPER_COUNT=group.hyper_count,
        REAL=tl.float64 if rows.compute_dtype == torch.float64 else tl.float32,
    )


class CudaKeys(TorchKeys):
    """Chains are linked by torch's sort, which gives them their one order without atomic operations."""

    def bind_find(self, like: Operands, bags: int) -> CudaFind:
        return CudaFind(like, bags)

    def write_first(self, call: Operands, buffers: Sequence[Tensor], new: NewRows) -> None:
        group, device = call.group, new.rows.device
        _first_values_launcher(group, device, stream_of(device))(
            tiles.divided_up(len(new.rows), tiles.runs_in_a_tile(group.rows)),
            rows_ptr=new.rows,
            keys_ptr=new.keys,
            table_ptr=new.tables,
            count=len(new.rows),
            tables=len(group.tables),
            tables_ptr=table_descriptors(group).on(device),
            hyper_ptr=call.hyper,
            counters_ptr=call.counters,
            buffers=tuple(buffers),
        )
