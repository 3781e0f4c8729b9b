"""How kernels read ids, packed or in a matrix, and how the host passes them.

Users can change any leaf, so every index that is read from one is clamped.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from ..call import descriptors, header, key_index
from ..call.checks import check_reachable, check_size, position_count
from ..call.operands import Operands, matrix_gap
from ..call.vmap_axes import member_stride
from ..gpu_errors import reports_of
from ..memory.streams import device_constant, refuse_capture
from ..private_torch.operators import is_capturing
from .launch import Arguments

Plan = TypeVar("Plan")

# Triton reads a global only if it is a constexpr.
VALUES = tl.constexpr(header.VALUES)
OFFSETS = tl.constexpr(header.OFFSETS)
WEIGHTS = tl.constexpr(header.WEIGHTS)
OUTPUTS = tl.constexpr(header.OUTPUTS)
HEADER_WIDTH = tl.constexpr(header.HEADER_WIDTH)

FIRST_ROW = tl.constexpr(descriptors.FIRST_ROW)
ROWS = tl.constexpr(descriptors.ROWS)
PADDED = tl.constexpr(descriptors.PADDED)
PADDING_ID = tl.constexpr(descriptors.PADDING_ID)
POOLING = tl.constexpr(descriptors.POOLING)
TABLE = tl.constexpr(descriptors.TABLE)
SKIPS = tl.constexpr(descriptors.SKIPS)
COUNTER = tl.constexpr(descriptors.COUNTER)
MATRIX_COLUMN = tl.constexpr(descriptors.MATRIX_COLUMN)
JOINED_COLUMN = tl.constexpr(descriptors.JOINED_COLUMN)
DESCRIPTOR_WIDTH = tl.constexpr(descriptors.DESCRIPTOR_WIDTH)

MEAN = tl.constexpr(descriptors.MEAN)
SQRTN = tl.constexpr(descriptors.SQRTN)
MAX = tl.constexpr(descriptors.MAX)
UNPOOLED = tl.constexpr(descriptors.UNPOOLED)
FIRST_TEMPORARY = tl.constexpr(key_index.FIRST_TEMPORARY)


class IdSource(NamedTuple):
    """One member's ids."""

    header_ptr: tl.tensor
    ids_ptr: tl.tensor  # the packed ids, or the matrix
    length: tl.tensor  # the number of positions
    feature_stride: tl.tensor  # of the matrix
    gap: tl.tensor  # in the matrix, from the end of a feature's bag to the start of its next one
    weights_ptr: tl.tensor
    weights_length: tl.tensor
    descriptors_ptr: tl.tensor
    features: tl.tensor
    bags: tl.tensor  # output rows, over all features


class Reporting(NamedTuple):
    """Where a kernel reports bad ids and offsets. `gpu_errors.py` describes how the host reads that."""

    word_ptr: tl.tensor
    first_code: tl.tensor
    bad_ids_ptr: tl.tensor


class HeaderSpan(NamedTuple):
    first: tl.tensor
    count: tl.tensor


class DeviceFeature(NamedTuple):
    """One feature, or one for each lane. The compiler drops the loads of what goes unused."""

    number: tl.tensor
    skips: tl.tensor
    ids: HeaderSpan  # not `values`, which Triton's own tuples have
    offsets: HeaderSpan
    weights: HeaderSpan
    bags: HeaderSpan
    first_row: tl.tensor
    rows: tl.tensor
    padded: tl.tensor
    padding_id: tl.tensor
    pooling: tl.tensor
    table: tl.tensor
    counter: tl.tensor
    matrix_column: tl.tensor
    joined_column: tl.tensor


@triton.jit
def clamp(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), high).to(tl.int32)


@triton.jit
def start_of(source: IdSource, number: tl.tensor, COLUMN: tl.constexpr, limit: tl.tensor) -> tl.tensor:
    return clamp(tl.load(source.header_ptr + number * HEADER_WIDTH + COLUMN), limit)


