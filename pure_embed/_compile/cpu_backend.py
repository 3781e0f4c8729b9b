"""Compiles a graph with the library's CPU compiler, and runs it on states that have a history."""

from __future__ import annotations

import contextlib
import operator
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from pure_embed_kernels.call.backend import PreparedUpdate
from pure_embed_kernels.compiler.examples import are_alike, example_of, is_plain
from pure_embed_kernels.compiler.operations import VIEWS, decomposed
from pure_embed_kernels.compiler.planning import StepPlan
from pure_embed_kernels.compiler.program import CompiledGraph
from pure_embed_kernels.compiler.whole_step import NotPlanned, WholeStep
from pure_embed_kernels.cpu.launch_sequence import DONE, OUTCOME
from pure_embed_kernels.cpu.update import CpuUpdate
from pure_embed_kernels.devices import BACK_ENDS
from pure_embed_kernels.memory.placement import folders_used, place_of
from pure_embed_kernels.operators import ops
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.operators import has_parameter
from pure_embed_kernels.private_torch.symbolic import is_surely_contiguous
from pure_embed_kernels.private_torch.tracer import in_aten_operations

from .._history import update_buffers
from .._history.rewind import pin
from . import stand_ins
from .last_use import access_to
from .merge_lookups import join_lookups, renew_examples_of_views

aten = torch.ops.aten
_COPIES = aten.clone.default, aten.detach.default, aten.alias.default


def drop_copies(graph: Graph) -> None:
    """Removes copies. Nothing in a graph writes to a tensor, so only a node that can see memory needs one."""
    needed: set[StorageWeakRef] = set()
    for node in graph.nodes:
        if not _reads_only_values(node):
            needed |= _storages_in(node.all_input_nodes)
    copies = [node for node in graph.nodes if node.target in _COPIES and needed.isdisjoint(_storages_in([node]))]
    for copy in copies:
        source = cast(Node, copy.args[0])
        if is_plain(example_of(source)) and are_alike(copy, source):
            copy.replace_all_uses_with(source)
            graph.erase_node(copy)
            renew_examples_of_views(source)


def _reads_only_values(node: Node) -> bool:
    if node.target in VIEWS or node.target is operator.getitem:
        return True
    if getattr(node.target, "namespace", None) not in ("aten", "prims", "pure_embed"):
        return False
    takes_an_offset = has_parameter(node.target, "storage_offset")
    return not takes_an_offset and _storages_in([node]).isdisjoint(_storages_in(node.all_input_nodes))


def _storages_in(nodes: list[Node]) -> set[StorageWeakRef]:
    examples = pytree.tree_leaves(list(map(example_of, nodes)))
    strided = [tensor for tensor in examples if isinstance(tensor, Tensor) and tensor.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in strided}


def pack_once(graph: Graph) -> None:
    """Merges calls of `pack` with the same arguments, because a lookup and its update each pack the same ids."""

    def source_of(node: Node) -> Any:
        if node.target not in VIEWS:
            return node
        return node.target, torch.fx.map_arg(node.args, source_of)

    first_packs: dict[Hashable, Node] = {}
    for pack in graph.find_nodes(op="call_function", target=ops.pack):
        if any(reader.op == "output" for item in pack.users for reader in item.users):
            continue
        first = first_packs.setdefault(torch.fx.map_arg(pack.args, source_of), pack)
        if first is not pack:
            pack.replace_all_uses_with(first)
            graph.erase_node(pack)


def make_gradients_contiguous(update: Node) -> None:
    """The kernel needs contiguous gradients, and a copy in the graph fuses with the loop that computes them."""
    graph, grads = update.graph, []
    for grad in cast(list[Node], update.args[4]):
        example = grad.meta["val"]
        if is_surely_contiguous(example):
            grads.append(grad)
            continue
        with graph.inserting_before(update), example.fake_mode:
            copy = graph.call_function(aten.clone.default, (grad,), {"memory_format": torch.contiguous_format})
            copy.meta["val"] = example.new_empty(example.shape)
        grads.append(copy)
    update.update_arg(4, grads)


