"""A kernel for checksums, which sums each row's integers times a factor for each column, modulo 2**64.

It takes one pass, whereas torch would first widen the integers to int64.
"""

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
    values: int
    factors: int
    sums: int


def sum_products(dtype: torch.dtype) -> Body:
    integer, size = _INTEGERS[dtype], dtype.itemsize

    def body(address: int) -> None:
        args = unpack(address, ProductArguments)
        factors = pointer(args.factors, int64)
        for row in range(args.rows):
            row_values = pointer(args.values + row * args.width * size, integer)
            total = 0
            for column in range(args.width):
                total += int64(row_values[column]) * factors[column]
            pointer(args.sums, int64)[row] = total

    return body


def weighted_sums(values: Tensor, factors: Tensor) -> Tensor:
    """Returns `(values * factors).sum(-1)`, for plain tensors on the CPU. The factors are int64."""
    values, factors = values.contiguous(), factors.expand(values.shape[1]).contiguous()
    sums = factors.new_empty(len(values))
    rows, width = values.shape
    _block, address = words(ProductArguments(rows, width, values.data_ptr(), factors.data_ptr(), sums.data_ptr()))
    kernel(sum_products, values.dtype).serial(address)
    return sums