@triton.jit
def span_of(source: IdSource, number: tl.tensor, COLUMN: tl.constexpr, limit: tl.tensor) -> HeaderSpan:
    first = start_of(source, number, COLUMN, limit)
    return HeaderSpan(first, tl.maximum(start_of(source, number + 1, COLUMN, limit) - first, 0))


@triton.jit
def read_feature(source: IdSource, number: tl.tensor) -> DeviceFeature:
    descriptor_ptr = source.descriptors_ptr + number * DESCRIPTOR_WIDTH
    return DeviceFeature(
        number=number,
        skips=tl.load(descriptor_ptr + SKIPS) != 0,
        ids=span_of(source, number, VALUES, source.length),
        offsets=span_of(source, number, OFFSETS, source.length),
        weights=span_of(source, number, WEIGHTS, source.weights_length),
        bags=span_of(source, number, OUTPUTS, source.bags),
        first_row=tl.load(descriptor_ptr + FIRST_ROW),
        rows=tl.load(descriptor_ptr + ROWS),
        padded=tl.load(descriptor_ptr + PADDED) != 0,
        padding_id=tl.load(descriptor_ptr + PADDING_ID),
        pooling=tl.load(descriptor_ptr + POOLING).to(tl.int32),
        table=tl.load(descriptor_ptr + TABLE).to(tl.int32),
        counter=tl.load(descriptor_ptr + COUNTER).to(tl.int32),
        matrix_column=tl.load(descriptor_ptr + MATRIX_COLUMN),
        joined_column=tl.load(descriptor_ptr + JOINED_COLUMN),
    )


