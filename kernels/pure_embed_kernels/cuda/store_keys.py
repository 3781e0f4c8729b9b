"""Sorts an update's unseen keys, gives them rows and first values, and enters them in the index.

torch sorts the keys, `mark_kernel` marks the first of each admitted one with its table, and torch sorts the marks.
That leaves the new keys at the front, in order of table and key.

The host does not know how many there are. To avoid waiting for the device, it assumes that every id since its last
check was a new key, and checks again only when that estimate passes a table's capacity.
"""

import operator
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..call import descriptors, key_index, key_kernels, row_format
from ..call.capacity import Fill, known_fill, read_fill, record_fill
from ..call.counters import SEED, STEP
from ..call.key_kernels import NEW_HEIGHT, Found, KeyChange, NewKeys
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from ..memory.streams import stream_of
from ..reference.key_index import TorchKeys
from . import rule, stored_rows, tiles
from .find_keys import GREATEST_KEY, CudaFinder, head_word
from .launch import Arguments, Launcher, device_kernel
from .sort_keys import KEYS_A_PROGRAM, KEYS_WARPS

_SEED = tl.constexpr(SEED)
_STEP = tl.constexpr(STEP)
_FROZEN = tl.constexpr(row_format.FROZEN)
_INIT_SCALE = tl.constexpr(row_format.INIT_SCALE)
_INITIAL_ACCUMULATOR = tl.constexpr(row_format.INITIAL_ACCUMULATOR)
_STORED = tl.constexpr(key_index.STORED)
_REFUSED = tl.constexpr(key_index.REFUSED)
_INDEX_ROW_WORDS = tl.constexpr(key_index.INDEX_ROW_WORDS)
_INDEX_WIDTH = tl.constexpr(key_index.INDEX_ROW.width)
_NEXT = tl.constexpr(key_index.NEXT)
_INDEX_START = tl.constexpr(descriptors.INDEX_START)
_INDEX_ROWS = tl.constexpr(descriptors.INDEX_ROWS)
_COUNTS_AT = tl.constexpr(descriptors.COUNTS_AT)
_THRESHOLD = tl.constexpr(descriptors.THRESHOLD)
_KEY_SALT = tl.constexpr(descriptors.KEY_SALT)
_KEYED_WIDTH = tl.constexpr(descriptors.KEYED_WIDTH)
_ADMISSION_SALT = tl.constexpr(descriptors.ADMISSION_SALT)
_KEY = tl.constexpr(key_kernels.KEY)
_KEY_TABLE = tl.constexpr(key_kernels.KEY_TABLE)
_NEW_ROW = tl.constexpr(key_kernels.NEW_ROW)
_HEAD_ROW = tl.constexpr(key_kernels.HEAD_ROW)
_OLD_KEY_ROW = tl.constexpr(key_kernels.OLD_KEY_ROW)
_OLD_HEAD_ROW = tl.constexpr(key_kernels.OLD_HEAD_ROW)
_WARP = 32


@device_kernel()
def mark_kernel(
    listed_ptr: tl.tensor,  # the unseen keys
    keys_ptr: tl.tensor,  # sorted
    positions_ptr: tl.tensor,  # where each of those came from
    length: tl.int32,
    tables: tl.int32,
    descriptors_ptr: tl.tensor,
    hyper_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    new_counters_ptr: tl.tensor,
    where_ptr: tl.tensor,
    marks_ptr: tl.tensor,  # the table of each new key, and the number of tables for all else
    BLOCK: tl.constexpr,
    HYPER_COUNT: tl.constexpr,
    HAS_WHERE: tl.constexpr,
) -> None:
    tables_ptr = listed_ptr + _KEY_TABLE * length.to(tl.int64)
    sorted_index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = sorted_index < length
    key = tl.load(keys_ptr + sorted_index, mask=inside, other=GREATEST_KEY)
    table = tl.load(tables_ptr + tl.load(positions_ptr + sorted_index, mask=inside, other=0), mask=inside, other=tables)
    is_new = table < tables
    # The sort is stable, so repeats are neighbours. Other entries can lie only between repeats of `GREATEST_KEY`.
    earlier = sorted_index - 1
    is_looking = is_new & (earlier >= 0)
    while tl.max(is_looking.to(tl.int32)) > 0:
        is_looking &= tl.load(keys_ptr + earlier, mask=is_looking, other=0) == key
        earlier_table = tl.load(
            tables_ptr + tl.load(positions_ptr + earlier, mask=is_looking, other=0), mask=is_looking, other=-1
        )
        is_new &= earlier_table != table
        earlier -= 1
        is_looking &= (earlier_table == tables) & (earlier >= 0)

    is_new &= tl.load(hyper_ptr + table * HYPER_COUNT + _FROZEN, mask=is_new, other=1.0) == 0
    if HAS_WHERE:
        is_new &= tl.load(where_ptr) != 0
    descriptor_ptr = descriptors_ptr + table * _KEYED_WIDTH
    salt = tl.load(descriptor_ptr + _KEY_SALT) + _ADMISSION_SALT
    random_key = rule.table_key(tl.load(counters_ptr + _SEED), tl.load(counters_ptr + _STEP) + 1, salt)
    is_drawn = rule.absorb(rule.absorb(random_key, key >> 32), key).to(tl.int64) < tl.load(descriptor_ptr + _THRESHOLD)
    refused_ptr = new_counters_ptr + tl.load(descriptor_ptr + _COUNTS_AT) + _REFUSED
    tl.atomic_add(refused_ptr, 1, mask=is_new & ~is_drawn, sem="relaxed")
    tl.store(marks_ptr + sorted_index, tl.where(is_new & is_drawn, table, tables), mask=inside)


