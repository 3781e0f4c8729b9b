"""Decides from a graph what each of its updates may do with its buffers.

Compiled loops read memory directly and would crash on a snapshot. So a buffer is taken only if it and the update's
result are used by nothing but our operators, which handle snapshots, and the graph's inputs and outputs.
"""

from __future__ import annotations

from operator import getitem
from typing import cast

from torch.fx import GraphModule, Node

from pure_embed_kernels.operators import ops
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.reference.key_index import find
from pure_embed_kernels.reference.read_rows import gather

from .._history.take_or_copy import Access

# For each of our operators, which argument holds the buffers.
_BUFFERS_ARGUMENT: dict[object, int] = {ops.lookup: 1, ops.update: 1, ops.row_sums: 1, gather: 0, find: 0}


def _buffers_of(update: Node) -> list[Node]:
    return cast(list[Node], update.args[1])


def _producing_update(node: Node) -> Node | None:
    """Returns the update that `node` is a result of, if there is one."""
    source = cast(Node, node.args[0]) if node.target is getitem else None
    return source if source is not None and source.target is ops.update else None


def _updates_of(buffer: Node) -> list[Node]:
    return [user for user in buffer.users if user.target is ops.update]


def _results_for(update: Node, index: int) -> list[Node]:
    return [user for user in update.users if user.target is not getitem or user.args[1] == index]


def _is_used_only_as_a_buffer(node: Node, user: Node) -> bool:
    if user.op == "output":
        return node.op != "placeholder"
    if user.target not in _BUFFERS_ARGUMENT:
        return False
    others = [argument for i, argument in enumerate(user.args) if i != _BUFFERS_ARGUMENT[user.target]]
    return node not in pytree.tree_leaves((others, user.kwargs))


def _earliest_fork(buffer: Node) -> Node | None:
    """Returns the oldest of `buffer` and its ancestors from which two updates branch."""
    fork = None
    ancestor = buffer
    while True:
        if len(_updates_of(ancestor)) > 1:
            fork = ancestor
        update = _producing_update(ancestor)
        if update is None:
            return fork
        ancestor = _buffers_of(update)[cast(int, ancestor.args[1])]


def _possible_snapshots(buffer: Node) -> list[Node]:
    """Returns the nodes that may be snapshots once `buffer` is taken. After a fork, that is all its descendants."""
    fork = _earliest_fork(buffer)
    if fork is None:
        return [buffer]
    family = [fork]
    for node in family:
        for update in _updates_of(node):
            family += _results_for(update, _buffers_of(update).index(node))
    return family


def _updates_in_a_branch(module: GraphModule) -> bool:
    """Whether a subgraph updates. It may find a table full, and `scan` then reruns the graph on the same buffers."""
    _, *subgraphs = (graph_module for graph_module in module.modules() if isinstance(graph_module, GraphModule))
    return any(node.target is ops.update for graph_module in subgraphs for node in graph_module.graph.nodes)


def _access(update: Node, index: int) -> Access:
    buffer = _buffers_of(update)[index]
    if buffer.op != "placeholder" and _producing_update(buffer) is None:
        return Access.COPY
    for node in (*_possible_snapshots(buffer), *_results_for(update, index)):
        if not all(_is_used_only_as_a_buffer(node, user) for user in node.users):
            return Access.COPY
    return Access.TAKE if any(user > update for user in buffer.users) else Access.LAST_USE


def access_to(update: Node, module: GraphModule | None) -> list[int]:
    """Returns an `Access` for each buffer. `module` is the update's, or None if that is only a part of the program."""
    count = len(_buffers_of(update))
    if module is None:
        return [int(Access.COPY)] * count
    most = Access.TAKE if _updates_in_a_branch(module) else Access.LAST_USE
    return [int(min(_access(update, index), most)) for index in range(count)]


def earlier_readers(update: Node) -> list[Node]:
    users = dict.fromkeys(user for buffer in _buffers_of(update) for user in buffer.users)
    return [user for user in users if user < update and user.target in _BUFFERS_ARGUMENT]
