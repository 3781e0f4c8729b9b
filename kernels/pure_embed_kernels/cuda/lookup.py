"""The pooled lookup. Each program takes some neighbouring bags, as a tile of bags by ids by columns."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from ..call.vmap_axes import member_stride
from ..memory.streams import stream_of
from . import read_ids, rule, stored_rows, tiles
from .launch import Launcher, device_kernel, pointer_to
from .read_ids import MAX, OUTPUTS, DeviceFeature, IdSource

# Each lane adds this many terms, and then carries them over: longer float32 sums drift.
_CARRY_EVERY = tl.constexpr(256)
_CHECKED_AT_ONCE = tl.constexpr(128)


@triton.jit
def _feature_of_bag(source: IdSource, bag: tl.tensor, bags_each: tl.tensor) -> tl.tensor:
    """Returns the feature that has `bag`. It searches only if the guess that all have equally many bags is wrong."""
    number = bag // bags_each
    bags = read_ids.span_of(source, number, OUTPUTS, source.bags)
    if (bag < bags.first) | (bag >= bags.first + bags.count):
        number = read_ids.owner(source, OUTPUTS, bag)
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
    """Returns the ids' rows as a lookup sees them, and zeros where an id is not `usable`."""
    real: tl.constexpr = uniforms_ptr.dtype.element_ty
    stored: tl.tuple = ()
    if BITS:
        row = value if first_rows is None else first_rows[0] + value
        stored = (stored_rows.dequantized(buffers[0], row, usable, column, DIM, BITS),)
    else:
        for i in tl.static_range(len(WIDE)):
            row = value if first_rows is None else first_rows[i] + value
            values = stored_rows.load_row(buffers[i], row, usable, column, DIM, WIDE[i])
            stored = stored + (values.to(real),)  # noqa: RUF005  (Triton has no starred tuples)
    rows = stored[0]
    if READ is not None:
        rows = tl.where(stored_rows.by_row(usable), rule.run(READ, stored, uniforms_ptr, column < DIM)[0], 0.0)
    return rows


