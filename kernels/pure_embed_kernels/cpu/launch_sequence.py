"""Runs the launches of a whole step, or of many steps, in one call from Python.

A step first does all that only reads the tables, which includes sorting its ids. Only then do its rules write.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from numba import int64, uint8

from ..call.counters import STEP
from .arguments import CLAIMED, CLAIMED_BY_RULE, Block, Call, Status, arguments_at, call_at, words
from .drivers import Body, inline
from .intrinsics import call_address, call_in_parallel, copy_bytes, pointer, unpack
from .launch import kernel, parallel_address
from .sort import UpdateArguments
from .update import has_hot_row

# The kinds of launch: one that cannot fail, one that checks ids, and the sort of an update, whose rule runs last.
PLAIN, CHECKING, UPDATE = range(3)
# Why a call has returned.
DONE, BAD_IDS, LOG_IS_FULL = range(3)
_PHASE, _HAS_BLOCK_SUMS, _ONLY_HOT_BLOCKS = map(
    UpdateArguments._fields.index, ("phase", "has_block_sums", "only_hot_blocks")
)
_has_hot_row = inline(has_hot_row)


class Location(NamedTuple):
    """An address that each call gives anew."""

    slot: int  # which of the call's addresses
    offset: int  # in bytes from there


ARENA = 0  # the slot of the memory that only the launches see


class PlannedLaunch(NamedTuple):
    kind: int
    kernel: int
    is_parallel: bool
    template: Block  # of its arguments
    patches: Mapping[int, Location] = {}  # by the number of the word that gets it
    block_at: int = 0  # where in the arena each step puts its copy of the template
    rule: int = 0
    counters: int = 0  # how many an update steps for each member. Of several groups, only the first does that


class _Launch(NamedTuple):
    """A `PlannedLaunch` as machine code reads it."""

    kind: int
    kernel: int
    is_parallel: int
    template: int
    template_bytes: int
    patches: int
    patch_count: int
    block_at: int
    rule: int
    counters: int


class Repeat(NamedTuple):
    """What happens to the slots after each step."""

    copies: Sequence[tuple[Location, int, int]]  # from where, to which slot, and how many bytes
    advances: Sequence[tuple[int, int]]  # a slot, and the bytes by which it moves on
    swaps: Sequence[tuple[int, int]]


class SequenceArguments(NamedTuple):
    """The slots follow these."""

    outcome: int
    steps_done: int
    steps: int  # with 0, one step runs without its rules
    launches: int
    launch_count: int
    parallel: int
    team: int
    copies: int = 0
    copy_count: int = 0
    advances: int = 0
    advance_count: int = 0
    swaps: int = 0
    swap_count: int = 0


OUTCOME, STEPS_DONE, STEPS = range(3)
FIRST_SLOT = len(SequenceArguments._fields)
_LAUNCH_BYTES = 8 * len(_Launch._fields)


@inline
def _start(own: SequenceArguments, function: int, block: int, is_parallel: bool) -> None:
    if is_parallel:
        call_in_parallel(own.parallel, function, block, own.team)
    else:
        call_address(function, block)


@inline
def _count_step(call: Call, update: UpdateArguments, counters: int) -> None:
    for member in range(call.members):
        new = update.new_counters + member * update.new_counters_stride
        copy_bytes(new, call.counters + member * call.counters_stride, 8 * counters)
        if not update.has_where or pointer(update.where + member * update.where_stride, uint8)[0]:
            pointer(new, int64)[STEP] += 1


@inline
def _prepare(own: SequenceArguments, slots: int, launch: _Launch) -> int:
    addresses, patches = pointer(slots, int64), pointer(launch.patches, int64)
    block = addresses[ARENA] + launch.block_at
    copy_bytes(block, launch.template, launch.template_bytes)
    for patch in range(launch.patch_count):
        pointer(block, int64)[patches[3 * patch]] = addresses[patches[3 * patch + 1]] + patches[3 * patch + 2]
    if launch.counters:
        _count_step(call_at(block), unpack(arguments_at(block), UpdateArguments), launch.counters)
    _start(own, launch.kernel, block, launch.is_parallel)
    if launch.kind == PLAIN:
        return DONE
    for phase in range(1, unpack(block, Status).phases):
        pointer(arguments_at(block), int64)[_PHASE] = phase
        pointer(block, int64)[CLAIMED] = 0
        _start(own, launch.kernel, block, launch.is_parallel)
    return BAD_IDS if unpack(block, Status).failed else DONE


@inline
def _has_room(block: int) -> bool:
    update = unpack(arguments_at(block), UpdateArguments)
    entries = unpack(block, Status).distinct * (call_at(block).members // max(update.sorts, 1))
    return not update.has_log or pointer(update.log_filled, int64)[0] + entries <= update.log_capacity


@inline
def _write(own: SequenceArguments, rule: int, block: int) -> None:
    call, threads = call_at(block), unpack(arguments_at(block), UpdateArguments).rule_threads
    if _has_hot_row(unpack(block, Status).hot, threads, call.members * call.length):
        fields = pointer(arguments_at(block), int64)
        fields[_HAS_BLOCK_SUMS] = fields[_ONLY_HOT_BLOCKS] = 1
        _start(own, rule, block, True)
        fields[_ONLY_HOT_BLOCKS] = pointer(block, int64)[CLAIMED_BY_RULE] = 0
    _start(own, rule, block, threads > 1)


@inline
def _move_on(own: SequenceArguments, slots: int) -> None:
    addresses = pointer(slots, int64)
    for number in range(own.copy_count):
        copy = pointer(own.copies + 32 * number, int64)
        copy_bytes(addresses[copy[2]], addresses[copy[0]] + copy[1], copy[3])
    for number in range(own.advance_count):
        advance = pointer(own.advances + 16 * number, int64)
        addresses[advance[0]] += advance[1]
    for number in range(own.swap_count):
        swap = pointer(own.swaps + 16 * number, int64)
        addresses[swap[0]], addresses[swap[1]] = addresses[swap[1]], addresses[swap[0]]


def run_steps() -> Body:
    def body(address: int) -> None:
        own, results, slots = unpack(address, SequenceArguments), pointer(address, int64), address + 8 * FIRST_SLOT
        while True:
            for number in range(own.launch_count):
                results[OUTCOME] = _prepare(own, slots, unpack(own.launches + number * _LAUNCH_BYTES, _Launch))
                if results[OUTCOME] != DONE:
                    return
            if not own.steps:
                return
            for number in range(own.launch_count):
                launch = unpack(own.launches + number * _LAUNCH_BYTES, _Launch)
                if launch.kind == UPDATE and not _has_room(pointer(slots, int64)[ARENA] + launch.block_at):
                    results[OUTCOME] = LOG_IS_FULL
                    return
            for number in range(own.launch_count):
                launch = unpack(own.launches + number * _LAUNCH_BYTES, _Launch)
                if launch.kind == UPDATE:
                    _write(own, launch.rule, pointer(slots, int64)[ARENA] + launch.block_at)
            _move_on(own, slots)
            results[STEPS_DONE] += 1
            if results[STEPS_DONE] == own.steps:
                return

    return body


class LaunchSequence:
    """It keeps alive all that its arguments point to, apart from the slots. `run` takes the address of those."""

    def __init__(self, launches: Sequence[PlannedLaunch], team: int, repeat: Repeat | None = None) -> None:
        self.launches = launches
        self.arrays: list[array[int]] = []
        repeat = repeat or Repeat((), (), ())
        self.arguments = SequenceArguments(
            outcome=DONE,
            steps_done=0,
            steps=0,
            launches=self._table([self._described(launch) for launch in launches]),
            launch_count=len(launches),
            parallel=parallel_address(),
            team=team,
            copies=self._table((*source, slot, size) for source, slot, size in repeat.copies),
            copy_count=len(repeat.copies),
            advances=self._table(repeat.advances),
            advance_count=len(repeat.advances),
            swaps=self._table(repeat.swaps),
            swap_count=len(repeat.swaps),
        )
        self.run = kernel(run_steps).serial

    def _table(self, rows: Iterable[Sequence[int]]) -> int:
        block, address = words([number for row in rows for number in row])
        self.arrays.append(block)
        return address

    def _described(self, launch: PlannedLaunch) -> _Launch:
        return _Launch(
            kind=launch.kind,
            kernel=launch.kernel,
            is_parallel=launch.is_parallel,
            template=ctypes.addressof(launch.template),
            template_bytes=ctypes.sizeof(launch.template),
            patches=self._table((word, *location) for word, location in launch.patches.items()),
            patch_count=len(launch.patches),
            block_at=launch.block_at,
            rule=launch.rule,
            counters=launch.counters,
        )
