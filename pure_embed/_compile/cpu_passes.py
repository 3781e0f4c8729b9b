"""Rewrites a graph so that the library's own compiler has less to do. Inductor has such passes of its own."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from pure_embed_kernels import ops
from pure_embed_kernels.compiler.examples import are_alike, example_of, is_plain
from pure_embed_kernels.compiler.operations import VIEWS
from pure_embed_kernels.torch_private import pytree

from .joining import renew_examples_of_views

aten = torch.ops.aten
_COPIES = aten.clone.default, aten.detach.default, aten.alias.default


def drop_copies(graph: Graph) -> None:
    """Nothing in a graph writes to a tensor, so a copy is needed only by what can tell where it lies."""
    needed = set().union(*(_storages_in(node.all_input_nodes) for node in graph.nodes if not _reads_only_values(node)))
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
    takes_an_offset = any(each.name == "storage_offset" for each in node.target._schema.arguments)  # type: ignore[union-attr]
    return not takes_an_offset and _storages_in([node]).isdisjoint(_storages_in(node.all_input_nodes))


def _storages_in(nodes: list[Node]) -> set[StorageWeakRef]:
    examples = pytree.tree_leaves(list(map(example_of, nodes)))
    strided = [each for each in examples if isinstance(each, Tensor) and each.layout == torch.strided]
    return {StorageWeakRef(each.untyped_storage()) for each in strided}


def pack_once(graph: Graph) -> None:
    """A lookup and its update each pack the same ids."""

    def source_of(node: Node) -> Any:
        if node.target not in VIEWS:
            return node
        return node.target, torch.fx.map_arg(node.args, source_of)

    firsts: dict[Hashable, Node] = {}
    for pack in graph.find_nodes(op="call_function", target=ops.pack):
        if any(reader.op == "output" for item in pack.users for reader in item.users):
            continue
        first = firsts.setdefault(torch.fx.map_arg(pack.args, source_of), pack)
        if first is not pack:
            pack.replace_all_uses_with(first)
            graph.erase_node(pack)


def make_gradients_contiguous(update: Node) -> None:
    """The kernel needs that, and a loop can write a gradient so in the first place."""
    graph, grads = update.graph, []
    for grad in cast(list[Node], update.args[4]):
        example = grad.meta["val"]
        if torch._prims_common.is_contiguous_or_false(example):
            grads.append(grad)
            continue
        with graph.inserting_before(update), example.fake_mode:
            copy = graph.call_function(aten.clone.default, (grad,), {"memory_format": torch.contiguous_format})
            copy.meta["val"] = example.new_empty(example.shape)
        grads.append(copy)
    update.update_arg(4, grads)
