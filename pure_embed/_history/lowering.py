"""Teaches Inductor to run `update` as a hand-over, where the graph shows that to be safe.

Inductor's own kernels read memory directly and would crash on a snapshot. So a buffer is taken only if it and the
result meet nothing but our operators, which know of snapshots, and the graph's edges.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from pure_embed_kernels import collectives, fused, ops
from pure_embed_kernels.call.layout import parse
from pure_embed_kernels.torch_private import pytree

from . import handover
from .records import LOCK
from .snapshot import Snapshot, path_to_root

# For each of our operators, which argument holds the buffers.
_BUFFERS = {ops.lookup: 1, ops.update: 1, ops.row_sums: 1, ops.gather: 0}
has_traced = threading.Event()


def _only_meets_us(node: Node, may_leave: bool) -> bool:
    def is_ours(user: Node) -> bool:
        if user.op == "output":
            return may_leave
        others = [argument for i, argument in enumerate(user.args) if i != _BUFFERS.get(user.target)]
        return user.target in _BUFFERS and node not in pytree.tree_leaves((others, user.kwargs))

    return all(is_ours(user) for user in node.users)


def _right(update: Node, index: int) -> str:
    buffer: Node = update.args[1][index]  # type: ignore[index,assignment]
    is_input = buffer.op == "placeholder"
    is_result = buffer.target is getitem and buffer.args[0].target is ops.update  # type: ignore[union-attr]
    results = [user for user in update.users if user.target is not getitem or user.args[1] == index]
    # The edges of a subgraph, as under `torch.cond`, may be the parent's own buffers.
    is_whole_program = V.graph.is_inference and not V.graph.is_backward and not hasattr(V.graph, "parent")
    if V.graph.cpp_wrapper or not is_whole_program or not (is_input or is_result):
        return handover.COPY
    # A branch inside the graph turns one result into a snapshot, so every relative must be able to bear that.
    if not all(_only_meets_us(node, node.op != "placeholder") for node in {*_family(buffer), *results}):
        return handover.COPY
    return handover.LAST_USE if all(user <= update for user in buffer.users) else handover.TAKE


def _family(buffer: Node) -> list[Node]:
    """`buffer` and, if two updates branch from it or from a forebear, all that descends from there."""
    ancestor, fork = buffer, None
    while True:
        if sum(user.target is ops.update for user in ancestor.users) > 1:
            fork = ancestor
        update: Any = ancestor.args[0] if ancestor.target is getitem else None
        if update is None or update.target is not ops.update:
            break
        ancestor = update.args[1][ancestor.args[1]]
    family = [fork or buffer]
    for node in family if fork else ():
        for update in (user for user in node.users if user.target is ops.update):
            family += [result for result in update.users if result.args[1] == update.args[1].index(node)]
    return family


def _is_sharded(layout: Any) -> bool:
    return isinstance(layout, str) and any(group.sharding for group in parse(layout))


def _emit(operator: Any, direct: Callable[..., Any], *arguments: Any, after: Sequence[Node] = ()) -> list[Any]:
    outputs: Any = ir.FallbackKernel.create(operator, *arguments)
    if not outputs:
        return []
    kernel, earlier = outputs[0].inputs[0], [node.meta["pure_embed_kernel"] for node in after]
    V.graph.current_node.meta["pure_embed_kernel"] = kernel.get_name()
    if not V.graph.cpp_wrapper:
        # Past the dispatcher, whose own references would hide whether a buffer is shared.
        kernel.python_kernel_name = f"torch.ops.pure_embed.{direct.__name__}"
    if operator is ops.sum_over_ranks or _is_sharded(arguments[0]):
        # Ranks may have compiled different graphs, so only the program's order is one that they all share.
        collective = vars(V.graph).setdefault("pure_embed_collectives", [])
        earlier += collective[-1:]
        collective.append(kernel.get_name())
    V.graph.additional_buffer_deps[kernel.get_operation_name()].update(earlier)
    return [ir.TensorBox.create(output) for output in outputs]


def _direct(function: Callable[..., Any]) -> Callable[..., Any]:
    """Puts `function` where generated code, also from the disk cache, can name it."""
    setattr(torch.ops.pure_embed, function.__name__, function)
    return function


def _visiting(read: Callable[[Sequence[Tensor]], Any], buffers: Sequence[Tensor]) -> Any:
    """Reads buffers that an earlier update of the graph may have taken, and leaves the newest state the owner."""
    if Snapshot not in map(type, buffers):
        return read(handover.pinned(buffers))
    with LOCK:
        owners = [path_to_root(buffer)[-1] for buffer in buffers]
        result = read(handover.pinned(buffers))
        for owner in owners:
            handover.bring_back(owner)
        return result


@_direct
def direct_lookup(layout: str, buffers: Sequence[Tensor], operands: Any, counters: Tensor, bags: Any) -> list[Tensor]:
    return _visiting(lambda pins: fused.lookup(layout, pins, operands, counters, bags, checked=True), buffers)


@_direct
def direct_row_sums(layout: str, buffers: Sequence[Tensor], *others: Any) -> list[Tensor]:
    return _visiting(lambda pins: fused.row_sums(layout, pins, *others), buffers)


@_direct
def direct_gather(buffer: Tensor, index: Tensor) -> list[Tensor]:
    return _visiting(lambda pins: ops.gather_rows(pins[0], index), [buffer])


@_direct
def direct_pack(header: Sequence[int], parts: Sequence[Tensor]) -> list[Tensor]:
    return ops.join(header, parts)


@_direct
def direct_sum(tensors: Sequence[Tensor], group: str) -> list[Tensor]:
    return collectives.sum_over_ranks(tensors, group)


@_direct
def direct_update(*arguments: Any) -> list[Tensor]:
    if has_traced.is_set():
        # The compiler leaves its inputs in garbage cycles. That state would count as held, and its logs would pile up.
        has_traced.clear()
        gc.collect()
    return handover.update(*arguments)


def _lower_update(*arguments: Any) -> list[Any]:
    update = V.graph.current_node
    buffers: Any = update.args[1]
    rights = "".join(_right(update, index) for index in range(len(buffers)))
    # Nothing else tells the scheduler that the earlier readers of a buffer come first.
    earlier = dict.fromkeys(user for buffer in buffers for user in buffer.users)
    after = [user for user in earlier if user < update and user.target in _BUFFERS]
    outputs = _emit(ops.scheduled_update, direct_update, *arguments, rights, after=after)
    V.graph.never_reuse_buffers.update(output.get_name() for output in outputs[:-1])
    return outputs


def _register(operator: Any, lowering: Callable[..., Any]) -> None:
    register_lowering(operator, type_promotion_kind=None)(lowering)


_register(ops.update, _lower_update)
_register(ops.lookup, lambda *arguments: _emit(ops.lookup, direct_lookup, *arguments))
_register(ops.row_sums, lambda *arguments: _emit(ops.row_sums, direct_row_sums, *arguments))
_register(ops.gather, lambda *arguments: _emit(ops.gather, direct_gather, *arguments))
_register(ops.pack, lambda *arguments: _emit(ops.pack, direct_pack, *arguments))
_register(ops.sum_over_ranks, lambda *arguments: _emit(ops.sum_over_ranks, direct_sum, *arguments))
