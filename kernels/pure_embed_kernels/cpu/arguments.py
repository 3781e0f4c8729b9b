"""How kernels get their arguments and share out their work.

A kernel takes the address of one *block* of int64 words: a `Status`, a `Call`, the arguments that only this kernel
takes, and then the address and the stride of each buffer. Python fills the block by name as a ctypes structure, and the
kernel reads it by name as the named tuples that the structure was made from. Whatever follows from a call's sizes is
filled in once, in a `Template`.
"""

from __future__ import annotations

import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from numba import int64
from torch import Tensor

from ..call.checks import check_size, position_count
from ..call.descriptors import feature_descriptors, matrix_header
from ..call.operands import Operands, matrix_gap
from ..call.vmap_axes import Members, member_stride
from ..memory.allocation import CPU
from ..reference.locate import raise_faults
from .drivers import inline
from .intrinsics import atomic_add, pointer, unpack
from .launch import Launch, thread_count

Block: TypeAlias = Any  # an instance of a `structure_of`, whose fields no type checker can know


class Status(NamedTuple):
    """The words that threads change atomically."""

    claimed: int  # the units of work that threads have taken
    claimed_by_rule: int  # an update's rule needs a separate count, because it reuses the block of its sort
    failed: int
    distinct: int  # the number of distinct rows
    hot: int  # the most keys that one row has in whole blocks
    phases: int  # how many launches the sort needs, if it has cut a table into pieces


CLAIMED, CLAIMED_BY_RULE, FAILED, DISTINCT, HOT, PHASES = range(len(Status._fields))


class Call(NamedTuple):
    """The arguments that all kernels share. A tensor is an address, and its stride is in bytes between members."""

    status: int  # the address of the block
    threads: int
    members: int
    features: int
    descriptors: int
    bags: int  # output rows, over all features
    joined_bytes: int  # of a row of joined activations, or 0
    hyper_stride: int
    hyper_count: int
    header: int  # packed ids, or the header alone if there is a matrix
    header_stride: int
    length: int  # the number of positions
    is_matrix: int
    matrix_stride: int
    matrix_feature_bytes: int  # from one feature to the next
    matrix_gap: int  # bytes from the end of a feature's bag to the start of its next one
    weights_stride: int
    weights_length: int
    counters_stride: int
    temporary_count: int  # a bound on the numbers of temporary rows, or 0 unless the ids are translated
    # These change from call to call, and so may the first of the kernel's arguments, which follow them.
    counters: int
    hyper: int
    ids: int
    weights: int


# In a block's `buffers`, addresses and strides alternate.
ADDRESSES, STRIDES = slice(0, None, 2), slice(1, None, 2)
_CALL_AT = 8 * len(Status._fields)
_STATUS = Call._fields.index("status")
_HEADER = Call._fields.index("header")
_IS_MATRIX = Call._fields.index("is_matrix")
_IDS = Call._fields.index("ids")
_ARGUMENTS_AT = _CALL_AT + 8 * len(Call._fields)


@functools.cache
def structure_of(fields: tuple[str, ...], tensors: range, buffer_words: int, grads: int = 0) -> type[ctypes.Structure]:
    """Returns the class of a block with these words, and then arrays named `buffers` and `each_grad`.

    The words in `tensors` change from call to call. They are one array of that name, which one assignment fills.
    """
    typed_fields: list[tuple[str, type]] = [(name, ctypes.c_int64) for name in fields]
    typed_fields[tensors.start : tensors.stop] = [("tensors", ctypes.c_int64 * len(tensors))]
    typed_fields.append(("buffers", ctypes.c_int64 * buffer_words))
    typed_fields.append(("each_grad", ctypes.c_int64 * grads))
    # Without a `__dict__`, setting a misspelt field raises.
    return type("Block", (ctypes.Structure,), {"_fields_": typed_fields, "__slots__": ()})


address_of = Tensor.data_ptr


def words(numbers: Sequence[int]) -> tuple[array[int], int]:
    """Returns `numbers` as an array of int64, and its address, which is valid only while the array lives."""
    block = array("q", numbers)
    return block, block.buffer_info()[0]


