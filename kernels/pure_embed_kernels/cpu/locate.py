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
    """The first four fields of `reference.locate.Located`."""

    row: int
    bag: int
    feature: int
    weight: int


def locate_ids(is_keyed: bool) -> Body:
    def body(address: int) -> None:
        call, own = call_at(address), unpack(arguments_at(address), LocateArguments)
        rows, bags = pointer(own.row, int64), pointer(own.bag, int64)
        features, weights = pointer(own.feature, int64), pointer(own.weight, int64)
        for at in range(call.length):
            rows[at] = bags[at] = weights[at] = -1
            features[at] = 0
        if not read_ids.headers_fit(call):
            return
        for index in range(call.features):
            feature = read_ids.feature_of(call, 0, index, 0)
            first_weight = read_ids.header(call, 0, index, WEIGHTS) - feature.start
            end = call.length if index == call.features - 1 else read_ids.header(call, 0, index + 1, VALUES)
            for at in range(feature.start, end):
                features[at] = index
            for bag in range(feature.bags):
                low, high = read_ids.bag_range(feature, bag)
                for at in range(low, high):
                    value = read_ids.ids_of(feature, bag)[at]
                    is_key = is_keyed and not read_ids.is_padding(feature, value)
                    if is_key or read_ids.is_usable(feature, value):
                        rows[at] = FIRST_TEMPORARY if is_keyed else feature.first_row + value
                        bags[at] = feature.first_bag + bag
                        weights[at] = first_weight + at if feature.is_weighted else -1

    return body


def locate(group: Group, ids: Tensor, weights: Tensor) -> list[Tensor]:
    """Takes one member's packed ids and weights. It leaves bad ids out, and reports none."""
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
    """The kernel reads neither counters nor hyperparameters, so any tensor will do for them."""
    ids = torch.zeros(header_length(len(group.features)), dtype=torch.int64, device=CPU)
    like = Operands(group, members=(), buffers=(), counters=ids, hyper=ids, ids=ids)
    return Template(like, bags=0, own_fields=LocateArguments._fields, own_tensors=len(LocateArguments._fields))