@triton.jit
def _entries_before(
    marks_ptr: tl.tensor,
    key_indices_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    length: tl.tensor,
    table: tl.tensor,
    key: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Returns how many new keys are of an earlier table or, unless `key` is None, are lower keys of this table."""
    low = tl.zeros(table.shape, tl.int32)
    count = length + 1
    while count > 1:
        probe = low + count // 2 - 1
        mark = tl.load(marks_ptr + probe, mask=mask, other=0)
        is_before = mark < table
        if key is not None:
            is_tied = mask & (mark == table)
            probed_key = tl.load(
                keys_ptr + tl.load(key_indices_ptr + probe, mask=is_tied, other=0), mask=is_tied, other=0
            )
            is_before |= is_tied & (probed_key < key)
        low = tl.where(is_before, probe + 1, low)
        count -= count // 2
    return low


@triton.jit
def _first_free_row(descriptor_ptr: tl.tensor, counters_ptr: tl.tensor, ONLY_NUMBERS: tl.constexpr) -> tl.tensor:
    if ONLY_NUMBERS:
        row = tl.load(descriptor_ptr + _INDEX_ROWS)
    else:
        row = tl.load(counters_ptr + tl.load(descriptor_ptr + _COUNTS_AT) + _STORED)
    return row


@device_kernel()
def number_kernel(
    listed_ptr: tl.tensor,  # the unseen keys
    keys_ptr: tl.tensor,
    marks_ptr: tl.tensor,  # sorted
    key_indices_ptr: tl.tensor,  # the index of each mark among the sorted keys
    length: tl.int32,
    tables: tl.int32,
    descriptors_ptr: tl.tensor,
    counters_ptr: tl.tensor,  # with the numbers of keys that are stored before these
    new_counters_ptr: tl.tensor,
    index_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    new_ptr: tl.tensor,
    BLOCK: tl.constexpr,
    ONLY_NUMBERS: tl.constexpr,
) -> None:
    """Each lane has two jobs. It finds the row of the key at one position, and it lists one of the new keys."""
    field_stride = length.to(tl.int64)
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = lane < length

    table = tl.load(listed_ptr + _KEY_TABLE * field_stride + lane, mask=inside, other=tables)
    is_unseen = table < tables
    if tl.max(is_unseen.to(tl.int32)) > 0:
        key = tl.load(listed_ptr + _KEY * field_stride + lane, mask=is_unseen, other=0)
        entry = _entries_before(marks_ptr, key_indices_ptr, keys_ptr, length, table, key, is_unseen)
        is_admitted = is_unseen & (tl.load(marks_ptr + entry, mask=is_unseen & (entry < length), other=-1) == table)
        sorted_index = tl.load(key_indices_ptr + entry, mask=is_admitted, other=0)
        is_admitted &= tl.load(keys_ptr + sorted_index, mask=is_admitted, other=0) == key
        number = entry - _entries_before(marks_ptr, key_indices_ptr, keys_ptr, length, table, None, is_admitted)
        row = _first_free_row(descriptors_ptr + table * _KEYED_WIDTH, counters_ptr, ONLY_NUMBERS) + number
        tl.store(ids_ptr + lane, row, mask=is_admitted)

    if not ONLY_NUMBERS:
        new_table = tl.load(marks_ptr + lane, mask=inside, other=tables)
        is_new = new_table < tables
        index_row = tl.full([BLOCK], -1, tl.int64)
        if tl.max(is_new.to(tl.int32)) > 0:
            new_key = tl.load(keys_ptr + tl.load(key_indices_ptr + lane, mask=is_new, other=0), mask=is_new, other=0)
            descriptor_ptr = descriptors_ptr + new_table * _KEYED_WIDTH
            first_row, capacity = tl.load(descriptor_ptr + _INDEX_START), tl.load(descriptor_ptr + _INDEX_ROWS)
            new_row = _first_free_row(descriptor_ptr, counters_ptr, False) + lane
            new_row -= _entries_before(marks_ptr, key_indices_ptr, keys_ptr, length, new_table, None, is_new)
            is_last = is_new & (tl.load(marks_ptr + lane + 1, mask=lane + 1 < length, other=tables) != new_table)
            tl.store(new_counters_ptr + tl.load(descriptor_ptr + _COUNTS_AT) + _STORED, new_row + 1, mask=is_last)
            is_new &= (new_row >= 0) & (new_row < capacity)  # users can change any leaf
            index_row = tl.where(is_new, first_row + new_row, -1)
            head = head_word(first_row, capacity, new_key) // _INDEX_ROW_WORDS
            tl.store(new_ptr + _KEY * field_stride + lane, new_key, mask=is_new)
            tl.store(new_ptr + _HEAD_ROW * field_stride + lane, head, mask=is_new)
            for word in tl.static_range(_INDEX_WIDTH):
                row_word = tl.load(index_ptr + index_row * _INDEX_WIDTH + word, mask=is_new, other=0)
                head_row_word = tl.load(index_ptr + head * _INDEX_WIDTH + word, mask=is_new, other=0)
                tl.store(new_ptr + (_OLD_KEY_ROW + word) * field_stride + lane, row_word, mask=is_new)
                tl.store(new_ptr + (_OLD_HEAD_ROW + word) * field_stride + lane, head_row_word, mask=is_new)
        tl.store(new_ptr + _NEW_ROW * field_stride + lane, index_row, mask=inside)
        tl.store(new_ptr + _KEY_TABLE * field_stride + lane, tl.where(is_new, new_table, tables), mask=inside)


@triton.jit
def _link(
    index_ptr: tl.tensor, descriptor_ptr: tl.tensor, index_row: tl.tensor, key: tl.tensor, mask: tl.tensor
) -> None:
    """Stores keys in the index and links them into their chains.

    Each lane leaves the higher of two links in a word and carries the lower one on. So a chain descends, whichever lane
    comes first.
    """
    words_ptr = index_ptr.to(tl.pointer_type(tl.int32))
    first_row, capacity = tl.load(descriptor_ptr + _INDEX_START), tl.load(descriptor_ptr + _INDEX_ROWS)
    tl.store(index_ptr + index_row * _INDEX_WIDTH, key, mask=mask)
    word = head_word(first_row, capacity, key)
    link = (index_row - first_row + 1).to(tl.int32)
    highest = capacity.to(tl.int32)  # it only falls, so even a damaged chain ends
    while tl.max(mask.to(tl.int32)) > 0:
        other = tl.atomic_max(words_ptr + word, link, mask=mask, sem="relaxed")
        higher, link = tl.maximum(other, link), tl.minimum(other, link)
        mask &= (link > 0) & (higher <= highest)
        word = (first_row + higher - 1) * _INDEX_ROW_WORDS + _NEXT
        highest = higher - 1


@device_kernel(aligned=("buffers",))
def store_kernel(
    listed_ptr: tl.tensor,  # the new keys or, for temporary rows, the unseen ones
    length: tl.int32,
    tables: tl.int32,
    descriptors_ptr: tl.tensor,
    hyper_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    index_ptr: tl.tensor,
    buffers: tl.tuple,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    IS_ACCUMULATOR: tl.constexpr,
    HYPER_COUNT: tl.constexpr,
    REAL: tl.constexpr,
    TEMPORARY: tl.constexpr,
) -> None:
    field_stride = length.to(tl.int64)
    first = tl.program_id(0) * BLOCK
    lane = first + tl.arange(0, BLOCK)
    lane_table = tl.load(listed_ptr + _KEY_TABLE * field_stride + lane, mask=lane < length, other=tables)
    has_key = lane_table < tables
    end = tl.max(tl.where(has_key, lane + 1, 0))
    if not TEMPORARY:
        index_row = tl.load(listed_ptr + _NEW_ROW * field_stride + lane, mask=has_key, other=0)
        lane_key = tl.load(listed_ptr + _KEY * field_stride + lane, mask=has_key, other=0)
        _link(index_ptr, descriptors_ptr + lane_table * _KEYED_WIDTH, index_row, lane_key, has_key)

    column = tl.arange(0, BLOCK_DIM)[None, :]
    while first < end:
        entry = first + tl.arange(0, ROWS)
        table = tl.load(listed_ptr + _KEY_TABLE * field_stride + entry, mask=entry < end, other=tables)
        wanted = table < tables
        row = (
            entry.to(tl.int64)
            if TEMPORARY
            else tl.load(listed_ptr + _NEW_ROW * field_stride + entry, mask=wanted, other=0)
        )
        key = tl.load(listed_ptr + _KEY * field_stride + entry, mask=wanted, other=0)
        salt = tl.load(descriptors_ptr + table * _KEYED_WIDTH + _KEY_SALT)
        end_ptr = hyper_ptr + (table + 1) * HYPER_COUNT
        width = stored_rows.by_row(2 * tl.load(end_ptr + _INIT_SCALE, mask=wanted, other=0.0)).to(REAL)
        accumulator = stored_rows.by_row(tl.load(end_ptr + _INITIAL_ACCUMULATOR, mask=wanted, other=0.0)).to(REAL)
        noise = rule.row_noise(tl.load(counters_ptr + _SEED), tl.zeros([], tl.int64), salt, key, column).to(REAL)
        weights = stored_rows.narrowed((noise * 2.0**-24 - 0.5) * width, buffers[0].dtype.element_ty)
        stored_rows.store_row(buffers[0], row, weights, wanted, column, DIM, True)
        for i in tl.static_range(1, len(buffers)):
            value = accumulator if IS_ACCUMULATOR[i] else tl.zeros_like(accumulator)
            stored_rows.store_row(buffers[i], row, value, wanted, column, DIM, WIDE[i])
        first += ROWS


@kept_with_group
def _mark_launcher(group: Group, device: torch.device, _stream: int, *, has_where: bool) -> Launcher:
    constants = {"BLOCK": KEYS_A_PROGRAM, "HYPER_COUNT": group.hyper_count, "HAS_WHERE": has_where}
    return Launcher(mark_kernel, device, KEYS_WARPS, **constants)


@kept_with_group
def _number_launcher(group: Group, device: torch.device, _stream: int, *, only_numbers: bool) -> Launcher:
    return Launcher(number_kernel, device, KEYS_WARPS, BLOCK=KEYS_A_PROGRAM, ONLY_NUMBERS=only_numbers)


@kept_with_group
def _store_launcher(group: Group, device: torch.device, _stream: int, *, temporary: bool) -> Launcher:
    rows = group.rows
    return Launcher(
        store_kernel,
        device,
        tiles.warps_for(rows.dim),
        BLOCK=_WARP * tiles.warps_for(rows.dim),  # an entry for each thread
        DIM=rows.dim,
        BLOCK_DIM=tiles.block_dim(rows.dim),
        ROWS=tiles.runs_in_a_tile(rows),
        WIDE=rows.wide,
        IS_ACCUMULATOR=tuple(map(row_format.is_accumulator, rows.buffers)),
        HYPER_COUNT=group.hyper_count,
        REAL=tl.float64 if rows.compute_dtype == torch.float64 else tl.float32,
        TEMPORARY=temporary,
    )


class CudaKeys:
    """The GPU's `KeyKernels`."""

    def __init__(self, like: Operands, bags: int) -> None:
        group, device = like.group, like.ids.device
        assert group.keying is not None
        self.group = group
        self.find: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Found] = CudaFinder(like, bags).find
        self.learned = group.rows.row_layouts[: len(group.rows.learned)]
        self.only_numbers = group.keying.unseen_keys is key_index.UnseenKeys.NUMBERED
        self.capacities = tuple(table.rows for table in group.tables)
        self.ids_by_table = _ids_by_table(like) if group.matrix_features else None
        self.fixed = {"tables": len(group.tables), "descriptors_ptr": descriptors.keyed_descriptors(group).on(device)}
        context = group, device, stream_of(device)
        self.mark = {has_where: _mark_launcher(*context, has_where=has_where) for has_where in (False, True)}
        self.number = _number_launcher(*context, only_numbers=self.only_numbers)
        self.store = _store_launcher(*context, temporary=False)
        self.write_temporary = _store_launcher(*context, temporary=True)
        self.stored_a_program = _WARP * tiles.warps_for(group.rows.dim)

    def _arguments(self, found: Found, counters: Tensor, hyper: Tensor) -> Arguments:
        return dict(
            self.fixed,
            listed_ptr=found.unseen,
            length=found.count,
            hyper_ptr=hyper,
            counters_ptr=counters,
            index_ptr=found.unseen,  # any pointer stands in for none
        )

    def first_values(self, found: Found, counters: Tensor, hyper: Tensor) -> list[Tensor]:
        values = [found.ids.new_empty((found.count, width), dtype=dtype) for width, dtype in self.learned]
        arguments = self._arguments(found, counters, hyper)
        arguments["buffers"] = tuple(values)
        self.write_temporary(tiles.divided_up(found.count, self.stored_a_program), arguments)
        return values

    def admit(
        self, found: Found, counters: Tensor, hyper: Tensor, where: Tensor | None, new_counters: Tensor
    ) -> "CudaAdmitted":
        arguments = self._arguments(found, counters, hyper)
        keys, positions = found.unseen[key_kernels.KEY].sort(stable=True)
        marks = keys.new_empty(found.count, dtype=torch.int32)
        arguments.update(
            keys_ptr=keys,
            positions_ptr=positions,
            new_counters_ptr=new_counters,
            where_ptr=keys if where is None else where,
            marks_ptr=marks,
        )
        programs = tiles.divided_up(found.count, KEYS_A_PROGRAM)
        self.mark[where is not None](programs, arguments)
        arguments["marks_ptr"], arguments["key_indices_ptr"] = marks.sort(stable=True)
        fits = self.only_numbers or self._fits_if_all_are_new(found, counters, new_counters)
        return CudaAdmitted(self, arguments, programs, fits)

    def _fits_if_all_are_new(self, found: Found, counters: Tensor, new_counters: Tensor) -> bool:
        capacities, most_stored = known_fill(self.group, counters)
        later = tuple(map(operator.add, most_stored, self.ids_by_table or [found.count] * len(capacities)))
        if not all(map(operator.le, later, self.capacities)):
            return False
        record_fill(self.group, counters, new_counters, Fill(capacities, later))
        return True

    @staticmethod
    def relink(index: Tensor, stored: int) -> None:
        TorchKeys.relink(index, stored)

    @staticmethod
    def mend(index: Tensor, change: KeyChange, keep: Callable[[Tensor], None]) -> None:
        TorchKeys.mend(index, change, keep)


