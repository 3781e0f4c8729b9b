"""Pooled lookup. A program takes some neighbouring bags, as a tile of bags by ids by columns."""

import triton
import triton.language as tl

from . import ids, rule, stored
from .ids import MAX, OUTPUTS, DeviceFeature, IdSource
from .launch import device_kernel

# Each lane adds this many terms, and then carries them over: longer float32 sums drift.
_CARRY_EVERY = tl.constexpr(256)


@triton.jit
def _feature_of_bag(source: IdSource, bag: tl.tensor, bags_each: tl.tensor) -> tl.tensor:
    """Features mostly have as many bags as each other, and then the first guess is right."""
    number = bag // bags_each
    bags = ids.span_of(source, number, OUTPUTS, source.bags)
    if (bag < bags.first) | (bag >= bags.first + bags.count):
        number = ids.owner(source, OUTPUTS, bag)
    return number


@triton.jit
def _rows_as_read(
    buffers: tl.tuple,
    first_rows: tl.tuple,
    uniforms_ptr: tl.tensor,
    value: tl.tensor,
    usable: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    BITS: tl.constexpr,
    READ: tl.constexpr,
) -> tl.tensor:
    """Zeros where an id is not `usable`."""
    real: tl.constexpr = uniforms_ptr.dtype.element_ty
    lines: tl.tuple = ()
    if BITS:
        row = value if first_rows is None else first_rows[0] + value
        lines = (stored.dequantized(buffers[0], row, usable, column, DIM, BITS),)
    else:
        for i in tl.static_range(len(WIDE)):
            row = value if first_rows is None else first_rows[i] + value
            line = stored.load_row(buffers[i], row, usable, column, DIM, WIDE[i])
            lines = lines + (line.to(real),)  # noqa: RUF005  (Triton has no starred tuples)
    rows = lines[0]
    if READ is not None:
        rows = tl.where(stored.by_row(usable), rule.run(READ, lines, uniforms_ptr, column < DIM)[0], 0.0)
    return rows


@triton.jit
def _pooled(
    source: IdSource,
    feature: DeviceFeature,
    bag: tl.tensor,
    exists: tl.tensor,
    buffers: tl.tuple,
    first_rows: tl.tuple,
    guests: tl.tuple,
    guest_count: tl.tensor,
    uniforms_ptr: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    IDS: tl.constexpr,
    WIDE: tl.constexpr,
    BITS: tl.constexpr,
    READ: tl.constexpr,
    IS_MATRIX: tl.constexpr,
    WEIGHTED: tl.constexpr,
    DIVIDES: tl.constexpr,
    HAS_MAX: tl.constexpr,
    WINNERS: tl.constexpr,
) -> tl.tensor:
    real: tl.constexpr = uniforms_ptr.dtype.element_ty
    BAGS: tl.constexpr = bag.shape[0]
    BLOCK_DIM: tl.constexpr = column.shape[2]
    lane = tl.arange(0, IDS)[None, :]
    low, size = ids.ids_of_bag(source, feature, bag, exists, IS_MATRIX)

    total = tl.zeros([BAGS, 1, BLOCK_DIM], real)
    count = tl.zeros([BAGS, IDS], tl.int32)
    peak = tl.full([BAGS, IDS, BLOCK_DIM], -float("inf"), real)
    peak_at = tl.zeros([BAGS, IDS, BLOCK_DIM], tl.int32) + source.length
    longest = tl.max(size)
    done = 0
    while done < longest:
        partial = tl.zeros([BAGS, 1, BLOCK_DIM], real)
        stop = tl.minimum(done + _CARRY_EVERY * IDS, longest)
        while done < stop:
            at = low + done + lane
            present = done + lane < size
            value = ids.read_ids(source, feature, bag, at, present, IS_MATRIX)
            usable = present & ids.is_usable(feature, value)
            rows = _rows_as_read(buffers, first_rows, uniforms_ptr, value, usable, column, DIM, WIDE, BITS, READ)
            if len(guests) > 0:
                guest = ids.FIRST_GUEST - value
                is_guest = present & (guest >= 0) & (guest < guest_count)
                theirs = _rows_as_read(guests, None, uniforms_ptr, guest, is_guest, column, DIM, WIDE, BITS, READ)
                rows = tl.where(stored.by_row(is_guest), theirs, rows)
                usable |= is_guest
            if HAS_MAX:
                is_higher = (peak_at == source.length) | (rows > peak) | ((rows != rows) & (peak == peak))
                wins = stored.by_row(usable) & is_higher
                peak = tl.where(wins, rows, peak)
                peak_at = tl.where(wins, stored.by_row(feature.ids.first + at), peak_at)
            if WEIGHTED:
                rows *= stored.by_row(ids.read_weights(source, feature, at, usable))
            partial += tl.sum(rows, 1, keep_dims=True)
            count += usable.to(tl.int32)
            done += IDS
        total += partial

    used = stored.by_row(tl.sum(count, 1, keep_dims=True))
    if DIVIDES:
        total /= ids.divisor(feature, used.to(real))
    if HAS_MAX:
        top = rule.peak_along(peak, 1)
        if WINNERS:
            first = tl.min(tl.where((peak == top) | (peak != peak), peak_at, source.length), 1, keep_dims=True)
            total = tl.where(feature.pooling == MAX, first, -1)
        else:
            total = tl.where((feature.pooling == MAX) & (used > 0), top, total)
    return total