class Template:
    """A block with all that follows from the sizes and strides of a call. Each call takes a copy.

    The caller keeps the template, and the tensors whose addresses it puts in, for as long as it uses the copy.
    """

    launch: Launch  # set by the code that binds a kernel to this template

    def __init__(
        self, like: Operands, bags: int, kernel_fields: tuple[str, ...], kernel_tensors: int, grads: int = 0
    ) -> None:
        """The first `kernel_tensors` of `kernel_fields` are addresses that change from call to call."""
        check_size(like)
        group, members = like.group, like.members
        self.is_packed = not group.matrix_features
        self.shapes = like.ids.shape, like.weights.shape
        fields = *Status._fields, *Call._fields, *kernel_fields
        tensors = range(fields.index("counters"), fields.index("weights") + 1 + kernel_tensors)
        buffer_count = len(group.rows.buffers) + len(like.temporary_rows)
        structure = structure_of(fields, tensors, buffer_words=2 * buffer_count, grads=grads)
        self.block: Block = structure()
        self.new_block: Callable[[], Block] = functools.partial(structure.from_buffer_copy, self.block)
        block = self.block
        block.members = math.prod(members)
        block.features = len(group.features)
        self.descriptors = feature_descriptors(group).on(CPU)
        block.descriptors = self.descriptors.data_ptr()
        block.bags = bags
        block.joined_bytes = group.joined_width * group.rows.compute_dtype.itemsize
        block.hyper_count = group.hyper_count
        block.hyper_stride = stride_in_bytes(like.hyper, members)
        block.counters_stride = stride_in_bytes(like.counters, members)
        block.length = position_count(group, like.ids.shape)
        block.threads = thread_count(block.members * block.length)
        block.temporary_count = block.members * block.length if group.is_translated else 0
        if group.matrix_features:
            self._describe_matrix(like)
        else:
            block.header_stride = stride_in_bytes(like.ids, members)
            block.weights_stride = stride_in_bytes(like.weights, members)
            block.weights_length = like.weights.shape[-1]

    def fits(self, call: Operands) -> bool:
        """Returns whether this template serves `call`, which may differ from `like` only in its number of ids."""
        return not self.is_packed or self.shapes == (call.ids.shape, call.weights.shape)

    def _describe_matrix(self, like: Operands) -> None:
        bags, _, length = like.ids.shape[-3:]
        self.header, self.block.header = words(matrix_header(like.group, bags, length))
        self.block.is_matrix = True
        self.block.matrix_stride = stride_in_bytes(like.ids, like.members)
        self.block.matrix_feature_bytes = 8 * like.ids.stride(-2)
        self.block.matrix_gap = 8 * matrix_gap(like.ids)


def stride_in_bytes(tensor: Tensor, members: Members) -> int:
    return member_stride(tensor, members) * tensor.itemsize


def refuse(call: Operands) -> NoReturn:
    """Raises the error for bad ids. Kernels only report that something is wrong, so the reference path finds what."""
    ids = _packed_matrix(call) if call.group.matrix_features else call.ids
    raise_faults(call.group, ids.view(-1, ids.shape[-1]))
    names = ", ".join(repr(feature.name) for feature in call.group.features)
    raise ValueError(f"The packed ids of {names} do not fit this call: their leaves changed after `pack`.")


def _packed_matrix(call: Operands) -> Tensor:
    *members, bags, _, length = call.ids.shape
    header = call.ids.new_tensor(matrix_header(call.group, bags, length)).expand(*members, -1)
    values = [call.ids.select(-2, feature.matrix_column).flatten(-2) for feature in call.group.features]
    return torch.cat([header, *values], -1)


@inline
def call_at(address: int) -> Call:
    """Returns a block's `Call`. Every thread first completes the block in the same way, which spares Python that."""
    call_words = pointer(address + _CALL_AT, int64)
    call_words[_STATUS] = address
    if not call_words[_IS_MATRIX]:
        call_words[_HEADER] = call_words[_IDS]
    return unpack(address + _CALL_AT, Call)


@inline
def arguments_at(address: int) -> int:
    return address + _ARGUMENTS_AT


@inline
def buffers_after(call: Call, args: tuple[int, ...]) -> int:
    """Returns where the buffers' addresses lie in the block, given the kernel's arguments that precede them."""
    return arguments_at(call.status) + 8 * len(args)


@inline
def fail(call: Call) -> None:
    pointer(call.status, int64)[FAILED] = 1


@inline
def claim(counter: int, claimants: int, total: int, least: int) -> tuple[int, int]:
    """Returns this thread's next range of `total` units of work, which is empty once none is left.

    Early ranges are long, which keeps a table in one core's cache. Late ones are short, so threads end together.
    """
    size = total if claimants == 1 else max(least, (total - atomic_add(counter, 0)) // (2 * claimants))
    low = atomic_add(counter, size)
    return low, min(low + size, total)
