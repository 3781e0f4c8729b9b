"""The memory limit: the time merely to touch a step's rows, on the same threads and kind of pages."""

from __future__ import annotations

from typing import Any

import torch
from numba import int32, int64

from pure_embed_kernels.cpu.arguments import words
from pure_embed_kernels.cpu.intrinsics import atomic_add, pointer, prefetch
from pure_embed_kernels.cpu.launch import kernel, thread_count
from pure_embed_kernels.memory.allocation import CPU, allocate

from .workloads import Workload

_TASK, _LINE, _LINES_AHEAD = 2048, 16, 128


def touch(dim: int, write: bool) -> Any:
    ahead = max(4, min(64, _LINES_AHEAD * _LINE // dim))

    def body(address: int) -> None:
        arguments, total = pointer(address, int64), 0
        table, rows, count = arguments[1], pointer(arguments[2], int64), arguments[3]
        start = atomic_add(address, _TASK)
        while start < count:
            for at in range(start, min(start + _TASK, count)):
                for column in range(0, dim, _LINE):  # one word of each cache line moves the whole line
                    prefetch(table + 4 * (rows[min(at + ahead, count - 1)] * dim + column))
                    total += pointer(table, int32)[rows[at] * dim + column]
                    if write:
                        pointer(table, int32)[rows[at] * dim + column] += 1
                if dim % _LINE:  # such a row may end in one more line
                    prefetch(table + 4 * (rows[min(at + ahead, count - 1)] * dim + dim - 1))
                    total += pointer(table, int32)[rows[at] * dim + dim - 1]
            start = atomic_add(address, _TASK)
        atomic_add(address + 32, total)

    return body


class Limit:
    """`read` reads the row of every id. `step` does that, then reads and writes each distinct row once.

    A row has the tables' mean width in float32, unless `row_bytes` is given.
    """

    def __init__(self, work: Workload, row_bytes: int | None = None) -> None:
        shape = work.shape
        self.dim = sum(shape.widths().values()) // shape.tables if row_bytes is None else row_bytes // 4
        self.table = allocate((shape.tables * shape.rows, self.dim), torch.int32, CPU).fill_(1)
        self.rows = (work.flat + shape.rows * torch.arange(shape.tables).view(-1, 1, 1)).flatten(1)
        self.distinct = [rows.unique() for rows in self.rows]

    def _touch(self, rows: torch.Tensor, write: bool) -> None:
        _block, address = words([0, self.table.data_ptr(), rows.data_ptr(), len(rows), 0])
        kernel(touch, self.dim, write).launcher(thread_count(len(rows)))(address)

    def read(self, number: int) -> None:
        self._touch(self.rows[number], False)

    def step(self, number: int) -> None:
        self.read(number)
        self._touch(self.distinct[number], True)
