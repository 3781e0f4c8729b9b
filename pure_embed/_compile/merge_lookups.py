"""A pass over a graph that merges a module's lookups into one call, which writes their rows side by side.

A module looks each of its tables up separately, and a call costs as much as the rows of a small batch. The module then
mostly concatenates the rows. Kernels can do that as they write them, and undo it as they read their gradient.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from pure_embed_kernels.call.header import HEADER_WIDTH, FeatureSizes, write_header
from pure_embed_kernels.call.layout import FeatureLayout, Group, Layout
from pure_embed_kernels.call.layout_json import encode, parse, text_of
from pure_embed_kernels.compiler.operations import VIEWS
from pure_embed_kernels.operators import ops
from pure_embed_kernels.private_torch.symbolic import fake_mode_of

_FILLED = torch.ops.aten.full.default, torch.ops.aten.zeros.default


class _Source(NamedTuple):
    """What a lookup reads."""

    tables: str  # the group, as text and without features
    buffers: tuple[Node, ...]
    hyper: Node


class _PlainLookup(NamedTuple):
    """A lookup that can be merged, because it has one feature and no per-id weights."""

    node: Node
    rows: Node  # its result
    source: _Source
    feature: FeatureLayout
    header: list[Node | int]
    values: Node
    offsets: list[Node]  # empty unless the ids are jagged
    no_weights: Node
    counters: Node


def join_lookups(graph: Graph) -> None:
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depth_before = max((depths[operand] for operand in node.all_input_nodes), default=0)
        depths[node] = depth_before + 1 if node.target is ops.lookup else depth_before
    # Lookups cannot depend on each other if equally many lie before each.
    for depth in sorted(set(depths.values())):
        by_state: dict[Hashable, list[_PlainLookup]] = collections.defaultdict(list)
        for node in graph.find_nodes(op="call_function", target=ops.lookup):
            if depths.get(node) == depth and (lookup := _as_lookup(node)):
                by_state[lookup.counters].append(lookup)
        for lookups in by_state.values():
            _join_all(graph, lookups)
    for update in graph.find_nodes(op="call_function", target=ops.update):
        _join_gradients(update)
    _share_empty_weights(graph)
    graph.eliminate_dead_code()


def _as_lookup(node: Node) -> _PlainLookup | None:
    """Returns None for a lookup that cannot be merged. A sharded one cannot, as all ranks must make the same calls."""
    text, buffers, operands, counters, _ = cast(tuple[str, list[Node], list[Node], Node, object], node.args)
    groups = parse(text).groups
    if len(groups) != 1 or len(groups[0].features) != 1 or len(node.users) != 1 or _example(node)[0].dim() != 2:
        return None
    (group,) = groups
    if group.matrix_features or group.joined_width or group.sharding:
        return None
    hyper, ids, weights = operands
    pack = cast(Node, ids.args[0]) if ids.target is operator.getitem else None
    if pack is None or pack.target is not ops.pack or not statically_known_true(_example(weights).numel() == 0):
        return None
    header, (values, *offsets) = cast(tuple[list[Node | int], list[Node]], pack.args)
    source = _Source(text_of(dataclasses.replace(group, features=())), tuple(buffers), hyper)
    (rows,) = node.users
    return _PlainLookup(node, rows, source, group.features[0], header, values, offsets, weights, counters)


def _example(node: Node) -> Any:
    return node.meta["val"]


def _compute_example(node: Node) -> None:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), _example)
    with fake_mode_of(args):
        node.meta["val"] = cast(Any, node.target)(*args, **kwargs)


def renew_examples_of_views(node: Node) -> None:
    """Recomputes the examples of a node's views, because each refers to the memory of a parent that was replaced."""
    for user in node.users:
        if (user.target in VIEWS or user.target is operator.getitem) and not free_unbacked_symbols(_example(user)):
            _compute_example(user)
            renew_examples_of_views(user)


