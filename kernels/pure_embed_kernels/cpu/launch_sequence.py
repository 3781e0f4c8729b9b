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

# The roles of a launch: it cannot fail, or it checks ids, or it is the sort of an update, whose rule runs last.
PLAIN, CHECKING, UPDATE = range(3)
# Why a call has returned.
DONE, BAD_IDS, LOG_IS_FULL = range(3)
_PHASE = UpdateArguments._fields.index("phase")
_HAS_BLOCK_SUMS = UpdateArguments._fields.index("has_block_sums")
_ONLY_HOT_BLOCKS = UpdateArguments._fields.index("only_hot_blocks")
_has_hot_row = inline(has_hot_row)


class Location(NamedTuple):
    """An address that changes from call to call, given relative to one of the call's slots."""

    slot: int  # which of the call's addresses
    offset: int  # in bytes from there


ARENA = 0  # the slot of the memory that only the launches see


class PlannedLaunch(NamedTuple):
    role: int
    kernel: int
    is_parallel: bool
    template: Block  # its block of arguments, before the patches
    patches: Mapping[int, Location] = {}  # the addresses to put in, by their index among the block's words
    block_at: int = 0  # where in the arena each step puts its copy of the template
    rule: int = 0
    counters: int = 0  # how many counters each member has, if this launch counts the step. Only the first group's does


class _Launch(NamedTuple):
    """A `PlannedLaunch` as machine code reads it."""

    role: int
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
    """How the slots, and the memory that they point to, change after each step."""

    copies: Sequence[tuple[Location, int, int]]  # from where, to which slot, and how many bytes
    advances: Sequence[tuple[int, int]]  # a slot, and the bytes by which it moves on
    swaps: Sequence[tuple[int, int]]


class SequenceArguments(NamedTuple):
    """In the block, these are followed by the *slots*, which are the addresses that each call gives."""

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
def _start(args: SequenceArguments, function: int, block: int, is_parallel: bool) -> None:
    if is_parallel:
        call_in_parallel(args.parallel, function, block, args.team)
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
def _prepare(args: SequenceArguments, slots: int, launch: _Launch) -> int:
    """Fills in a launch's block and runs its kernel, which for an update is only the sort. Returns the outcome."""
    addresses, patches = pointer(slots, int64), pointer(launch.patches, int64)
    block = addresses[ARENA] + launch.block_at
    copy_bytes(block, launch.template, launch.template_bytes)
    for patch in range(launch.patch_count):
        pointer(block, int64)[patches[3 * patch]] = addresses[patches[3 * patch + 1]] + patches[3 * patch + 2]
    if launch.counters:
        _count_step(call_at(block), unpack(arguments_at(block), UpdateArguments), launch.counters)
    _start(args, launch.kernel, block, launch.is_parallel)
    if launch.role == PLAIN:
        return DONE
    for phase in range(1, unpack(block, Status).phases):
        pointer(arguments_at(block), int64)[_PHASE] = phase
        pointer(block, int64)[CLAIMED] = 0
        _start(args, launch.kernel, block, launch.is_parallel)
    return BAD_IDS if unpack(block, Status).failed else DONE


