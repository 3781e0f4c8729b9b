"""Compiles a graph with the library's own compiler, and runs it on states that have a history."""

from __future__ import annotations

import contextlib
import operator
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from pure_embed_kernels import ops
from pure_embed_kernels.back_ends import BACK_ENDS
from pure_embed_kernels.compiler.operations import decomposed
from pure_embed_kernels.compiler.planning import StepPlan
from pure_embed_kernels.compiler.program import CompiledGraph
from pure_embed_kernels.compiler.whole_step import NotPlanned, WholeStep
from pure_embed_kernels.cpu.sequence import DONE, OUTCOME
from pure_embed_kernels.cpu.update import CpuUpdate
from pure_embed_kernels.places import folders_used, place_of
from pure_embed_kernels.tracer_private import in_aten_operations

from .._history import access, direct
from .._history.last_use import access_to
from .._history.rewind import pin
from .cpu_passes import drop_copies, make_gradients_contiguous, pack_once
from .joining import join_lookups

# A plan takes as long to make as several steps. So if sizes keep changing, the further ones go without.
_MOST_PLANS = 16


def compile_graph(module: GraphModule, examples: Sequence[object]) -> Callable[..., Any]:
    return in_aten_operations(module, examples, decomposed(), _compile)


def _compile(module: GraphModule, is_inference: bool, is_guarded: bool) -> Callable[..., Sequence[Any]]:
    graph = module.graph
    drop_copies(graph)
    if is_inference:
        join_lookups(graph)
    pack_once(graph)
    updates = graph.find_nodes(op="call_function", target=ops.update)
    accesses = [access_to(update, module if is_inference else None) for update in updates]
    for update, own in zip(updates, accesses, strict=True):
        update.target = ops.scheduled_update
        update.args = *update.args, own
        make_gradients_contiguous(update)
    program = CompiledGraph(module, stand_ins=direct.STAND_INS, checks_inputs=not is_guarded)
    if is_guarded:
        with contextlib.suppress(NotPlanned):
            return PlannedGraph(WholeStep(program))
    return program.run


class PlannedGraph:
    """A graph that needs Python only to hand its buffers over."""

    def __init__(self, step: WholeStep) -> None:
        self.step = step
        self.plans: dict[Hashable, StepPlan | None] = {}
        self.is_static = not step.program.schedule.symbols

    def plan_for(self, inputs: Sequence[Any], at_any_cost: bool = False) -> StepPlan | None:
        if folders_used and any(place_of(inputs[place]) for place in self.step.table_places):
            return None
        sizes = () if self.is_static else self.step.sizes_in(inputs)
        key = sizes, torch.get_num_threads(), BACK_ENDS.get("cpu")
        if key in self.plans:
            return self.plans[key]
        has_room = len(self.plans) < _MOST_PLANS
        if not has_room and not at_any_cost:
            return None
        try:
            plan = StepPlan(self.step, inputs)
        except NotPlanned:
            plan = None
        if has_room:
            self.plans[key] = plan
        return plan

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        step, plan = self.step, self.plan_for(inputs)
        if plan is None:
            return step.program.run(*inputs)
        made = list(map(operator.call, plan.allocators))
        arena = plan.new_arena()
        if not _prepare(step, plan, arena, inputs, made):
            return step.program.run(*inputs)  # which says what is wrong. Nothing has been written
        start = arena.data_ptr()
        for layout, site, places, own_access, groups in plan.updates:
            changes: list[Any] = [
                CpuUpdate(template, type(template.block).from_address(start + block_at), held=None)
                for template, _, block_at in groups
            ]
            made += access.write_prepared(layout, site, [inputs[place] for place in places], changes, own_access)
        return step.outputs(*inputs, *made)


def _prepare(step: WholeStep, plan: StepPlan, arena: Tensor, inputs: Sequence[Any], made: Sequence[Tensor]) -> bool:
    """Does all but write to the tables, and returns whether the ids were good."""
    tensors = list(inputs)
    for place in step.table_places:
        tensors[place] = pin(tensors[place])
    given = tensors if len(tensors) == len(step.input_places) else map(tensors.__getitem__, step.input_places)
    arguments = array("q", [*plan.sequence.arguments, *map(Tensor.data_ptr, (arena, *given, *made))])
    plan.sequence.run(arguments.buffer_info()[0])
    return arguments[OUTCOME] == DONE
