"""Applies a rule to a flat buffer of dense parameters. It reads each gradient in place, and writes new buffers."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from numba import float64, int64
from torch import Tensor

from ..call.row_format import RowFormat
from .arguments import claim, words
from .drivers import Body, inline
from .intrinsics import pointer, stack_words, unpack
from .launch import kernel, thread_count
from .random_bits import row_key
from .row_ops import RowBounds, row_ops

_LEAST_ELEMENTS = 1 << 14
_ELEMENTS_PER_LOOKUP = 16  # updating this many elements costs about as much as looking up one id
_WORD = 8  # bytes
_PAIR = 2 * _WORD


class DenseArguments(NamedTuple):
    """In the block, these are followed by a pair for each tensor: its address, and the bytes between its members."""

    claimed: int
    threads: int
    members: int
    leaves: int
    starts: int  # the row where each leaf starts in the buffers, and where the last one ends
    hyper_indices: int  # for each leaf, the index of its value in each hyperparameter
    noise_key: int


_HEADER = len(DenseArguments._fields)
_THREADS = DenseArguments._fields.index("threads")


@inline
def _address(pairs: int, tensor: int, member: int) -> int:
    pair = pointer(pairs + tensor * _PAIR, int64)
    return pair[0] + member * pair[1]


def step_leaves(bounds: RowBounds, hyper_count: int) -> Body:
    ops = row_ops(bounds)
    hyper_words = 1 + hyper_count  # a rule numbers its hyperparameters from 1

    def body(address: int) -> None:
        args = unpack(address, DenseArguments)
        width, rows_at_once = ops.width(), ops.rows_at_once()
        least_rows = max(_LEAST_ELEMENTS // width, 1)
        first_hyper = ops.buffer_count()
        step_tensor = first_hyper + hyper_count
        pairs = address + _HEADER * _WORD
        starts = pointer(args.starts, int64)
        member_rows = starts[args.leaves]
        hyper = stack_words(hyper_words)
        leaf = 0
        while True:
            low, high = claim(address, args.threads, args.members * member_rows, least_rows)
            if low >= high:
                break
            while low < high:
                member = low // member_rows
                first = low - member * member_rows
                if first < starts[leaf]:
                    leaf = 0
                while starts[leaf + 1] <= first:
                    leaf += 1
                stop = min(first + high - low, starts[leaf + 1])

                for number in range(hyper_count):
                    index = pointer(args.hyper_indices, int64)[leaf * hyper_count + number]
                    values = pointer(_address(pairs, first_hyper + number, member), float64)
                    pointer(hyper, float64)[1 + number] = values[index]
                step = pointer(_address(pairs, step_tensor, member), int64)[0]
                uniforms = ops.new_uniforms()
                ops.write_rule_uniforms(uniforms, hyper, step + 1)
                key = row_key(args.noise_key, step)
                grad = _address(pairs, step_tensor + 1 + leaf, member) - starts[leaf] * ops.row_bytes()
                old = ops.addresses(pairs, member)
                new = ops.addresses(pairs + (step_tensor + 1 + args.leaves) * _PAIR, member)

                rest = stop - (stop - first) % rows_at_once
                for row in range(first, rest, rows_at_once):
                    ops.step_dense_rows(old, new, row, row * width, uniforms, grad, key)
                if rows_at_once > 1:
                    for row in range(rest, stop):
                        ops.step_dense_row(old, new, row, row, uniforms, grad, key)
                low += stop - first

    return body


class DenseLaunch:
    """Launches the rule.

    A call takes the old buffers, the hyperparameters, the step, the gradients and the new buffers, all contiguous.
    """

    def __init__(
        self,
        rows: RowFormat,
        grad_dtype: torch.dtype,
        *,
        members: int,
        member_strides: Sequence[int],
        leaf_rows: Sequence[int],
        hyper_indices: Sequence[Sequence[int]],
        noise_key: int,
    ) -> None:
        self.kernel = kernel(step_leaves, len(hyper_indices[0]), rows=rows, grad_dtype=grad_dtype)
        self.work = members * sum(leaf_rows) * rows.dim // _ELEMENTS_PER_LOOKUP
        self.starts, starts_address = words([0, *itertools.accumulate(leaf_rows)])
        self.hyper_indices, indices_address = words([index for indices in hyper_indices for index in indices])
        header = DenseArguments(
            claimed=0,
            threads=1,
            members=members,
            leaves=len(leaf_rows),
            starts=starts_address,
            hyper_indices=indices_address,
            noise_key=noise_key,
        )
        self.template = array("q", header)
        for stride in member_strides:
            self.template.extend((0, stride))  # each call puts in the address
        self.address_words = range(_HEADER, len(self.template), 2)

    def new_block(self) -> array[int]:
        """Returns a block of arguments that lacks only the tensors' addresses."""
        block = self.template[:]
        block[_THREADS] = thread_count(self.work)
        return block

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        block = self.new_block()
        block[_HEADER::2] = array("q", list(map(Tensor.data_ptr, tensors)))
        self.kernel.launcher(block[_THREADS])(block.buffer_info()[0])