@inline
def _has_room(block: int) -> bool:
    """Returns whether a sorted update's rows fit in its undo log."""
    update = unpack(arguments_at(block), UpdateArguments)
    entries = unpack(block, Status).distinct * (call_at(block).members // max(update.sorts, 1))
    return not update.has_log or pointer(update.log_filled, int64)[0] + entries <= update.log_capacity


@inline
def _write(args: SequenceArguments, rule: int, block: int) -> None:
    """Runs the rule of a sorted update, after a launch that sums the blocks of hot rows if there are any."""
    call, threads = call_at(block), unpack(arguments_at(block), UpdateArguments).rule_threads
    if _has_hot_row(unpack(block, Status).hot, threads, call.members * call.length):
        fields = pointer(arguments_at(block), int64)
        fields[_HAS_BLOCK_SUMS] = fields[_ONLY_HOT_BLOCKS] = 1
        _start(args, rule, block, True)
        fields[_ONLY_HOT_BLOCKS] = pointer(block, int64)[CLAIMED_BY_RULE] = 0
    _start(args, rule, block, threads > 1)


@inline
def _advance_slots(args: SequenceArguments, slots: int) -> None:
    """Changes the slots for the next step, as `Repeat` describes."""
    addresses = pointer(slots, int64)
    for number in range(args.copy_count):
        copy = pointer(args.copies + 32 * number, int64)
        copy_bytes(addresses[copy[2]], addresses[copy[0]] + copy[1], copy[3])
    for number in range(args.advance_count):
        advance = pointer(args.advances + 16 * number, int64)
        addresses[advance[0]] += advance[1]
    for number in range(args.swap_count):
        swap = pointer(args.swaps + 16 * number, int64)
        addresses[swap[0]], addresses[swap[1]] = addresses[swap[1]], addresses[swap[0]]


def run_steps() -> Body:
    def body(address: int) -> None:
        args, results, slots = unpack(address, SequenceArguments), pointer(address, int64), address + 8 * FIRST_SLOT
        while True:
            for number in range(args.launch_count):
                results[OUTCOME] = _prepare(args, slots, unpack(args.launches + number * _LAUNCH_BYTES, _Launch))
                if results[OUTCOME] != DONE:
                    return
            if not args.steps:
                return
            for number in range(args.launch_count):
                launch = unpack(args.launches + number * _LAUNCH_BYTES, _Launch)
                if launch.role == UPDATE and not _has_room(pointer(slots, int64)[ARENA] + launch.block_at):
                    results[OUTCOME] = LOG_IS_FULL
                    return
            for number in range(args.launch_count):
                launch = unpack(args.launches + number * _LAUNCH_BYTES, _Launch)
                if launch.role == UPDATE:
                    _write(args, launch.rule, pointer(slots, int64)[ARENA] + launch.block_at)
            _advance_slots(args, slots)
            results[STEPS_DONE] += 1
            if results[STEPS_DONE] == args.steps:
                return

    return body


class LaunchSequence:
    """Launches in the layout that `run_steps` reads. It keeps alive all that they point to, apart from the slots.

    `run` takes the address of a copy of `arguments` that is followed by the slots.
    """

    def __init__(self, launches: Sequence[PlannedLaunch], team: int, repeat: Repeat | None = None) -> None:
        self.launches = launches
        self.arrays: list[array[int]] = []
        repeat = repeat or Repeat((), (), ())
        self.arguments = SequenceArguments(
            outcome=DONE,
            steps_done=0,
            steps=0,
            launches=self._store_words([self._encode(launch) for launch in launches]),
            launch_count=len(launches),
            parallel=parallel_address(),
            team=team,
            copies=self._store_words((*source, slot, size) for source, slot, size in repeat.copies),
            copy_count=len(repeat.copies),
            advances=self._store_words(repeat.advances),
            advance_count=len(repeat.advances),
            swaps=self._store_words(repeat.swaps),
            swap_count=len(repeat.swaps),
        )
        self.run = kernel(run_steps).serial

    def _store_words(self, rows: Iterable[Sequence[int]]) -> int:
        block, address = words([number for row in rows for number in row])
        self.arrays.append(block)
        return address

    def _encode(self, launch: PlannedLaunch) -> _Launch:
        return _Launch(
            role=launch.role,
            kernel=launch.kernel,
            is_parallel=launch.is_parallel,
            template=ctypes.addressof(launch.template),
            template_bytes=ctypes.sizeof(launch.template),
            patches=self._store_words((word, *location) for word, location in launch.patches.items()),
            patch_count=len(launch.patches),
            block_at=launch.block_at,
            rule=launch.rule,
            counters=launch.counters,
        )