class _NewNodes:
    """Adds calls before a node. Their arguments may be nodes, or what earlier calls have returned."""

    def __init__(self, before: Node) -> None:
        self.graph = before.graph
        self.tracer = GraphAppendingTracer(self.graph)
        self.old = set(self.graph.nodes)
        self.insertion = self.graph.inserting_before(before)

    def __enter__(self) -> Self:
        self.insertion.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        """Gives the new nodes the example values that a compiler needs."""
        self.insertion.__exit__(*error)
        for node in self.graph.nodes:
            if node not in self.old:
                _compute_example(node)

    def with_proxies(self, arguments: Any) -> Any:
        return torch.fx.map_arg(arguments, lambda node: cast(Any, Proxy(node, self.tracer)))

    def call(self, target: Callable[..., object], *arguments: object) -> Any:
        """Returns a `Proxy`. That can be indexed, which its declared type does not allow."""
        return self.tracer.create_proxy("call_function", target, self.with_proxies(arguments), {})


def _join_all(graph: Graph, lookups: list[_PlainLookup]) -> None:
    by_rows = {lookup.rows: lookup for lookup in lookups}
    for user in dict.fromkeys(user for rows in list(by_rows) for user in rows.users):
        if _concatenates_lookups(user, by_rows):
            _replace(graph, [by_rows.pop(rows) for rows in cast(list[Node], user.args[0])], concatenation=user)
    if len(by_rows) > 1:
        _replace(graph, list(by_rows.values()), concatenation=None)


def _concatenates_lookups(node: Node, by_rows: dict[Node, _PlainLookup]) -> bool:
    if node.target is not torch.ops.aten.cat.default or node.args[1:] not in ((1,), (-1,)):
        return False
    operands = cast(list[Node], node.args[0])
    is_only_user = all(rows in by_rows and len(rows.users) == 1 for rows in operands)
    are_distinct = len(set(operands)) == len(operands)
    return is_only_user and are_distinct and {_example(rows).dtype for rows in operands} == {_example(node).dtype}


def _replace(graph: Graph, lookups: Sequence[_PlainLookup], concatenation: Node | None) -> None:
    width = 0
    if concatenation is not None:
        with_columns = []
        for lookup in lookups:
            with_columns.append(lookup._replace(feature=lookup.feature._replace(joined_column=width)))
            width += _example(lookup.rows).shape[1]
        lookups = with_columns
    by_source: dict[_Source, list[_PlainLookup]] = collections.defaultdict(list)
    # An update orders its features in this way too, so the two can share their packed ids.
    for lookup in sorted(lookups, key=lambda lookup: (lookup.feature.table, lookup.feature.counter)):
        by_source[lookup.source].append(lookup)
    with _NewNodes(before=max(lookup.node for lookup in lookups)) as new:
        results = _add_merged_call(new, by_source, width)

    replaced = [concatenation] if concatenation else [lookup.rows for lookup in itertools.chain(*by_source.values())]
    for old, result in zip(replaced, results, strict=True):
        old.replace_all_uses_with(result.node)
        renew_examples_of_views(result.node)
    if concatenation is not None:
        graph.erase_node(concatenation)
    for lookup in lookups:
        graph.erase_node(lookup.rows)
        graph.erase_node(lookup.node)
    _move_readers_behind([result.node for result in results])


def _move_readers_behind(new_nodes: Sequence[Node]) -> None:
    """The merged call stands where the last lookup did, so the readers of earlier lookups must move behind it."""
    last = max(new_nodes)
    early: set[Node] = set()
    unvisited = list(new_nodes)
    while unvisited:
        found = {user for user in unvisited.pop().users if user < last and user not in early}
        early |= found
        unvisited += found
    for node in sorted(early, reverse=True):
        last.append(node)


