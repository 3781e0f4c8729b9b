"""Tells Inductor how to call our operators, so that `update` takes its buffers where the graph shows that is safe."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import torch
from torch.fx import Node

from pure_embed_kernels.call.layout_json import parse
from pure_embed_kernels.define_operator import Operator
from pure_embed_kernels.operators import ops
from pure_embed_kernels.private_torch import inductor
from pure_embed_kernels.private_torch.inductor import Lowered
from pure_embed_kernels.reference.key_index import find
from pure_embed_kernels.reference.read_rows import gather

from . import stand_ins
from .last_use import access_to, earlier_readers


def _communicates(operator: Operator, first_argument: object) -> bool:
    return operator is ops.sum_over_ranks or (isinstance(first_argument, str) and parse(first_argument).is_sharded)


def _emit(
    operator: Operator, stand_in: Callable[..., object], *arguments: object, after: Sequence[Node] = ()
) -> list[Lowered]:
    """Schedules a call of `stand_in`, which does what `operator` does."""
    earlier = [node.meta["pure_embed_kernel"] for node in after]
    # Ranks may have compiled different graphs, so only the program's order of collectives is one that they all share.
    collectives: list[str] = (
        inductor.kept_with_graph("collectives", []) if _communicates(operator, arguments[0]) else []
    )
    name, outputs = inductor.schedule_call(
        operator, stand_ins.name_in_torch_ops(stand_in), arguments, after=earlier + collectives[-1:]
    )
    if name is not None:
        inductor.current_node().meta["pure_embed_kernel"] = name
        collectives.append(name)
    return outputs


def _lower_update(*arguments: object) -> list[Lowered]:
    update = inductor.current_node()
    access = access_to(update, inductor.whole_program())
    # Nothing else tells the scheduler that the earlier readers of a buffer come first.
    outputs = _emit(ops.scheduled_update, stand_ins.direct_update, *arguments, access, after=earlier_readers(update))
    inductor.never_reuse(outputs)
    return outputs


def _lower_pack(header: list[object], tensors: list[Lowered]) -> list[Lowered]:
    """Packs equal ids once. A lookup and its update each pack the same ids, and Inductor would not notice that."""
    numbers, nodes = cast(tuple[list[object], list[Node]], inductor.current_node().args)
    is_one_member = bool(header) and all(node.meta["val"].dim() == 1 for node in nodes)
    sources = list(map(_before_flattening, nodes)) if is_one_member else nodes
    packed: dict[Hashable, list[Lowered]] = inductor.kept_with_graph("packed", {})
    key = tuple(numbers), tuple(sources)
    if key not in packed and sources == nodes:
        packed[key] = _emit(ops.pack, ops.join, header, tensors)
    if key not in packed:
        given = [inductor.graph_input(source.name, tensor) for source, tensor in zip(sources, tensors, strict=True)]
        packed[key] = _emit(ops.scheduled_pack, ops.join_flattened, header, given)
    return packed[key]


def _before_flattening(node: Node) -> Node:
    """Returns the input of the graph that `node` is a view of, or else `node`."""
    if node.target not in (torch.ops.aten.view.default, torch.ops.aten.reshape.default):
        return node
    source = cast(Node, node.args[0])
    return source if source.op == "placeholder" and source.target == source.name else node


@functools.cache
def register() -> None:
    inductor.keep_reads_after_scatters()
    inductor.set_lowering(ops.update, _lower_update)
    inductor.set_lowering(ops.pack, _lower_pack)
    for operator in (ops.lookup, ops.row_sums, gather, find, ops.sum_over_ranks):
        lower = functools.partial(_emit, operator, stand_ins.STAND_INS[operator])
        inductor.set_lowering(operator, lower)