@triton.jit
def _pooled(
    source: IdSource,
    feature: DeviceFeature,
    bag: tl.tensor,
    exists: tl.tensor,
    buffers: tl.tuple,
    first_rows: tl.tuple,
    temporary_rows: tl.tuple,
    temporary_count: tl.tensor,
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
    low, size = read_ids.ids_of_bag(source, feature, bag, exists, IS_MATRIX)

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
            id_index = low + done + lane
            present = done + lane < size
            value = read_ids.read_ids(source, feature, bag, id_index, present, IS_MATRIX)
            usable = present & read_ids.is_usable(feature, value)
            rows = _rows_as_read(buffers, first_rows, uniforms_ptr, value, usable, column, DIM, WIDE, BITS, READ)
            if len(temporary_rows) > 0:
                temporary_row = read_ids.FIRST_TEMPORARY - value
                is_temporary = present & (temporary_row >= 0) & (temporary_row < temporary_count)
                temporary_values = _rows_as_read(
                    temporary_rows, None, uniforms_ptr, temporary_row, is_temporary, column, DIM, WIDE, BITS, READ
                )
                rows = tl.where(stored_rows.by_row(is_temporary), temporary_values, rows)
                usable |= is_temporary
            if HAS_MAX:
                is_higher = (peak_at == source.length) | (rows > peak) | ((rows != rows) & (peak == peak))
                wins = stored_rows.by_row(usable) & is_higher
                peak = tl.where(wins, rows, peak)
                peak_at = tl.where(wins, stored_rows.by_row(feature.ids.first + id_index), peak_at)
            if WEIGHTED:
                rows *= stored_rows.by_row(read_ids.read_weights(source, feature, id_index, usable))
            partial += tl.sum(rows, 1, keep_dims=True)
            count += usable.to(tl.int32)
            done += IDS
        total += partial

    used = stored_rows.by_row(tl.sum(count, 1, keep_dims=True))
    if DIVIDES:
        total /= read_ids.divisor(feature, used.to(real))
    if HAS_MAX:
        top = rule.peak_along(peak, 1)
        if WINNERS:
            first = tl.min(tl.where((peak == top) | (peak != peak), peak_at, source.length), 1, keep_dims=True)
            total = tl.where(feature.pooling == MAX, first, -1)
        else:
            total = tl.where((feature.pooling == MAX) & (used > 0), top, total)
    return total


@triton.jit
def _report_faults(
    source: IdSource,
    reporting: read_ids.Reporting,
    program: tl.tensor,
    programs: tl.tensor,
    IS_MATRIX: tl.constexpr,
    REPORTS_IDS: tl.constexpr,
) -> None:
    """Reports bad ids and offsets, with the positions shared out among the programs.

    This is a separate pass, because checking ids while their rows are summed would take more registers.
    """
    first_offset = read_ids.start_of(source, 0, read_ids.OFFSETS, source.length)
    first = program.to(tl.int64) * _CHECKED_AT_ONCE + (0 if REPORTS_IDS else first_offset)
    while first < source.length:
        position = first.to(tl.int32) + tl.arange(0, _CHECKED_AT_ONCE)
        if REPORTS_IDS:
            feature = read_ids.read_feature(source, read_ids.owner(source, read_ids.VALUES, position))
            id_index = position - feature.ids.first
            exists = (id_index >= 0) & (id_index < feature.ids.count)
            if not IS_MATRIX:
                jagged = feature.offsets.count > 0
                exists &= ~jagged | (
                    id_index < read_ids.read_offset(source, feature, feature.offsets.count - 1, jagged)
                )
            bag = id_index // tl.maximum(read_ids.fixed_length(feature), 1)
            value = read_ids.read_ids(source, feature, bag, id_index, exists, IS_MATRIX)
            is_bad = exists & ~read_ids.is_usable(feature, value) & ~read_ids.is_padding(feature, value)
            read_ids.report_bad_ids(reporting, feature, value, is_bad)
        if not IS_MATRIX:  # noqa: SIM102  (one condition is for the compiler, and one for the device)
            if first + _CHECKED_AT_ONCE > first_offset:
                read_ids.report_bad_offsets(source, reporting, position)
        first += programs.to(tl.int64) * _CHECKED_AT_ONCE


@device_kernel(aligned=("buffers", "temporary_rows", "out_ptr"))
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
    temporary_rows: tl.tuple,  # empty unless the ids are translated
    temporary_count: tl.int64,
    total_rows: tl.int64,
    uniforms_ptr: tl.tensor,
    tables: tl.int32,
    out_ptr: tl.tensor,
    report: tl.int64,
    first_code: tl.int64,
    bad_ids_ptr: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BAGS: tl.constexpr,
    IDS: tl.constexpr,
    WIDE: tl.constexpr,
    STACKED: tl.constexpr,  # for each buffer, whether each member has a separate copy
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
    REPORTS_IDS: tl.constexpr,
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
    reporting = read_ids.Reporting(
        word_ptr=pointer_to(report, tl.int64), first_code=first_code, bad_ids_ptr=bad_ids_ptr
    )
    _report_faults(source, reporting, tl.program_id(0) % programs, programs, IS_MATRIX, REPORTS_IDS)

    column = tl.arange(0, BLOCK_DIM)[None, None, :]
    bags_each = tl.cdiv(bags, features)
    start = tl.program_id(0) % programs * bags_a_program
    stop = tl.minimum(start + bags_a_program, bags)
    # A joined bag's address follows from its number alone, so that a bad header cannot give two bags the same one.
    number = start // bags_each if JOINED_WIDTH else _feature_of_bag(source, start, bags_each)
    while (start < stop) & (number < features):
        feature = read_ids.read_feature(source, number)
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
            temporary_rows=temporary_rows,
            temporary_count=temporary_count,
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
            first_column = feature.joined_column // ALIGNMENT * ALIGNMENT
            first_index = (member * bags_each + start - first_bag) * JOINED_WIDTH + first_column
            # One address and constant steps from it take fewer registers than an address for each bag.
            index = first_index + tl.arange(0, BAGS)[:, None].to(tl.int64) * JOINED_WIDTH
        else:
            index = (member * bags + output) * DIM
        tl.store(
            out_ptr + stored_rows.by_row(index) + column, result, mask=stored_rows.by_row(output < end) & (column < DIM)
        )
        start = tl.maximum(start, end)
        number += 1


@kept_with_group
def _pool_launcher(
    group: Group,
    device: torch.device,
    _stream: int,
    *,
    tile: tiles.BagTile,
    stacked: tuple[bool, ...],
    weighted: bool,
    winners: bool,
    has_temporary_rows: bool,  # which the kernel reads from the length of a tuple
) -> Launcher:
    rows = group.rows.for_lookup
    return Launcher(
        pool_kernel,
        device,
        tiles.warps_for(rows.dim),
        DIM=rows.dim,
        BLOCK_DIM=tiles.block_dim(rows.dim),
        BAGS=tile.bags,
        IDS=tile.ids,
        WIDE=rows.wide,
        STACKED=stacked,
        BITS=rows.bits,
        READ=rows.read and rule.constants(rows.read.body, rows.dim, len(rows.wide)),
        UNIFORMS=len(rows.read.prelude.outputs) if rows.read else 0,
        IS_MATRIX=bool(group.matrix_features),
        JOINED_WIDTH=0 if winners else group.joined_width,
        ALIGNMENT=tiles.activation_alignment(group),
        WEIGHTED=weighted,
        DIVIDES=group.divides,
        HAS_MAX=group.has_max,
        WINNERS=winners,
        REPORTS_IDS=not group.is_translated and not all(table.skip_bad_ids for table in group.tables),
    )


class CudaLookup:
    """Runs `pool_kernel` for calls like `like`. With `winners`, it stores the position of each maximum instead."""

    def __init__(self, like: Operands, bags: int, winners: bool = False) -> None:
        buffers_read = len(like.group.rows.for_lookup.buffers)
        self.buffers = slice(buffers_read)
        self.temporary_rows = slice(len(like.buffers), len(like.buffers) + buffers_read)
        self.has_uniforms = like.group.rows.read is not None
        self.by_length = read_ids.ForEachLength(
            like, bags, functools.partial(_plan_pooling, bags=bags, winners=winners)
        )

    def __call__(
        self, out: Tensor, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, *buffers: Tensor
    ) -> None:
        arguments, (launch, programs) = self.by_length(counters, hyper, ids, weights, *buffers)
        arguments.update(buffers=buffers[self.buffers], temporary_rows=buffers[self.temporary_rows], out_ptr=out)
        if self.has_uniforms:
            call = Operands.of(self.by_length.group, self.by_length.members, counters, hyper, ids, weights)
            arguments["uniforms_ptr"] = rule.uniforms_for_reading(call)
        launch(programs, arguments, out, *buffers)


def _plan_pooling(like: Operands, source: read_ids.IdArguments, *, bags: int, winners: bool) -> tuple[Launcher, int]:
    """Returns the launcher and its number of programs, and adds the arguments that stay the same to `source`."""
    group, device = like.group, like.ids.device
    tile = tiles.bag_tile(tiles.lookup_rows(group), source.length // max(bags, 1))
    # A program takes features one after another, so where they have few bags it gets few.
    bags_a_program = max(min(tile.bags, tiles.divided_up(bags, len(group.features))), 1)
    source.fixed.update(
        bags_a_program=bags_a_program,
        temporary_count=source.length,
        total_rows=group.total_rows,
        uniforms_ptr=like.ids.new_empty(0, dtype=group.rows.compute_dtype),
        tables=len(group.tables),
    )
    buffers_read = like.buffers[: len(group.rows.for_lookup.buffers)]
    launcher = _pool_launcher(
        group,
        device,
        stream_of(device),
        tile=tile,
        stacked=tuple(member_stride(buffer, like.members) > 0 for buffer in buffers_read),
        weighted=source.is_weighted,
        winners=winners,
        has_temporary_rows=bool(like.temporary_rows),
    )
    return launcher, math.prod(like.members) * tiles.divided_up(bags, bags_a_program)