# A plan takes as long to make as several steps. So if sizes keep changing, later sizes run without a plan.
_MOST_PLANS = 16


def compile_graph(module: GraphModule, examples: Sequence[object]) -> Callable[..., Sequence[object]]:
    return in_aten_operations(module, examples, decomposed(), _compile)


def _compile(module: GraphModule, is_inference: bool, is_guarded: bool) -> Callable[..., Sequence[object]]:
    graph = module.graph
    drop_copies(graph)
    if is_inference:
        join_lookups(graph)
    pack_once(graph)
    updates = graph.find_nodes(op="call_function", target=ops.update)
    accesses = [access_to(update, module if is_inference else None) for update in updates]
    for update, access in zip(updates, accesses, strict=True):
        update.target = ops.scheduled_update
        update.args = *update.args, access
        make_gradients_contiguous(update)
    program = CompiledGraph(module, stand_ins=stand_ins.STAND_INS, checks_inputs=not is_guarded)
    if is_guarded:
        with contextlib.suppress(NotPlanned):
            return PlannedGraph(WholeStep(program))
    return program.run


class PlannedGraph:
    """A graph that runs as one call of machine code, and needs Python only to hand its buffers over."""

    def __init__(self, step: WholeStep) -> None:
        self.step = step
        self.plans: dict[Hashable, StepPlan | None] = {}
        self.is_static = not step.program.schedule.symbols

    def plan_for(self, inputs: Sequence[Any], even_if_not_kept: bool = False) -> StepPlan | None:
        """Returns None if Python must run the graph. At most `_MOST_PLANS` plans are kept."""
        if folders_used and any(place_of(inputs[index]) for index in self.step.table_inputs):
            return None
        sizes = () if self.is_static else self.step.sizes_in(inputs)
        key = sizes, torch.get_num_threads(), BACK_ENDS.get("cpu")
        if key in self.plans:
            return self.plans[key]
        has_room = len(self.plans) < _MOST_PLANS
        if not has_room and not even_if_not_kept:
            return None
        try:
            plan = StepPlan(self.step, inputs)
        except NotPlanned:
            plan = None
        if has_room:
            self.plans[key] = plan
        return plan

    def __call__(self, *inputs: Any) -> Sequence[object]:
        step, plan = self.step, self.plan_for(inputs)
        if plan is None:
            return step.program.run(*inputs)
        results = list(map(operator.call, plan.allocators))
        arena = plan.new_arena()
        if not _prepare(step, plan, arena, inputs, results):
            return step.program.run(*inputs)  # this raises for the bad id. Nothing has been written yet
        start = arena.data_ptr()
        for layout, site, buffer_indices, access, groups in plan.updates:
            changes: list[PreparedUpdate] = [
                CpuUpdate(template, type(template.block).from_address(start + block_at), held=None)
                for template, _, block_at in groups
            ]
            results += update_buffers.write_prepared(
                layout, site, [inputs[index] for index in buffer_indices], changes, access
            )
        return step.outputs(*inputs, *results)


def _prepare(step: WholeStep, plan: StepPlan, arena: Tensor, inputs: Sequence[Any], results: Sequence[Tensor]) -> bool:
    """Runs all of the step but its writes to the tables, and returns whether the ids were valid."""
    tensors = list(inputs)
    for index in step.table_inputs:
        tensors[index] = pin(tensors[index])
    given = tensors if len(tensors) == len(step.tensor_inputs) else map(tensors.__getitem__, step.tensor_inputs)
    arguments = array("q", [*plan.sequence.arguments, *map(Tensor.data_ptr, (arena, *given, *results))])
    plan.sequence.run(arguments.buffer_info()[0])
    return arguments[OUTCOME] == DONE