@triton.jit
def owner(source: IdSource, COLUMN: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """Returns the last feature whose start in a column of the header is at most `index`."""
    low = tl.zeros_like(index)
    count = source.features
    while count > 1:
        middle = low + count // 2
        low = tl.where(tl.load(source.header_ptr + middle * HEADER_WIDTH + COLUMN) <= index, middle, low)
        count -= count // 2
    return low


@triton.jit
def read_offset(source: IdSource, feature: DeviceFeature, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    exists = mask & (index >= 0) & (index < feature.offsets.count)
    return clamp(tl.load(source.ids_ptr + feature.offsets.first + index, mask=exists, other=0), feature.ids.count)


@triton.jit
def fixed_length(feature: DeviceFeature) -> tl.tensor:
    return feature.ids.count // tl.maximum(feature.bags.count, 1)


@triton.jit
def ids_of_bag(
    source: IdSource, feature: DeviceFeature, bag: tl.tensor, exists: tl.tensor, IS_MATRIX: tl.constexpr
) -> tl.tuple:
    """Returns the index of a bag's first id among its feature's ids, and the number of ids in the bag."""
    exists &= (bag >= 0) & (bag < feature.bags.count)
    low = bag * fixed_length(feature)
    high = low + fixed_length(feature)
    if not IS_MATRIX:
        jagged = exists & (feature.offsets.count > 0)
        # Without pooling each id is a bag, and those past the last offset are empty.
        unpooled = feature.pooling == UNPOOLED
        start = read_offset(source, feature, bag, jagged & ~unpooled)
        end = read_offset(source, feature, tl.where(unpooled, feature.offsets.count - 1, bag + 1), jagged)
        low = tl.where(jagged, tl.where(unpooled, bag, start), low)
        high = tl.where(jagged, tl.where(unpooled, tl.minimum(end, bag + 1), end), high)
    return low, tl.where(exists, tl.maximum(high - low, 0), 0)


@triton.jit
def bag_of_id(
    source: IdSource, feature: DeviceFeature, id_index: tl.tensor, exists: tl.tensor, IS_MATRIX: tl.constexpr
) -> tl.tuple:
    """Returns the bag that has a feature's id at `id_index`, and whether one does. Even bad offsets give one answer."""
    bag = id_index // tl.maximum(fixed_length(feature), 1)
    if not IS_MATRIX:
        jagged = exists & (feature.offsets.count > 0)
        unpooled = feature.pooling == UNPOOLED
        low = tl.zeros_like(id_index)
        count = tl.where(jagged & ~unpooled, feature.bags.count, 1)
        most = tl.max(count)
        while most > 1:
            middle = low + count // 2
            low = tl.where(read_offset(source, feature, middle, count > 1) <= id_index, middle, low)
            count -= count // 2
            most -= most // 2
        start = read_offset(source, feature, low, jagged & ~unpooled)
        end = read_offset(source, feature, tl.where(unpooled, feature.offsets.count - 1, low + 1), jagged)
        exists &= ~jagged | ((start <= id_index) & (id_index < end))
        bag = tl.where(jagged, tl.where(unpooled, id_index, low), bag)
    return bag, exists & (bag < feature.bags.count)


@triton.jit
def read_ids(
    source: IdSource,
    feature: DeviceFeature,
    bag: tl.tensor,
    id_index: tl.tensor,
    exists: tl.tensor,
    IS_MATRIX: tl.constexpr,
) -> tl.tensor:
    """Returns the feature's ids at `id_index`, which are in `bag`."""
    first = feature.matrix_column * source.feature_stride + bag * source.gap if IS_MATRIX else feature.ids.first
    return tl.load(source.ids_ptr + first + id_index, mask=exists, other=0)


@triton.jit
def is_padding(feature: DeviceFeature, value: tl.tensor) -> tl.tensor:
    return feature.padded & (value == feature.padding_id)


@triton.jit
def is_usable(feature: DeviceFeature, value: tl.tensor) -> tl.tensor:
    """Returns whether an id is a row of its table and not padding. Without padding, `padding_id` is -1."""
    in_range = value.to(tl.uint64, bitcast=True) < feature.rows.to(tl.uint64, bitcast=True)
    return in_range & (value != feature.padding_id)


@triton.jit
def is_temporary(value: tl.tensor) -> tl.tensor:
    """Returns whether a translated id stands for a temporary row."""
    return value <= FIRST_TEMPORARY


@triton.jit
def read_weights(source: IdSource, feature: DeviceFeature, id_index: tl.tensor, usable: tl.tensor) -> tl.tensor:
    """Returns the ids' weights, which are 1 for a feature that has none."""
    has_weight = usable & (id_index < feature.weights.count)
    return tl.load(source.weights_ptr + feature.weights.first + id_index, mask=has_weight, other=1.0)


@triton.jit
def divisor(feature: DeviceFeature, count: tl.tensor) -> tl.tensor:
    size = tl.maximum(count, 1.0)
    return tl.where(feature.pooling == MEAN, size, tl.where(feature.pooling == SQRTN, tl.sqrt(size), 1.0))


@triton.jit
def report_bad_ids(reporting: Reporting, feature: DeviceFeature, value: tl.tensor, is_bad: tl.tensor) -> None:
    """Reports any one bad id, which is enough for the message. The writes are atomic only so that they do not race."""
    raises = is_bad & ~feature.skips
    zeros = tl.zeros(value.shape, tl.int64)
    tl.atomic_xchg(reporting.bad_ids_ptr + feature.number + zeros, value, mask=raises, sem="relaxed")
    tl.atomic_xchg(
        reporting.word_ptr + zeros, reporting.first_code + 2 * feature.number + zeros, mask=raises, sem="relaxed"
    )


@triton.jit
def report_bad_offsets(source: IdSource, reporting: Reporting, position: tl.tensor) -> tl.tuple:
    """Returns whether each position holds a bad offset, and where its feature's faults are counted."""
    feature = read_feature(source, owner(source, OFFSETS, position))
    index = position - feature.offsets.first
    exists = (index >= 0) & (index < feature.offsets.count)
    offset = tl.load(source.ids_ptr + position, mask=exists, other=0)
    previous = tl.load(source.ids_ptr + position - 1, mask=exists & (index > 0), other=0)
    is_bad = exists & (tl.where(index == 0, offset != 0, offset < previous) | (offset > feature.ids.count))
    code = reporting.first_code + 2 * feature.number + 1
    tl.atomic_xchg(reporting.word_ptr + tl.zeros_like(position), code, mask=is_bad, sem="relaxed")
    return is_bad, feature.counter


class IdArguments:
    """The fields of `IdSource` and the member strides, for calls whose ids and weights have the lengths of `like`."""

    def __init__(self, like: Operands, bags: int) -> None:
        check_size(like)
        group, members, device = like.group, like.members, like.ids.device
        self.is_matrix = bool(group.matrix_features)
        self.shapes = like.ids.shape, like.weights.shape
        self.length = position_count(group, like.ids.shape)
        self.is_weighted = not self.is_matrix and like.weights.shape[-1] > 0
        reports = reports_of(device)
        codes = reports.codes_of(group)
        self.fixed: Arguments = {
            "header_stride": 0 if self.is_matrix else member_stride(like.ids, members),
            "ids_stride": member_stride(like.ids, members),
            "length": self.length,
            "feature_stride": like.ids.stride(-2) if self.is_matrix else 0,
            "gap": matrix_gap(like.ids) if self.is_matrix else 0,
            "weights_stride": 0 if self.is_matrix else member_stride(like.weights, members),
            "weights_length": 0 if self.is_matrix else like.weights.shape[-1],
            "descriptors_ptr": descriptors.feature_descriptors(group).on(device),
            "features": len(group.features),
            "bags": bags,
            "report": reports.address,
            "first_code": codes.first,
            "bad_ids_ptr": codes.bad_ids,
        }
        if self.is_matrix:
            rows, _, length = like.ids.shape[-3:]
            self.fixed["header_ptr"] = device_constant(descriptors.matrix_header(group, rows, length), device)
            self.fixed["weights_ptr"] = like.ids.new_empty(0, dtype=group.rows.compute_dtype)


class ForEachLength(Generic[Plan]):
    """Keeps the arguments and the plan that follow from the length of a call's ids, and remakes them if it changes."""

    def __init__(self, like: Operands, bags: int, make_plan: Callable[[Operands, IdArguments], Plan]) -> None:
        self.group = like.group
        self.members = like.members
        self.device = like.ids.device
        self.is_on_gpu = self.device.type == "cuda"  # and not under Triton's interpreter
        self.reaches_host = any(buffer.device != self.device for buffer in like.buffers)
        self.is_matrix = bool(like.group.matrix_features)
        self.reports = reports_of(self.device)
        self.bags = bags
        self.make_plan = make_plan
        self.latest = self._planned_for(like)

    def _planned_for(self, like: Operands) -> tuple[IdArguments, Plan]:
        source = IdArguments(like, self.bags)
        return source, self.make_plan(like, source)

    def __call__(
        self, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, *buffers: Tensor
    ) -> tuple[Arguments, Plan]:
        if self.is_on_gpu and is_capturing():
            refuse_capture(self.device)
        if self.reports.word.value:
            self.reports.raise_any()
        source, plan = self.latest
        if self.reaches_host:
            check_reachable(Operands.of(self.group, self.members, counters, hyper, ids, weights, *buffers))
        if self.is_matrix:
            return dict(source.fixed, counters_ptr=counters, hyper_ptr=hyper, ids_ptr=ids), plan
        if source.shapes != (ids.shape, weights.shape):
            call = Operands.of(self.group, self.members, counters, hyper, ids, weights, *buffers)
            source, plan = self.latest = self._planned_for(call)
        arguments = dict(
            source.fixed, counters_ptr=counters, hyper_ptr=hyper, header_ptr=ids, ids_ptr=ids, weights_ptr=weights
        )
        return arguments, plan
