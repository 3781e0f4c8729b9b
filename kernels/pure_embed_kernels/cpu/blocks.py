"""Fills argument blocks: once with what follows from a call's sizes, and then in each call with its addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..call.checks import check_size, position_count
from ..call.descriptors import feature_descriptors, matrix_header
from ..call.members import Members, member_stride
from ..call.operands import Operands, matrix_gap
from ..memory import CPU
from ..reference.locate import raise_faults
from .arguments import Block, block_type, words
from .launch import thread_count


class Template:
    """A block with all that follows from the sizes and strides of a call. Each call takes a copy."""

    def __init__(self, like: Operands, bags: int, own_fields: tuple[str, ...]) -> None:
        check_size(like)
        group, members = like.group, like.members
        self.lengths = like.ids.numel(), like.weights.numel()
        self.block: Block = block_type(own_fields, len(group.rows.buffers))()
        self.new_block = type(self.block).from_buffer_copy
        block = self.block
        block.members = math.prod(members)
        block.features = len(group.features)
        block.descriptors = feature_descriptors(group).on(CPU).data_ptr()
        block.bags = bags
        block.joined_bytes = group.joined_width * group.rows.compute_dtype.itemsize
        block.hyper_count = group.hyper_count
        block.hyper_stride = stride_in_bytes(like.hyper, members)
        block.counters_stride = stride_in_bytes(like.counters, members)
        block.length = position_count(group, like.ids.shape)
        block.threads = thread_count(block.members * block.length)
        if group.matrix_features:
            self._describe_matrix(like)
        else:
            block.header_stride = stride_in_bytes(like.ids, members)
            block.weights_stride = stride_in_bytes(like.weights, members)
            block.weights_length = like.weights.shape[-1]

    def _describe_matrix(self, like: Operands) -> None:
        bags, _, length = like.ids.shape[-3:]
        self.header, self.block.header = words(matrix_header(like.group, bags, length))
        self.block.matrix_stride = stride_in_bytes(like.ids, like.members)
        self.block.matrix_feature_bytes = 8 * like.ids.stride(-2)
        self.block.matrix_gap = 8 * matrix_gap(like.ids)

    def fits(self, call: Operands) -> bool:
        """Given that `call` is of the kind that this was made for."""
        return bool(call.group.matrix_features) or self.lengths == (call.ids.numel(), call.weights.numel())

    def filled(self, call: Operands) -> Block:
        """The caller keeps this template and the tensors of `call` for as long as it uses the block."""
        block = self.new_block(self.block)
        block.status = ctypes.addressof(block)
        block.hyper = call.hyper.data_ptr()
        block.counters = call.counters.data_ptr()
        if call.group.matrix_features:
            block.matrix = call.ids.data_ptr()
        else:
            block.header = call.ids.data_ptr()
            block.weights = call.weights.data_ptr()
        return block


def stride_in_bytes(tensor: Tensor, members: Members) -> int:
    return member_stride(tensor, members) * tensor.itemsize


def point_at_buffers(block: Block, buffers: Sequence[Tensor]) -> None:
    """Each is contiguous, with one copy for each member or one for all."""
    all_places = block.buffers
    for index, buffer in enumerate(buffers):
        places = all_places[index]
        places.address = buffer.data_ptr()
        if buffer.dim() > 2 and math.prod(buffer.shape[:-2]) > 1:
            places.stride = buffer.nbytes // block.members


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