def _ids_by_table(like: Operands) -> list[int]:
    """Returns the number of ids for each table, in a call whose ids are a matrix."""
    counts = [0] * len(like.group.tables)
    for feature in like.group.features:
        counts[feature.table] += like.ids.shape[-3] * like.ids.shape[-1]
    return counts


class CudaAdmitted:
    """The GPU's `Admitted`."""

    def __init__(self, keys: CudaKeys, arguments: Arguments, programs: int, is_known_to_fit: bool) -> None:
        self.keys = keys
        self.arguments = arguments
        self.programs = programs
        self.is_known_to_fit = is_known_to_fit

    def counts(self) -> list[int]:
        return self.arguments["marks_ptr"].bincount(minlength=len(self.keys.capacities) + 1)[:-1].tolist()

    def number(self, index: Tensor, ids: Tensor, new_counters: Tensor) -> NewKeys:
        group, length = self.keys.group, self.arguments["length"]
        new = ids.new_empty((NEW_HEIGHT, length))
        arguments = dict(self.arguments, index_ptr=index, ids_ptr=ids, new_ptr=new)
        if not self.is_known_to_fit:
            arguments["counters_ptr"] = new_counters.clone()  # in which any evictions have been counted
        self.keys.number(self.programs, arguments)
        if not self.is_known_to_fit:
            record_fill(group, self.arguments["counters_ptr"], new_counters, read_fill(group, new_counters))
        return NewKeys(new, group.rows)

    def store(self, buffers: Sequence[Tensor], new: NewKeys) -> None:
        keys = self.keys
        learned = tuple(buffers[: len(keys.learned)])
        arguments = dict(
            self.arguments, listed_ptr=new.listed, index_ptr=keys.group.named(buffers).index, buffers=learned
        )
        keys.store(tiles.divided_up(self.arguments["length"], keys.stored_a_program), arguments, *learned)
