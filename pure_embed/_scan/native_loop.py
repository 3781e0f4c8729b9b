"""Runs many steps of a `scan` in each call of machine code, if the step calls nothing but the library's kernels."""

from __future__ import annotations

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

from .._base.locking import with_locks
from .._compile.cpu_backend import PlannedGraph
from .._compile.graph_cache import ObservedCall
from .._history.rewind import pin
from .._history.scan_history import LoopHistory, owned_by_loops
from .._history.undo_store import locks_of
from .batches import Outputs, Slices

# A *stretch* is the steps of one call. Python sees Ctrl-C only between calls, and so many ids take well under 0.1 s.
_IDS_PER_CALL = 1 << 21


def run_native_steps(
    call: ObservedCall, before: Sequence[object], step_input: Sequence[object], slices: Slices, outputs: Outputs
) -> list[object]:
    """Runs the remaining steps in machine code, and returns the last state's leaves.

    `call` is the last step, which wrote in place. `before` and `step_input` are the leaves and the batch that it got.
    No step runs if Python must take part. The run stops before a step with a bad id, which the caller then runs.
    """
    after, _, _, output_leaves = call.result
    if not isinstance(call.compiled, PlannedGraph):
        return after
    try:
        loop = _NativeLoop(call.compiled, call, slices, outputs)
        loop.feed(step_input)
        loop.carry(before, after)
        loop.collect(output_leaves)
    except NotPlanned:
        return after
    return loop.run(after)


class _UpdatedGroup:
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
        """Returns how many log entries are needed by the step that was last sorted in the arena."""
        block = type(self.block).from_address(arena.data_ptr() + self.group.block_at)
        return block.distinct * self.group.template.copies


class _NativeLoop:
    """The slots and launches with which a planned step repeats.

    The tracer's code moves tensors between a step and its graph, so they are told apart by identity.
    """

    def __init__(self, graph: PlannedGraph, call: ObservedCall, slices: Slices, outputs: Outputs) -> None:
        plan = graph.plan_for(call.inputs, even_if_not_kept=True)
        if plan is None:
            raise NotPlanned
        self.step = graph.step
        self.plan = plan
        self.slices = slices
        self.outputs = outputs
        self.arena = plan.new_arena()
        inputs = list(call.inputs)
        self.targets = self._targets(inputs)
        written = {index for update in plan.updates for index in update.buffers}
        self.pins = [pin(inputs[index]) for index in self.step.table_inputs if index not in written]
        self.tensors = [self.arena, *(inputs[index] for index in self.step.tensor_inputs)]
        self.input_slots = {id(tensor): slot for slot, tensor in enumerate(self.tensors)}
        self.tensors += [allocate() for allocate in plan.allocators]
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.views = dict(zip(map(id, call.outputs), self.step.program.schedule.outputs, strict=True))
        self.copies: list[tuple[Location, int, int]] = []
        self.advances: list[tuple[int, int]] = []
        self.swaps: list[tuple[int, int]] = []
        self.spares: dict[int, Tensor] = {}  # by the `id` of a leaf, the tensor that every other step writes it to

    def _targets(self, inputs: Sequence[object]) -> list[_UpdatedGroup]:
        targets = []
        for update in self.plan.updates:
            identities = [id(inputs[index]) for index in update.buffers]
            owned = owned_by_loops.get(identities[0])
            if owned is None or owned.identities != identities:
                raise NotPlanned
            for group, (buffers, history) in zip(update.groups, owned.targets, strict=True):
                require(history is None or history.is_bounded)
                targets.append(
                    _UpdatedGroup(group, self.plan.sequence.launches[group.launch].template, buffers, history)
                )
        return targets

    def _new_slot(self, address: int) -> int:
        self.addresses.append(address)
        return len(self.addresses) - 1

    def _move_along(self, slot: int, stack: Tensor) -> None:
        """Points a slot at the next step's slice of `stack`, and has it advance by one slice after each step."""
        step_bytes = stack.stride(0) * stack.itemsize
        self.addresses[slot] = stack.data_ptr() + self.outputs.done * step_bytes
        self.advances.append((slot, step_bytes))

    def feed(self, step_input: Sequence[object]) -> None:
        """Has each step read its slice of the batches."""
        for leaf, stack in zip(step_input, self.slices.items, strict=True):
            if id(leaf) in self.input_slots:
                self._move_along(self.input_slots[id(leaf)], stack)

    def _location_of(self, result: Tensor) -> Location:
        view = self.views.get(id(result))
        if not isinstance(view, View) or view.memory not in self.step.slots or not result.is_contiguous():
            raise NotPlanned
        return Location(self.step.slots[view.memory], self.plan.sizes.number(view.offset) * view.memory.dtype.itemsize)

    def carry(self, before: Sequence[object], after: Sequence[Any]) -> None:
        """Passes the state on. Each leaf that a step makes has two tensors, which take turns as input and output."""
        changed = {id(leaf): new for leaf, new in zip(before, after, strict=True) if leaf is not new}
        for old_id, new in changed.items():
            slot, offset = self._location_of(new)
            is_new_memory = slot > len(self.step.given) and all(slot not in pair for pair in self.swaps)
            require(is_new_memory and offset == 0 and self.tensors[slot].nbytes == new.nbytes)
            spare = self.spares[id(new)] = new.new_empty(new.shape)
            self.addresses[slot] = spare.data_ptr()
            input_slot = self.input_slots.get(old_id) or self._new_slot(0)
            self.addresses[input_slot] = new.data_ptr()
            self.swaps.append((input_slot, slot))

    def collect(self, output_leaves: Sequence[Any]) -> None:
        """Has each step copy its outputs into their stacks."""
        require(self.outputs.is_in_first_order)
        for leaf, stack in zip(output_leaves, self.outputs.stacks, strict=True):
            if stack is not None:
                slot = self._new_slot(0)
                self._move_along(slot, stack)
                self.copies.append((self._location_of(leaf), slot, leaf.nbytes))

    def run(self, leaves: list[object]) -> list[object]:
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
            with_locks(locks, self._run_stretch, sequence, arguments)
        is_odd = (self.outputs.done - first) % 2
        return [self.spares.get(id(leaf), leaf) for leaf in leaves] if is_odd else leaves

    def _run_stretch(self, sequence: LaunchSequence, arguments: array[int]) -> None:
        steps_left = self.outputs.steps - self.outputs.done
        for target in self.targets:
            target.make_room(target.entries_needed(self.arena) if arguments[OUTCOME] == LOG_IS_FULL else 0)
        arguments[STEPS] = min(steps_left, 1 + _IDS_PER_CALL // (1 + self.plan.work))
        arguments[STEPS_DONE] = 0
        sequence.run(arguments.buffer_info()[0])
        self.outputs.done += arguments[STEPS_DONE]
