"""Sums each row's integers times a factor for each column, modulo 2**64, in one pass. torch would widen them first."""

from __future__ import annotations

from typing import NamedTuple

import numba
import torch
from numba import int64
from torch import Tensor

from .arguments import words
from .drivers import Body
from .intrinsics import pointer, unpack
from .launch import kernel

_INTEGERS = {torch.uint8: numba.uint8, torch.int16: numba.int16, torch.int32: numba.int32, torch.int64: numba.int64}


class ProductArguments(NamedTuple):
    rows: int
    width: int
    lines: int
    factors: int
    sums: int


def sum_products(dtype: torch.dtype) -> Body:
    integer, size = _INTEGERS[dtype], dtype.itemsize

    def body(address: int) -> None:
        own = unpack(address, ProductArguments)
        factors = pointer(own.factors, int64)
        for row in range(own.rows):
            line = pointer(own.lines + row * own.width * size, integer)
            total = 0
            for column in range(own.width):
                total += int64(line[column]) * factors[column]
            pointer(own.sums, int64)[row] = total

    return body


def weighted_sums(lines: Tensor, factors: Tensor) -> Tensor:
    """`(lines * factors).sum(-1)`, for plain tensors on the CPU. The factors are int64."""
    lines, factors = lines.contiguous(), factors.expand(lines.shape[1]).contiguous()
    sums = factors.new_empty(len(lines))
    rows, width = lines.shape
    _block, address = words(ProductArguments(rows, width, lines.data_ptr(), factors.data_ptr(), sums.data_ptr()))
    kernel(sum_products, lines.dtype).serial(address)
    return sums
