"""Fills argument blocks: once with what follows from a call's sizes, and then in each call with its addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ..call.checks import position_count
from ..call.descriptors import descriptors_of, matrix_header
from ..call.layout import Group
from ..call.members import Members, by_member, member_stride
from ..call.operands import Operands
from ..memory import CPU
from ..reference.locate import raise_faults
from .arguments import Block, block_type, words
from .launch import Kernel, thread_count

# For each kernel of a group: those of training, of evaluation, and of the last batch of each, with some to spare.
TEMPLATES_KEPT = 8


class Sizes(NamedTuple):
    """All that differs between calls of one group, but for addresses and member strides."""

    members: Members
    ids_shape: tuple[int, ...]
    ids_strides: tuple[int, ...]
    weights_shape: tuple[int, ...]
    bags: int  # output rows, over all features
    most_threads: int


def sizes_of(call: Operands, bags: int) -> Sizes:
    return Sizes(call.members, call.ids.shape, call.ids.stride(), call.weights.shape, bags, torch.get_num_threads())


class Template:
    """A block with all that follows from a group and its `Sizes`. Each call takes a copy."""

    def __init__(self, group: Group, sizes: Sizes, own_fields: tuple[str, ...]) -> None:
        self.block: Block = block_type(own_fields, len(group.rows.buffers))()
        block = self.block
        block.members = math.prod(sizes.members)
        block.features = len(group.features)
        block.descriptors = descriptors_of(group, CPU).data_ptr()
        block.bags = sizes.bags
        block.joined_bytes = group.joined_width * group.rows.compute_dtype.itemsize
        block.hyper_count = group.hyper_count
        block.length = position_count(group, sizes.ids_shape)
        block.weights_length = sizes.weights_shape[-1]
        block.threads = thread_count(block.members * block.length)
        if group.matrix_features:
            bags, _, length = sizes.ids_shape[-3:]
            bag_stride, feature_stride, _ = sizes.ids_strides[-3:]
            self.header, block.header = words(matrix_header(group, bags, length))
            block.matrix_feature_bytes = 8 * feature_stride
            block.matrix_gap = 8 * (bag_stride - length) if bags > 1 else 0

    def filled(self, call: Operands) -> Block:
        """The caller keeps this template and the tensors of `call` for as long as it uses the block."""
        block = type(self.block).from_buffer_copy(self.block)
        block.status = ctypes.addressof(block)
        block.hyper = call.hyper.data_ptr()
        block.counters = call.counters.data_ptr()
        if call.group.matrix_features:
            block.matrix = call.ids.data_ptr()
        else:
            block.header = call.ids.data_ptr()
            block.weights = call.weights.data_ptr()
        if call.members:
            _set_member_strides(block, call)
        return block


def stride_in_bytes(tensor: Tensor, members: Members) -> int:
    return member_stride(tensor, members) * tensor.itemsize


def _set_member_strides(block: Block, call: Operands) -> None:
    block.hyper_stride = stride_in_bytes(call.hyper, call.members)
    block.counters_stride = stride_in_bytes(call.counters, call.members)
    if call.group.matrix_features:
        block.matrix_stride = stride_in_bytes(call.ids, call.members)
    else:
        block.header_stride = stride_in_bytes(call.ids, call.members)
        block.weights_stride = stride_in_bytes(call.weights, call.members)


def run_on_buffers(kernel: Kernel, block: Block, buffers: Sequence[Tensor], members: Members) -> None:
    held = [by_member(buffer, members) for buffer in buffers]
    for places, buffer in zip(block.buffers, held, strict=False):  # a kernel may take fewer than the group has
        places.address = buffer.data_ptr()
        if members:
            places.stride = stride_in_bytes(buffer, members)
    block.claimed = 0
    kernel(block.status, block.threads)


def refuse(call: Operands) -> NoReturn:
    """Kernels only say that something is wrong with the ids. The reference path finds out what."""
    ids = _packed_matrix(call) if call.group.matrix_features else call.ids
    raise_faults(call.group, ids.view(-1, ids.shape[-1]))
    names = ", ".join(repr(feature.name) for feature in call.group.features)
    raise ValueError(f"The packed ids of {names} do not fit this call: their leaves changed after `pack`.")


def _packed_matrix(call: Operands) -> Tensor:
    *members, bags, _, length = call.ids.shape
    header = call.ids.new_tensor(matrix_header(call.group, bags, length)).expand(*members, -1)
    values = [call.ids.select(-2, feature.matrix_column).flatten(-2) for feature in call.group.features]
    return torch.cat([header, *values], -1)
