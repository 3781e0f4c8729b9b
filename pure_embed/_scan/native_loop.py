"""Runs many steps of a `scan` in each call of machine code, if the step calls nothing but the library's kernels."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pure_embed_kernels.compiler.expressions import View
from pure_embed_kernels.compiler.planning import PlannedGroup
from pure_embed_kernels.compiler.whole_step import NotPlanned, require
from pure_embed_kernels.cpu.arguments import Block
from pure_embed_kernels.cpu.launch_sequence import (
    BAD_IDS,
    LOG_IS_FULL,
    OUTCOME,
    STEPS,
    STEPS_DONE,
    LaunchSequence,
    Location,
    Repeat,
)
from pure_embed_kernels.cpu.update import set_targets
from pure_embed_kernels.memory.allocation import CPU

from .._base.locking import under
from .._compile.cpu_backend import PlannedGraph
from .._compile.graph_cache import ObservedCall
from .._history.rewind import pin
from .._history.scan_history import LoopHistory, owned_by_loops
from .._history.undo_store import locks_of
from .batches import Outputs, Slices

# Python sees Ctrl-C only between two calls. So many ids take some hundredths of a second.
_IDS_IN_A_STRETCH = 1 << 21


def run_stretches(
    call: ObservedCall, before: list[Any], piece: Sequence[Any], slices: Slices, outputs: Outputs
) -> list[Any]:
    """Takes the last step, which wrote in place, and the leaves and batch that it got. Returns the last leaves.

    It runs no step if Python must take part, and stops before one with a bad id, which the caller then runs.
    """
    after, _, _, output_leaves = call.result
    if not isinstance(call.compiled, PlannedGraph):
        return after
    try:
        stretches = _Stretches(call.compiled, call, slices, outputs)
        stretches.feed(piece)
        stretches.carry(before, after)
        stretches.collect(output_leaves)
    except NotPlanned:
        return after
    return stretches.run(after)


class _Target:
    """One group of an update, with the arguments of this scan."""

    def __init__(self, group: PlannedGroup, block: Block, buffers: list[Tensor], history: LoopHistory | None) -> None:
        self.group = group
        self.block = type(block).from_buffer_copy(block)
        self.buffers = buffers
        self.history = history

    def make_room(self, entries: int) -> None:
        log = None if self.history is None else self.history.log_for(self.group.template.group.rows, entries, CPU)
        set_targets(self.block, self.buffers, log)

    def entries_needed(self, arena: Tensor) -> int:
        """Those of the step that was last sorted in the arena."""
        block = type(self.block).from_address(arena.data_ptr() + self.group.block_at)
        return block.distinct * self.group.template.copies


class _Stretches:
    """The tracer's code moves tensors between a step and its graph, so they are told apart by identity."""

    def __init__(self, graph: PlannedGraph, call: ObservedCall, slices: Slices, outputs: Outputs) -> None:
        plan = graph.plan_for(call.inputs, at_any_cost=True)
        if plan is None:
            raise NotPlanned
        self.step = graph.step
        self.plan = plan
        self.slices = slices
        self.outputs = outputs
        self.arena = plan.new_arena()
        inputs = list(call.inputs)
        self.targets = self._targets(inputs)
        written = {place for update in plan.updates for place in update.buffers}
        self.pins = [pin(inputs[place]) for place in self.step.table_places if place not in written]
        self.tensors = [self.arena, *(inputs[place] for place in self.step.input_places)]
        self.input_slots = {id(tensor): slot for slot, tensor in enumerate(self.tensors)}
        self.tensors += map(operator.call, plan.allocators)
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.views = dict(zip(map(id, call.outputs), self.step.program.schedule.outputs, strict=True))
        self.copies: list[tuple[Location, int, int]] = []
        self.advances: list[tuple[int, int]] = []
        self.swaps: list[tuple[int, int]] = []
        self.spares: dict[int, Tensor] = {}  # by the `id` of a leaf, the tensor that every other step writes it to

    def _targets(self, inputs: Sequence[Any]) -> list[_Target]:
        targets = []
        for update in self.plan.updates:
            identities = [id(inputs[place]) for place in update.buffers]
            owned = owned_by_loops.get(identities[0])
            if owned is None or owned.identities != identities:
                raise NotPlanned
            for group, (buffers, history) in zip(update.groups, owned.targets, strict=True):
                require(history is None or history.is_bounded)
                targets.append(_Target(group, self.plan.sequence.launches[group.launch].template, buffers, history))
        return targets

    def _new_slot(self, address: int) -> int:
        self.addresses.append(address)
        return len(self.addresses) - 1

    def _move_along(self, slot: int, stack: Tensor) -> None:
        step_bytes = stack.stride(0) * stack.itemsize
        self.addresses[slot] = stack.data_ptr() + self.outputs.done * step_bytes
        self.advances.append((slot, step_bytes))

    def feed(self, piece: Sequence[Any]) -> None:
        for leaf, stack in zip(piece, self.slices.items, strict=True):
            if id(leaf) in self.input_slots:
                self._move_along(self.input_slots[id(leaf)], stack)

    def _location_of(self, result: Tensor) -> Location:
        view = self.views.get(id(result))
        if not isinstance(view, View) or view.memory not in self.step.slots or not result.is_contiguous():
            raise NotPlanned
        return Location(self.step.slots[view.memory], self.plan.sizes.number(view.offset) * view.memory.dtype.itemsize)

    def carry(self, before: Sequence[Any], after: Sequence[Any]) -> None:
        """Each leaf that a step makes anew has two tensors, which take turns as input and as output."""
        changed = {id(old): new for old, new in zip(before, after, strict=True) if old is not new}
        for old, new in changed.items():
            slot, offset = self._location_of(new)
            is_new_memory = slot > len(self.step.given) and all(slot not in pair for pair in self.swaps)
            require(is_new_memory and offset == 0 and self.tensors[slot].nbytes == new.nbytes)
            spare = self.spares[id(new)] = new.new_empty(new.shape)
            self.addresses[slot] = spare.data_ptr()
            input_slot = self.input_slots.get(old) or self._new_slot(0)
            self.addresses[input_slot] = new.data_ptr()
            self.swaps.append((input_slot, slot))

    def collect(self, output_leaves: Sequence[Any]) -> None:
        require(self.outputs.is_in_first_order)
        for leaf, stack in zip(output_leaves, self.outputs.stacks, strict=True):
            if stack is not None:
                slot = self._new_slot(0)
                self._move_along(slot, stack)
                self.copies.append((self._location_of(leaf), slot, leaf.nbytes))

    def run(self, leaves: list[Any]) -> list[Any]:
        launches = list(self.plan.sequence.launches)
        for target in self.targets:
            launches[target.group.launch] = launches[target.group.launch]._replace(template=target.block)
        sequence = LaunchSequence(
            launches, self.plan.sequence.arguments.team, Repeat(self.copies, self.advances, self.swaps)
        )
        arguments = array("q", [*sequence.arguments, *self.addresses])
        locks = list(locks_of(target.history.record.store for target in self.targets if target.history))
        first = self.outputs.done
        while self.outputs.done < self.outputs.steps and arguments[OUTCOME] != BAD_IDS:
            under(locks, self._run_stretch, sequence, arguments)
        is_odd = (self.outputs.done - first) % 2
        return [self.spares.get(id(leaf), leaf) for leaf in leaves] if is_odd else leaves

    def _run_stretch(self, sequence: LaunchSequence, arguments: array[int]) -> None:
        steps_left = self.outputs.steps - self.outputs.done
        for target in self.targets:
            target.make_room(target.entries_needed(self.arena) if arguments[OUTCOME] == LOG_IS_FULL else 0)
        arguments[STEPS] = min(steps_left, 1 + _IDS_IN_A_STRETCH // (1 + self.plan.work))
        arguments[STEPS_DONE] = 0
        sequence.run(arguments.buffer_info()[0])
        self.outputs.done += arguments[STEPS_DONE]
