"""The first kernels of an update, which give each position a key to sort by, and count bad ids and offsets.

A key is a row of the group's buffers, counted across the members if they have different ids. Positions that get no
update, such as padding, have the row past the last. Each position is written by one lane, whatever the offsets say.
"""

import torch
import triton.language as tl

from ..call.counters import BAD_IDS, BAD_OFFSETS, WORST_ID
from ..call.layout import Group, kept_with_group
from ..call.row_format import FROZEN
from . import read_ids, rule
from .launch import Launcher, device_kernel, pointer_to
from .read_ids import OFFSETS, OUTPUTS, VALUES, IdSource
from .tiles import BagTile

_BAD_IDS = tl.constexpr(BAD_IDS)
_WORST_ID = tl.constexpr(WORST_ID)
_BAD_OFFSETS = tl.constexpr(BAD_OFFSETS)
_FROZEN = tl.constexpr(FROZEN)

KEYS_A_PROGRAM = 128
KEYS_WARPS = 4  # a position for each thread


@device_kernel()
def keys_kernel(
    header_ptr: tl.tensor,
    header_stride: tl.int64,
    ids_ptr: tl.tensor,
    ids_stride: tl.int64,
    length: tl.int32,
    feature_stride: tl.int64,
    gap: tl.int64,
    weights_ptr: tl.tensor,
    weights_stride: tl.int64,
    weights_length: tl.int32,
    descriptors_ptr: tl.tensor,
    features: tl.int32,
    bags: tl.int32,
    sorts: tl.int32,  # 1 where members share their ids, or else one for each
    copies: tl.int32,  # members for each sort
    tables: tl.int32,
    total_rows: tl.int64,
    hyper_ptr: tl.tensor,
    hyper_stride: tl.int64,
    counters_ptr: tl.tensor,
    counters_stride: tl.int64,
    new_counters_ptr: tl.tensor,
    new_counters_stride: tl.int64,
    grad_table_ptr: tl.tensor,  # for each feature, where its gradient starts and its number of rows
    grad_step: tl.int64,
    keys_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    grad_at: tl.int64,
    table_at: tl.int64,
    bag_at: tl.int64,
    weight_at: tl.int64,
    uniforms: tl.int64,
    report: tl.int64,
    first_code: tl.int64,
    bad_ids_ptr: tl.tensor,
    BLOCK: tl.constexpr,
    HYPER_COUNT: tl.constexpr,
    PRELUDE: tl.constexpr,
    IS_MATRIX: tl.constexpr,
    WEIGHTED: tl.constexpr,
    STORES_BAGS: tl.constexpr,
    TRANSLATED: tl.constexpr,
) -> None:
    real: tl.constexpr = weights_ptr.dtype.element_ty
    programs = tl.cdiv(length, BLOCK)
    sort = (tl.program_id(0) // programs).to(tl.int64)
    source = IdSource(
        header_ptr=header_ptr + sort * header_stride,
        ids_ptr=ids_ptr + sort * ids_stride,
        length=length,
        feature_stride=feature_stride,
        gap=gap,
        weights_ptr=weights_ptr + sort * weights_stride,
        weights_length=weights_length,
        descriptors_ptr=descriptors_ptr,
        features=features,
        bags=bags,
    )
    first = tl.program_id(0) % programs * BLOCK
    position = first + tl.arange(0, BLOCK)
    number = read_ids.owner(source, VALUES, position)
    feature = read_ids.read_feature(source, number)
    id_index = position - feature.ids.first

    trained = position < 0
    member = sort
    while member < sort + copies:
        trained |= tl.load(hyper_ptr + member * hyper_stride + feature.table * HYPER_COUNT + _FROZEN) == 0
        member += 1
    bag, exists = read_ids.bag_of_id(
        source, feature, id_index, trained & (id_index >= 0) & (id_index < feature.ids.count), IS_MATRIX
    )
    exists &= bag < tl.load(grad_table_ptr + 2 * number + 1)
    value = read_ids.read_ids(source, feature, bag, id_index, exists, IS_MATRIX)
    usable = exists & read_ids.is_usable(feature, value)

    slot = sort * length + position
    key = tl.where(usable, sort * total_rows + feature.first_row + value, sorts * total_rows)
    tl.store(keys_ptr + slot, key.to(keys_ptr.dtype.element_ty), mask=position < length)
    tl.store(pointer_to(grad_at, tl.int64) + slot, tl.load(grad_table_ptr + 2 * number) + bag * grad_step, mask=usable)
    tl.store(pointer_to(table_at, tl.int32) + slot, feature.table, mask=usable)
    if STORES_BAGS:
        tl.store(pointer_to(bag_at, tl.int32) + slot, sort * bags + feature.bags.first + bag, mask=usable)
    if WEIGHTED:
        tl.store(
            pointer_to(weight_at, real) + slot, read_ids.read_weights(source, feature, id_index, usable), mask=usable
        )

    is_bad_id = exists & ~usable & ~read_ids.is_padding(feature, value)
    if TRANSLATED:
        is_bad_id &= ~read_ids.is_temporary(value)
    reporting = read_ids.Reporting(
        word_ptr=pointer_to(report, tl.int64), first_code=first_code, bad_ids_ptr=bad_ids_ptr
    )
    read_ids.report_bad_ids(reporting, feature, value, is_bad_id)
    is_bad_offset = position < 0
    offset_counter = feature.counter
    if not IS_MATRIX:  # noqa: SIM102  (one condition is for the compiler, and one for the device)
        if first + BLOCK > read_ids.start_of(source, 0, OFFSETS, length):
            is_bad_offset, offset_counter = read_ids.report_bad_offsets(source, reporting, position)
    member = sort
    while member < sort + copies:
        faults_ptr = new_counters_ptr + member * new_counters_stride
        tl.atomic_add(faults_ptr + feature.counter + _BAD_IDS, 1, mask=is_bad_id, sem="relaxed")
        tl.atomic_max(faults_ptr + feature.counter + _WORST_ID, value, mask=is_bad_id, sem="relaxed")
        tl.atomic_add(faults_ptr + offset_counter + _BAD_OFFSETS, 1, mask=is_bad_offset, sem="relaxed")
        member += 1

    # Two small jobs that would otherwise each be a launch.
    if tl.program_id(0) == 0:
        tl.store(tally_ptr + tl.arange(0, 2), 0)
    rule.write_uniforms(
        hyper_ptr=hyper_ptr,
        hyper_stride=hyper_stride,
        counters_ptr=counters_ptr,
        counters_stride=counters_stride,
        uniforms_ptr=pointer_to(uniforms, real),
        members=sorts * copies,
        tables=tables,
        BLOCK=BLOCK,
        HYPER_COUNT=HYPER_COUNT,
        PRELUDE=PRELUDE,
    )


@device_kernel()
def scales_kernel(
    header_ptr: tl.tensor,
    header_stride: tl.int64,
    ids_ptr: tl.tensor,
    ids_stride: tl.int64,
    length: tl.int32,
    feature_stride: tl.int64,
    gap: tl.int64,
    weights_ptr: tl.tensor,
    weights_stride: tl.int64,
    weights_length: tl.int32,
    descriptors_ptr: tl.tensor,
    features: tl.int32,
    bags: tl.int32,
    bag_scale: tl.int64,
    BAGS: tl.constexpr,
    IDS: tl.constexpr,
    IS_MATRIX: tl.constexpr,
    TRANSLATED: tl.constexpr,
) -> None:
    """Writes the factor by which mean and sqrtn pooling scale each bag, which depends on its number of usable ids."""
    real: tl.constexpr = weights_ptr.dtype.element_ty
    programs = tl.cdiv(bags, BAGS)
    sort = (tl.program_id(0) // programs).to(tl.int64)
    source = IdSource(
        header_ptr=header_ptr + sort * header_stride,
        ids_ptr=ids_ptr + sort * ids_stride,
        length=length,
        feature_stride=feature_stride,
        gap=gap,
        weights_ptr=weights_ptr + sort * weights_stride,
        weights_length=weights_length,
        descriptors_ptr=descriptors_ptr,
        features=features,
        bags=bags,
    )
    output = tl.program_id(0) % programs * BAGS + tl.arange(0, BAGS)[:, None]
    feature = read_ids.read_feature(source, read_ids.owner(source, OUTPUTS, output))
    bag = output - feature.bags.first
    divides = (feature.pooling == read_ids.MEAN) | (feature.pooling == read_ids.SQRTN)
    low, size = read_ids.ids_of_bag(source, feature, bag, divides, IS_MATRIX)
    count = tl.zeros([BAGS, IDS], tl.int32)
    longest = tl.max(size)
    done = 0
    while done < longest:
        lane = done + tl.arange(0, IDS)[None, :]
        value = read_ids.read_ids(source, feature, bag, low + lane, lane < size, IS_MATRIX)
        is_counted = read_ids.is_usable(feature, value)
        if TRANSLATED:
            is_counted |= read_ids.is_temporary(value)
        count += ((lane < size) & is_counted).to(tl.int32)
        done += IDS
    scale = 1 / read_ids.divisor(feature, tl.sum(count, 1, keep_dims=True).to(real))
    tl.store(pointer_to(bag_scale, real) + sort * bags + output, scale, mask=output < bags)


@kept_with_group
def keys_launcher(
    group: Group, device: torch.device, _stream: int, *, key_dtype: torch.dtype, weighted: bool
) -> Launcher:
    """Returns the launcher of `keys_kernel`. `key_dtype` only keys the cache, as the kernel reads it from a pointer."""
    assert group.rows.rule is not None
    return Launcher(
        keys_kernel,
        device,
        KEYS_WARPS,
        BLOCK=KEYS_A_PROGRAM,
        IS_MATRIX=bool(group.matrix_features),
        WEIGHTED=weighted,
        TRANSLATED=group.is_translated,
        STORES_BAGS=group.divides or group.has_max,
        **rule.prelude_constants(group, group.rows.rule),
    )


@kept_with_group
def scales_launcher(group: Group, device: torch.device, _stream: int, *, tile: BagTile) -> Launcher:
    return Launcher(
        scales_kernel,
        device,
        warps=1,
        BAGS=tile.bags,
        IDS=tile.ids,
        IS_MATRIX=bool(group.matrix_features),
        TRANSLATED=group.is_translated,
    )
