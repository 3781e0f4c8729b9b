"""Teaches Inductor to run `update` as a hand-over, where the graph shows that to be safe."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from pure_embed_kernels import ops
from pure_embed_kernels.call.encoding import parse
from pure_embed_kernels.library import Operator
from pure_embed_kernels.reference.index import find
from pure_embed_kernels.reference.reading import gather

from . import direct
from .last_use import access_to, earlier_readers


def _is_whole_program() -> bool:
    """The edges of a subgraph, as under `torch.cond`, may be the parent's own buffers."""
    graph = V.graph
    return graph.is_inference and not graph.is_backward and not graph.cpp_wrapper and not hasattr(graph, "parent")


def _communicates(operator: Operator, first_argument: object) -> bool:
    return operator is ops.sum_over_ranks or (isinstance(first_argument, str) and parse(first_argument).is_sharded)


def _emit(
    operator: Operator, stand_in: Callable[..., object], *arguments: object, after: Sequence[Node] = ()
) -> list[Any]:
    """Schedules a call of `stand_in`, which does what `operator` does."""
    outputs: Any = ir.FallbackKernel.create(operator, *arguments)  # type: ignore[arg-type]
    if not outputs:
        return []
    kernel = outputs[0].inputs[0]
    earlier = [node.meta["pure_embed_kernel"] for node in after]
    V.graph.current_node.meta["pure_embed_kernel"] = kernel.get_name()
    if not V.graph.cpp_wrapper:
        kernel.python_kernel_name = direct.name_in_torch_ops(stand_in)
    if _communicates(operator, arguments[0]):
        # Ranks may have compiled different graphs, so only the program's order is one that they all share.
        collective = vars(V.graph).setdefault("pure_embed_collectives", [])
        earlier += collective[-1:]
        collective.append(kernel.get_name())
    V.graph.additional_buffer_deps[kernel.get_operation_name()].update(earlier)
    _check_order(kernel, earlier)
    return [ir.TensorBox.create(output) for output in outputs]


def _check_order(kernel: Any, earlier: Sequence[str]) -> None:
    """A scheduler that ignored the order would have a `scan` read rows that it has written over, so that must fail."""
    too_late = vars(V.graph).setdefault("pure_embed_too_late", set())
    write_code = kernel.codegen

    def write_code_in_order(wrapper: object) -> None:
        if kernel.get_name() in too_late:
            raise RuntimeError("This version of Inductor does not keep the order of lookups and updates.")
        too_late.update(earlier)
        write_code(wrapper)

    kernel.codegen = write_code_in_order


def _lower_update(*arguments: object) -> list[Any]:
    update = V.graph.current_node
    access = access_to(update, cast(GraphModule, V.graph.module) if _is_whole_program() else None)
    # Nothing else tells the scheduler that the earlier readers of a buffer come first.
    outputs = _emit(ops.scheduled_update, direct.direct_update, *arguments, access, after=earlier_readers(update))
    V.graph.never_reuse_buffers.update(output.get_name() for output in outputs)
    return outputs


def _lower_pack(header: list[Any], parts: list[Any]) -> list[Any]:
    """A lookup and its update each pack the same ids, and Inductor would not notice that by itself."""
    numbers, nodes = cast(tuple[list[object], list[Node]], V.graph.current_node.args)
    is_one_member = bool(header) and all(node.meta["val"].dim() == 1 for node in nodes)
    sources = list(map(_before_flattening, nodes)) if is_one_member else nodes
    packed = vars(V.graph).setdefault("pure_embed_packed", {})
    key = tuple(numbers), tuple(sources)
    if key not in packed and sources == nodes:
        packed[key] = _emit(ops.pack, ops.join, header, parts)
    if key not in packed:
        given = [V.graph.graph_inputs.get(source.name, part) for source, part in zip(sources, parts, strict=True)]
        packed[key] = _emit(ops.scheduled_pack, ops.join_flattened, header, given)
    return packed[key]


def _before_flattening(node: Node) -> Node:
    """Returns the input of the graph that `node` is a view of, or else `node`."""
    if node.target not in (torch.ops.aten.view.default, torch.ops.aten.reshape.default):
        return node
    source = cast(Node, node.args[0])
    return source if source.op == "placeholder" and source.target == source.name else node


def _keep_reads_after_scatters() -> None:
    """Before torch 2.14, a CPU loop that was reshaped for a fusion could be moved ahead of a scatter that it reads.

    The derivative of an update is full of scatters, and came out wrong.
    """
    recompute = SchedulerNode.recompute_size_and_body

    @functools.wraps(recompute)
    def with_renames(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
        recompute(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    SchedulerNode.recompute_size_and_body = with_renames  # type: ignore[method-assign, assignment]


@functools.cache
def register() -> None:
    if torch.__version__ < "2.14":
        _keep_reads_after_scatters()
    register_lowering(ops.update, type_promotion_kind=None)(_lower_update)
    register_lowering(ops.pack, type_promotion_kind=None)(_lower_pack)
    for operator in (ops.lookup, ops.row_sums, gather, find, ops.sum_over_ranks):
        lower = functools.partial(_emit, operator, direct.STAND_INS[operator])
        register_lowering(operator, type_promotion_kind=None)(lower)
