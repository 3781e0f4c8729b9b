"""The kernels that find keys in an index, and give new ones their first values."""

import triton.language as tl

from ..call import descriptors, keying, rows
from ..call.counters import SEED
from . import ids, rule, stored
from .ids import FIRST_GUEST, VALUES, IdSource
from .launch import device_kernel

_FIRST_FACTOR = tl.constexpr(keying.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(keying.SECOND_FACTOR)
_LINE_WORDS = tl.constexpr(keying.LINE_WORDS)
_NEXT = tl.constexpr(keying.NEXT)
_FIRST_HEAD = tl.constexpr(keying.FIRST_HEAD)
_HEADS = tl.constexpr(keying.HEADS)
_PADDING = tl.constexpr(keying.PADDING)
_SEED = tl.constexpr(SEED)
_SALT = tl.constexpr(descriptors.SALT)
_TABLE_WIDTH = tl.constexpr(descriptors.TABLE_WIDTH)
_INIT_SCALE = tl.constexpr(rows.INIT_SCALE)
_INITIAL_ACCUMULATOR = tl.constexpr(rows.INITIAL_ACCUMULATOR)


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
    out_ptr: tl.tensor,  # `[4, length]`: the translated ids, and then the fields of `Unseen`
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
    feature = ids.read_feature(source, ids.owner(source, VALUES, position))
    at = position - feature.ids.first
    is_value = (at >= 0) & (at < feature.ids.count)
    bag, exists = ids.bag_of_id(source, feature, at, is_value, IS_MATRIX)
    key = ids.read_ids(source, feature, bag, at, exists, IS_MATRIX)
    exists &= ~ids.is_padding(feature, key)

    # As in `reference.index.head_words`.
    mixed = key * _FIRST_FACTOR
    mixed = (mixed ^ ((mixed >> 32) & 0xFFFFFFFF)) * _SECOND_FACTOR
    line = feature.first_row + ((((mixed >> 33) & 0x7FFFFFFF) * feature.rows) >> 31)
    head = (((mixed >> 17) & 0xFFFF) * _HEADS) >> 16
    words_ptr = index_ptr.to(tl.pointer_type(tl.int32))
    link = tl.load(words_ptr + line * _LINE_WORDS + _FIRST_HEAD + head, mask=exists & (feature.rows > 0), other=0)
    goes_on = (link > 0) & (link <= feature.rows)
    row = tl.where(exists, FIRST_GUEST - position, _PADDING).to(tl.int64)
    while tl.max(goes_on.to(tl.int32)) > 0:
        line = feature.first_row + link - 1
        is_found = goes_on & (tl.load(index_ptr + line * (_LINE_WORDS // 2), mask=goes_on, other=0) == key)
        lower = tl.load(words_ptr + line * _LINE_WORDS + _NEXT, mask=goes_on, other=0)
        row = tl.where(is_found, link - 1, row)
        goes_on &= ~is_found & (lower > 0) & (lower < link)
        link = lower

    inside = position < length
    other = tl.load(header_ptr + position, mask=inside & ~is_value, other=0)  # the header and the offsets
    part = length.to(tl.int64)
    tl.store(out_ptr + position, tl.where(is_value, row, other), mask=inside)
    tl.store(out_ptr + part + position, key, mask=inside)
    tl.store(out_ptr + 2 * part + position, tl.where(row <= FIRST_GUEST, feature.table, tables), mask=inside)
    tl.store(out_ptr + 3 * part + position, position, mask=inside)


@device_kernel(aligned=("buffers",))
def first_values_kernel(
    rows_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    table_ptr: tl.tensor,
    count: tl.int32,
    tables: tl.int32,
    tables_ptr: tl.tensor,
    hyper_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    buffers: tl.tuple,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    IS_ACCUMULATOR: tl.constexpr,
    HYPER_COUNT: tl.constexpr,
    REAL: tl.constexpr,
) -> None:
    entry = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.load(rows_ptr + entry, mask=entry < count, other=-1)
    table = tl.load(table_ptr + entry, mask=entry < count, other=0)
    wanted = (row >= 0) & (table < tables)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    key = tl.load(keys_ptr + entry, mask=wanted, other=0)
    salt = tl.load(tables_ptr + table * _TABLE_WIDTH + _SALT, mask=wanted, other=0)
    end_ptr = hyper_ptr + (table + 1) * HYPER_COUNT
    width = stored.by_row(2 * tl.load(end_ptr + _INIT_SCALE, mask=wanted, other=0.0)).to(REAL)
    accumulator = stored.by_row(tl.load(end_ptr + _INITIAL_ACCUMULATOR, mask=wanted, other=0.0)).to(REAL)
    noise = rule.row_noise(tl.load(counters_ptr + _SEED), tl.zeros([], tl.int64), salt, key, column).to(REAL)
    weights = stored.narrowed((noise * 2.0**-24 - 0.5) * width, buffers[0].dtype.element_ty)
    stored.store_row(buffers[0], row, weights, wanted, column, DIM, True)
    for i in tl.static_range(1, len(buffers)):
        value = accumulator if IS_ACCUMULATOR[i] else tl.zeros_like(accumulator)
        stored.store_row(buffers[i], row, value, wanted, column, DIM, WIDE[i])
