"""Decodes packed ids into rows and bags in one pass, where torch takes some forty operations."""

from __future__ import annotations

from ctypes import byref
from typing import NamedTuple

import torch
from numba import int64
from torch import Tensor

from ..call.header import HEADER_WIDTH, OUTPUTS, VALUES, WEIGHTS, header_length
from ..call.key_index import FIRST_TEMPORARY
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from ..memory.allocation import CPU
from . import read_ids
from .arguments import Template, address_of, arguments_at, call_at
from .drivers import Body
from .intrinsics import pointer, unpack
from .launch import kernel


class LocateArguments(NamedTuple):
    """The addresses of the results, which are the first four fields of `reference.locate.Located`."""

    row: int
    bag: int
    feature: int
    weight: int


def locate_ids(is_keyed: bool) -> Body:
    def body(address: int) -> None:
        call, args = call_at(address), unpack(arguments_at(address), LocateArguments)
        rows, bags = pointer(args.row, int64), pointer(args.bag, int64)
        features, weights = pointer(args.feature, int64), pointer(args.weight, int64)
        for position in range(call.length):
            rows[position] = bags[position] = weights[position] = -1
            features[position] = 0
        if not read_ids.headers_fit(call):
            return
        for index in range(call.features):
            feature = read_ids.feature_of(call, 0, index, 0)
            first_weight = read_ids.header(call, 0, index, WEIGHTS) - feature.start
            end = call.length if index == call.features - 1 else read_ids.header(call, 0, index + 1, VALUES)
            for position in range(feature.start, end):
                features[position] = index
            for bag in range(feature.bags):
                low, high = read_ids.bag_range(feature, bag)
                for position in range(low, high):
                    value = read_ids.ids_of(feature, bag)[position]
                    is_key = is_keyed and not read_ids.is_padding(feature, value)
                    if is_key or read_ids.is_usable(feature, value):
                        rows[position] = FIRST_TEMPORARY if is_keyed else feature.first_row + value
                        bags[position] = feature.first_bag + bag
                        weights[position] = first_weight + position if feature.is_weighted else -1

    return body


def locate(group: Group, ids: Tensor, weights: Tensor) -> list[Tensor]:
    """Returns the row, bag, feature and weight of each position of one member's ids. Bad ids are left out silently."""
    ids = ids.contiguous()
    fields = [ids.new_empty(ids.shape) for _ in LocateArguments._fields]
    block = _template(group).new_block()
    block.length, block.weights_length = len(ids), len(weights)
    block.bags = int(ids[len(group.features) * HEADER_WIDTH + OUTPUTS])
    block.tensors[:] = list(map(address_of, (ids, ids, ids, weights, *fields)))
    kernel(locate_ids, bool(group.keying)).serial(byref(block))
    return fields


@kept_with_group
def _template(group: Group) -> Template:
    """Returns the template of a group. The kernel reads no counters or hyperparameters, so any tensor stands in."""
    ids = torch.zeros(header_length(len(group.features)), dtype=torch.int64, device=CPU)
    like = Operands(group, members=(), buffers=(), counters=ids, hyper=ids, ids=ids)
    return Template(like, bags=0, kernel_fields=LocateArguments._fields, kernel_tensors=len(LocateArguments._fields))