def _add_merged_call(new: _NewNodes, by_source: dict[_Source, list[_PlainLookup]], joined_width: int) -> list[Proxy]:
    """Adds the merged lookup, and returns the joined rows, or else the rows of each lookup."""

    def sizes_of(lookup: _PlainLookup) -> FeatureSizes:
        numbers = new.with_proxies(lookup.header)
        starts, ends = numbers[:HEADER_WIDTH], numbers[HEADER_WIDTH:]
        return FeatureSizes(*(end - start for start, end in zip(starts, ends, strict=True)))

    groups: list[Group] = []
    buffers: list[Node] = []
    operands: list[Node | Proxy] = []
    starts = []
    for source, lookups in by_source.items():
        sizes = list(map(sizes_of, lookups))
        values = [lookup.values for lookup in lookups]
        offsets = [tensor for lookup in lookups for tensor in lookup.offsets]
        features = tuple(each.feature for each in lookups)
        groups.append(dataclasses.replace(parse(source.tables).groups[0], features=features, joined_width=joined_width))
        buffers += source.buffers
        operands += source.hyper, new.call(ops.pack, write_header(sizes), values + offsets)[0], lookups[0].no_weights
        starts.append([0, *itertools.accumulate(each.outputs for each in sizes)])

    bags = [starts[0][1]] if joined_width else [group_starts[-1] for group_starts in starts]
    outputs = new.call(ops.lookup, _layout_text(groups), buffers, operands, lookups[0].counters, bags)
    if joined_width:
        return [outputs[0]]
    results = []
    for group_index, group_starts in enumerate(starts):
        rows = outputs[group_index]
        results += [
            new.call(torch.ops.aten.slice.Tensor, rows, 0, start, end)
            for start, end in itertools.pairwise(group_starts)
        ]
    return results


def _layout_text(groups: Sequence[Group]) -> str:
    """Encodes a layout. The graph's key in the cache has been made by now, so the layout needs no revision."""
    return encode(Layout(tuple(groups)), revision="")


def _join_gradients(update: Node) -> None:
    """Passes one matrix in place of gradients that are its columns, each of which would have to be copied."""
    layout, grads = parse(cast(str, update.args[0])), cast(list[Node], update.args[4])
    if len(grads) < 2 or _example(update)[-1].dim() != 1:
        return
    base = _sliced_from(grads[0])
    columns = [_first_column(grad, base) for grad in grads]
    if None in columns:
        return
    width = math.prod(_example(base).shape[1:])
    remaining_columns = iter(columns)
    groups = [
        dataclasses.replace(
            group,
            features=tuple(feature._replace(joined_column=next(remaining_columns) or 0) for feature in group.features),
            joined_width=width,
        )
        for group in layout.groups
    ]
    with _NewNodes(before=update) as new:
        matrix = new.call(torch.ops.aten.reshape.default, base, [-1, width])
    update.update_arg(0, _layout_text(groups))
    update.update_arg(4, [matrix.node])


def _sliced_from(node: Node) -> Node:
    """Returns the tensor that a gradient is a slice of, or else the gradient."""
    is_a_slice = node.target in (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor)
    return cast(Node, node.args[0]) if is_a_slice else node


def _first_column(grad: Node, base: Node) -> int | None:
    """Returns where a gradient starts in each row of `base`, if it is a range of its columns."""
    if grad is base or _sliced_from(grad) is not base or grad.args[1] not in (1, 1 - _example(base).dim()):
        return None
    sizes, start = _example(base).shape[1:], grad.args[2]
    if not all(type(size) is int for size in (*sizes, start)) or grad.args[4:] not in ((), (1,)):
        return None
    return range(sizes[0])[cast(int, start)] * math.prod(sizes[1:])


def _share_empty_weights(graph: Graph) -> None:
    """Has all calls without per-id weights share one empty tensor, as each would otherwise allocate one."""
    firsts: dict[tuple[torch.dtype, torch.device], Node] = {}
    for node in [node for node in graph.nodes if node.target in _FILLED]:
        is_an_operand = all(user.target in (ops.lookup, ops.update) for user in node.users)
        if is_an_operand and node.args[0] == [0]:
            first = firsts.setdefault((_example(node).dtype, _example(node).device), node)
            if first is not node:
                node.replace_all_uses_with(first)