@device_kernel(aligned=("buffers", "guests", "out_ptr"))
def pool_kernel(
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
    bags_a_program: tl.int32,
    buffers: tl.tuple,
    guests: tl.tuple,  # empty unless the ids are translated
    guest_count: tl.int64,
    total_rows: tl.int64,
    uniforms_ptr: tl.tensor,
    tables: tl.int32,
    out_ptr: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BAGS: tl.constexpr,
    IDS: tl.constexpr,
    WIDE: tl.constexpr,
    STACKED: tl.constexpr,  # for each buffer, whether each member has its own
    BITS: tl.constexpr,
    READ: tl.constexpr,
    UNIFORMS: tl.constexpr,
    IS_MATRIX: tl.constexpr,
    JOINED_WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    WEIGHTED: tl.constexpr,
    DIVIDES: tl.constexpr,
    HAS_MAX: tl.constexpr,
    WINNERS: tl.constexpr,  # in place of rows, store the position of each maximum, and -1 for other poolings
) -> None:
    programs = tl.cdiv(bags, bags_a_program)
    member = (tl.program_id(0) // programs).to(tl.int64)
    source = IdSource(
        header_ptr=header_ptr + member * header_stride,
        ids_ptr=ids_ptr + member * ids_stride,
        length=length,
        feature_stride=feature_stride,
        gap=gap,
        weights_ptr=weights_ptr + member * weights_stride,
        weights_length=weights_length,
        descriptors_ptr=descriptors_ptr,
        features=features,
        bags=bags,
    )
    column = tl.arange(0, BLOCK_DIM)[None, None, :]
    bags_each = tl.cdiv(bags, features)
    start = tl.program_id(0) % programs * bags_a_program
    stop = tl.minimum(start + bags_a_program, bags)
    # Joined bags are placed by their number alone, so that a bad header cannot send two to one place.
    number = start // bags_each if JOINED_WIDTH else _feature_of_bag(source, start, bags_each)
    while (start < stop) & (number < features):
        feature = ids.read_feature(source, number)
        first_bag = number * bags_each if JOINED_WIDTH else feature.bags.first
        end = tl.minimum(first_bag + (bags_each if JOINED_WIDTH else feature.bags.count), stop)
        output = start + tl.arange(0, BAGS)[:, None]
        bag = output - first_bag
        first_rows: tl.tuple = ()
        for i in tl.static_range(len(WIDE)):
            first_rows = first_rows + (feature.first_row + member * total_rows * STACKED[i],)  # noqa: RUF005
        result = _pooled(
            source=source,
            feature=feature,
            bag=bag,
            exists=output < end,
            buffers=buffers,
            first_rows=first_rows,
            guests=guests,
            guest_count=guest_count,
            uniforms_ptr=uniforms_ptr + (member * tables + feature.table) * UNIFORMS,
            column=column,
            DIM=DIM,
            IDS=IDS,
            WIDE=WIDE,
            BITS=BITS,
            READ=READ,
            IS_MATRIX=IS_MATRIX,
            WEIGHTED=WEIGHTED,
            DIVIDES=DIVIDES,
            HAS_MAX=HAS_MAX,
            WINNERS=WINNERS,
        )
        if JOINED_WIDTH:
            # The division changes nothing, but shows the compiler that wide stores are aligned.
            place = (member * bags_each + bag) * JOINED_WIDTH + feature.joined_column // ALIGNMENT * ALIGNMENT
        else:
            place = (member * bags + output) * DIM
        tl.store(out_ptr + stored.by_row(place) + column, result, mask=stored.by_row(output < end) & (column < DIM))
        start = tl.maximum(start, end)
        number += 1
