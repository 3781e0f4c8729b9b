"""Launches the kernels that work on a keyed group's index."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.backend import Found, NewRows, Unseen
from ..call.counters import SEED
from ..call.descriptors import table_descriptors
from ..call.operands import Operands
from ..call.rows import first_rule
from ..memory import CPU, recycled, scratch
from .arguments import Block, words
from .blocks import Template, refuse
from .keys import (
    FindArguments,
    FirstArguments,
    LinkArguments,
    RelinkArguments,
    find_keys,
    link_keys,
    relink_keys,
    write_first_values,
)
from .launch import kernel, thread_count


class CpuFind:
    def __init__(self, like: Operands, bags: int) -> None:
        self.kernel = kernel(find_keys)
        self.bags = bags
        self.template = Template(like, bags, FindArguments._fields)

    def _block(self, call: Operands) -> tuple[Template, Block]:
        template = self.template
        if not template.fits(call):
            template = self.template = Template(call, self.bags, FindArguments._fields)
        return template, template.filled(call)

    def __call__(self, call: Operands, *, keep_keys: bool = False) -> Found:
        _template, block = self._block(call)
        length = block.length
        ids = recycled((length,), torch.int64, CPU)
        keys = recycled((length,), torch.int64, CPU) if keep_keys else None
        notes = scratch(3 * 8 * length)
        block.key_index = call.buffers[-1].data_ptr()
        block.out = ids.data_ptr()
        block.copy = 0 if keys is None else keys.data_ptr()
        block.unseen = notes.data_ptr()
        self.kernel(block.status, block.threads)
        if block.failed:
            refuse(call)
        if not block.distinct:
            return Found(ids, None, keys)
        columns = notes[: 3 * 8 * length].view(torch.int64).as_strided((3, block.distinct), (length, 1))
        return Found(ids, Unseen(*columns.unbind()), keys)

    def has_same_keys(self, call: Operands, earlier: Found) -> bool:
        _template, block = self._block(call)
        if earlier.keys is None or earlier.keys.numel() != block.length:
            return False
        block.only_compares = 1
        block.out = earlier.ids.data_ptr()
        block.copy = earlier.keys.data_ptr()
        self.kernel(block.status, block.threads)
        return not block.failed


class CpuKeys:
    def bind_find(self, like: Operands, bags: int) -> CpuFind:
        return CpuFind(like, bags)

    def write_first(self, call: Operands, buffers: Sequence[Tensor], new: NewRows) -> None:
        group = call.group
        own = FirstArguments(
            claimed=0,
            threads=thread_count(len(new.rows)),
            entries=len(new.rows),
            rows=new.rows.data_ptr(),
            keys=new.keys.data_ptr(),
            tables=new.tables.data_ptr(),
            descriptors=table_descriptors(group).on(CPU).data_ptr(),
            hyper=call.hyper.data_ptr(),
            hyper_count=group.hyper_count,
            seed=call.counters.data_ptr() + 8 * SEED,
        )
        _block, address = words((*own, *map(Tensor.data_ptr, buffers)))
        kernel(write_first_values, first_rule(group.rows, group.hyper_count))(address, own.threads)

    def link(self, index: Tensor, spans: Tensor, new: NewRows) -> None:
        own = LinkArguments(
            key_index=index.data_ptr(),
            spans=spans.data_ptr(),
            entries=len(new.rows),
            rows=new.rows.data_ptr(),
            keys=new.keys.data_ptr(),
            tables=new.tables.data_ptr(),
        )
        _block, address = words(own)
        kernel(link_keys)(address, threads=1)

    def relink(self, index: Tensor, stored: int) -> None:
        _block, address = words(RelinkArguments(key_index=index.data_ptr(), room=len(index), stored=stored))
        kernel(relink_keys)(address, threads=1)
