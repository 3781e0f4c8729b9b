"""Translates a call's keys to rows with a keyed group's index, and lists the keys that are not stored."""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..call import key_index, key_kernels
from ..call.key_kernels import UNSEEN_HEIGHT, Found
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from ..memory.streams import stream_of
from . import read_ids
from .launch import Launcher, device_kernel
from .read_ids import FIRST_TEMPORARY, VALUES, IdSource
from .sort_keys import KEYS_A_PROGRAM, KEYS_WARPS
from .tiles import divided_up

_FIRST_FACTOR = tl.constexpr(key_index.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(key_index.SECOND_FACTOR)
_INDEX_ROW_WORDS = tl.constexpr(key_index.INDEX_ROW_WORDS)
_NEXT = tl.constexpr(key_index.NEXT)
_FIRST_HEAD = tl.constexpr(key_index.FIRST_HEAD)
_HEADS = tl.constexpr(key_index.HEADS)
_PADDING = tl.constexpr(key_index.PADDING)
_KEY = tl.constexpr(key_kernels.KEY)
_KEY_TABLE = tl.constexpr(key_kernels.KEY_TABLE)
# A position without an unseen key is listed with this one, so that it sorts last.
GREATEST_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def head_word(first_row: tl.tensor, capacity: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns the int32 word of the index that holds the head of a key's chain, as `reference.key_index.head_words`."""
    mixed = key * _FIRST_FACTOR
    mixed = (mixed ^ ((mixed >> 32) & 0xFFFFFFFF)) * _SECOND_FACTOR
    index_row = first_row + ((((mixed >> 33) & 0x7FFFFFFF) * capacity) >> 31)
    return index_row * _INDEX_ROW_WORDS + _FIRST_HEAD + ((((mixed >> 17) & 0xFFFF) * _HEADS) >> 16)


@device_kernel()
def find_kernel(
    header_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    length: tl.int32,
    feature_stride: tl.int64,
    gap: tl.int64,
    weights_ptr: tl.tensor,
    weights_length: tl.int32,
    descriptors_ptr: tl.tensor,
    features: tl.int32,
    bags: tl.int32,
    tables: tl.int32,
    index_ptr: tl.tensor,
    out_ptr: tl.tensor,  # the translated ids
    unseen_ptr: tl.tensor,  # an entry's number is its position, so `KEY_POSITION` is left unwritten
    BLOCK: tl.constexpr,
    IS_MATRIX: tl.constexpr,
) -> None:
    source = IdSource(
        header_ptr=header_ptr,
        ids_ptr=ids_ptr,
        length=length,
        feature_stride=feature_stride,
        gap=gap,
        weights_ptr=weights_ptr,
        weights_length=weights_length,
        descriptors_ptr=descriptors_ptr,
        features=features,
        bags=bags,
    )
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    feature = read_ids.read_feature(source, read_ids.owner(source, VALUES, position))
    id_index = position - feature.ids.first
    is_value = (id_index >= 0) & (id_index < feature.ids.count)
    bag, exists = read_ids.bag_of_id(source, feature, id_index, is_value, IS_MATRIX)
    key = read_ids.read_ids(source, feature, bag, id_index, exists, IS_MATRIX)
    exists &= ~read_ids.is_padding(feature, key)

    words_ptr = index_ptr.to(tl.pointer_type(tl.int32))
    head = head_word(feature.first_row, feature.rows, key)
    link = tl.load(words_ptr + head, mask=exists & (feature.rows > 0), other=0)
    is_searching = (link > 0) & (link <= feature.rows)
    row = tl.where(exists, FIRST_TEMPORARY - position, _PADDING).to(tl.int64)
    while tl.max(is_searching.to(tl.int32)) > 0:
        index_row = feature.first_row + link - 1
        is_found = is_searching & (
            tl.load(index_ptr + index_row * (_INDEX_ROW_WORDS // 2), mask=is_searching, other=0) == key
        )
        lower = tl.load(words_ptr + index_row * _INDEX_ROW_WORDS + _NEXT, mask=is_searching, other=0)
        row = tl.where(is_found, link - 1, row)
        is_searching &= ~is_found & (lower > 0) & (lower < link)
        link = lower

    inside = position < length
    other = tl.load(header_ptr + position, mask=inside & ~is_value, other=0)  # the header and the offsets
    field_stride = length.to(tl.int64)
    tl.store(out_ptr + position, tl.where(is_value, row, other), mask=inside)
    is_unseen = row <= FIRST_TEMPORARY
    tl.store(unseen_ptr + _KEY * field_stride + position, tl.where(is_unseen, key, GREATEST_KEY), mask=inside)
    tl.store(unseen_ptr + _KEY_TABLE * field_stride + position, tl.where(is_unseen, feature.table, tables), mask=inside)


@kept_with_group
def _find_launcher(group: Group, device: torch.device, _stream: int) -> Launcher:
    return Launcher(find_kernel, device, KEYS_WARPS, BLOCK=KEYS_A_PROGRAM, IS_MATRIX=bool(group.matrix_features))


class CudaFinder:
    """Runs `find_kernel` for calls like `like`."""

    def __init__(self, like: Operands, bags: int) -> None:
        device = like.ids.device
        self.launch = _find_launcher(like.group, device, stream_of(device))
        self.by_length = read_ids.ForEachLength(dataclasses.replace(like, buffers=()), bags, _programs)

    def find(self, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, index: Tensor) -> Found:
        arguments, programs = self.by_length(counters, hyper, ids, weights)
        length = arguments["length"]
        out = ids.new_empty(length)
        unseen = ids.new_empty((UNSEEN_HEIGHT, length))
        arguments.update(index_ptr=index, out_ptr=out, unseen_ptr=unseen)
        self.launch(programs, arguments)
        return Found(out, unseen, length)


def _programs(like: Operands, source: read_ids.IdArguments) -> int:
    """Returns the number of programs, and adds the arguments that stay the same to those of `source`."""
    source.fixed["tables"] = len(like.group.tables)
    return divided_up(source.length, KEYS_A_PROGRAM)
