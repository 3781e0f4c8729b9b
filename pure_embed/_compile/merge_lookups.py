"""A pass over a compiled graph that gives the kernels a module's lookups as one call, with joined rows.

A module looks each of its tables up by itself, and a call costs as much as the rows of a small batch. It then mostly
puts the rows side by side, which kernels can do as they write them, and undo as they read their gradient.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import operator
from collections.abc import Hashable, Sequence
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
    """It has one feature, and no per-id weights."""

    node: Node
    rows: Node  # its result
    source: _Source
    feature: FeatureLayout
    header: list[Node | int]
    parts: list[Node]  # the values, and any offsets
    no_weights: Node
    counters: Node


def join_lookups(graph: Graph) -> None:
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depths[node] = max(map(depths.__getitem__, node.all_input_nodes), default=0) + (node.target is ops.lookup)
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
    """Returns None for one that stays as it is. Those of sharded tables do, as all ranks must make the same calls."""
    text, buffers, operands, counters, _ = cast(tuple[str, list[Node], list[Node], Node, object], node.args)
    groups = parse(text).groups
    if len(groups) != 1 or len(groups[0].features) != 1 or len(node.users) != 1 or _value(node)[0].dim() != 2:
        return None
    (group,) = groups
    if group.matrix_features or group.joined_width or group.sharding:
        return None
    hyper, ids, weights = operands
    pack = cast(Node, ids.args[0]) if ids.target is operator.getitem else None
    if pack is None or pack.target is not ops.pack or not statically_known_true(_value(weights).numel() == 0):
        return None
    header, parts = cast(tuple[list[Node | int], list[Node]], pack.args)
    source = _Source(text_of(dataclasses.replace(group, features=())), tuple(buffers), hyper)
    return _PlainLookup(node, next(iter(node.users)), source, group.features[0], header, parts, weights, counters)


def _value(node: Node) -> Any:
    return node.meta["val"]


def _work_out_example(node: Node) -> None:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), _value)
    with fake_mode_of(args):
        node.meta["val"] = cast(Any, node.target)(*args, **kwargs)


def renew_examples_of_views(node: Node) -> None:
    """A view's example tells where it lies in its parent's, which has been replaced."""
    for user in node.users:
        if (user.target in VIEWS or user.target is operator.getitem) and not free_unbacked_symbols(_value(user)):
            _work_out_example(user)
            renew_examples_of_views(user)


class _NewNodes:
    """Adds calls before a node. Their arguments may be nodes, or what earlier calls have returned."""

    def __init__(self, before: Node) -> None:
        self.graph = before.graph
        self.tracer = GraphAppendingTracer(self.graph)
        self.old = set(self.graph.nodes)
        self.place = self.graph.inserting_before(before)

    def __enter__(self) -> Self:
        self.place.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        """Gives the new nodes the example values that a compiler needs."""
        self.place.__exit__(*error)
        for node in self.graph.nodes:
            if node not in self.old:
                _work_out_example(node)

    def with_proxies(self, arguments: Any) -> Any:
        return torch.fx.map_arg(arguments, lambda node: cast(Any, Proxy(node, self.tracer)))

    def call(self, target: Any, *arguments: object) -> Any:
        return self.tracer.create_proxy("call_function", target, self.with_proxies(arguments), {})


def _join_all(graph: Graph, lookups: list[_PlainLookup]) -> None:
    by_rows = {lookup.rows: lookup for lookup in lookups}
    for user in dict.fromkeys(user for rows in list(by_rows) for user in rows.users):
        if _puts_side_by_side(user, by_rows):
            _replace(graph, [by_rows.pop(rows) for rows in cast(list[Node], user.args[0])], side_by_side=user)
    if len(by_rows) > 1:
        _replace(graph, list(by_rows.values()), side_by_side=None)


def _puts_side_by_side(node: Node, by_rows: dict[Node, _PlainLookup]) -> bool:
    if node.target is not torch.ops.aten.cat.default or node.args[1:] not in ((1,), (-1,)):
        return False
    parts = cast(list[Node], node.args[0])
    are_its_own = all(rows in by_rows and len(rows.users) == 1 for rows in parts) and len(set(parts)) == len(parts)
    return are_its_own and {_value(rows).dtype for rows in parts} == {_value(node).dtype}


def _replace(graph: Graph, lookups: Sequence[_PlainLookup], side_by_side: Node | None) -> None:
    width = 0
    if side_by_side is not None:
        *columns, width = 0, *itertools.accumulate(_value(each.rows).shape[1] for each in lookups)
        features = (each.feature._replace(joined_column=at) for each, at in zip(lookups, columns, strict=True))
        lookups = [each._replace(feature=feature) for each, feature in zip(lookups, features, strict=True)]
    by_source: dict[_Source, list[_PlainLookup]] = collections.defaultdict(list)
    # An update orders its features in this way too, so the two can share their packed ids.
    for lookup in sorted(lookups, key=lambda each: (each.feature.table, each.feature.counter)):
        by_source[lookup.source].append(lookup)
    with _NewNodes(before=max(each.node for each in lookups)) as new:
        results = _one_call(new, by_source, width)

    replaced = [side_by_side] if side_by_side else [each.rows for each in itertools.chain(*by_source.values())]
    for old, result in zip(replaced, results, strict=True):
        old.replace_all_uses_with(result.node)
        renew_examples_of_views(result.node)
    for node in [*filter(None, [side_by_side]), *(each.rows for each in lookups), *(each.node for each in lookups)]:
        graph.erase_node(node)
    _move_readers_behind([result.node for result in results])


def _move_readers_behind(new_nodes: Sequence[Node]) -> None:
    """The joined call lies where the last lookup did, so what has read an earlier one's rows must follow it."""
    last = max(new_nodes)
    early: set[Node] = set()
    unvisited = list(new_nodes)
    while unvisited:
        found = {user for user in unvisited.pop().users if user < last and user not in early}
        early |= found
        unvisited += found
    for node in sorted(early, reverse=True):
        last.append(node)


def _one_call(new: _NewNodes, by_source: dict[_Source, list[_PlainLookup]], joined_width: int) -> list[Proxy]:
    """Returns the joined rows, or else each lookup's."""

    def sizes_of(lookup: _PlainLookup) -> FeatureSizes:
        numbers = new.with_proxies(lookup.header)
        return FeatureSizes(*map(operator.sub, numbers[HEADER_WIDTH:], numbers[:HEADER_WIDTH]))

    groups: list[Group] = []
    buffers: list[Node] = []
    operands: list[Node | Proxy] = []
    starts = []
    for source, lookups in by_source.items():
        sizes = list(map(sizes_of, lookups))
        parts = [each.parts[0] for each in lookups] + [offsets for each in lookups for offsets in each.parts[1:]]
        features = tuple(each.feature for each in lookups)
        groups.append(dataclasses.replace(parse(source.tables).groups[0], features=features, joined_width=joined_width))
        buffers += source.buffers
        operands += source.hyper, new.call(ops.pack, write_header(sizes), parts)[0], lookups[0].no_weights
        starts.append([0, *itertools.accumulate(each.outputs for each in sizes)])

    bags = [starts[0][1]] if joined_width else [own[-1] for own in starts]
    outputs = new.call(ops.lookup, _text(groups), buffers, operands, lookups[0].counters, bags)
    if joined_width:
        return [outputs[0]]
    results = []
    for number, own in enumerate(starts):
        rows = outputs[number]
        results += [
            new.call(torch.ops.aten.slice.Tensor, rows, 0, start, end) for start, end in itertools.pairwise(own)
        ]
    return results


def _text(groups: Sequence[Group]) -> str:
    """The graph's key in the cache has been made by now, so the layout needs no revision."""
    return encode(Layout(tuple(groups)), revision="")


def _join_gradients(update: Node) -> None:
    """Passes one matrix in place of gradients that are its columns, each of which would have to be copied."""
    layout, grads = parse(cast(str, update.args[0])), cast(list[Node], update.args[4])
    if len(grads) < 2 or _value(update)[-1].dim() != 1:
        return
    whole = _viewed(grads[0])
    columns = [_first_column(grad, whole) for grad in grads]
    if None in columns:
        return
    width, in_turn = math.prod(_value(whole).shape[1:]), iter(columns)
    groups = [
        dataclasses.replace(
            group,
            features=tuple(each._replace(joined_column=next(in_turn) or 0) for each in group.features),
            joined_width=width,
        )
        for group in layout.groups
    ]
    with _NewNodes(before=update) as new:
        matrix = new.call(torch.ops.aten.reshape.default, whole, [-1, width])
    update.update_arg(0, _text(groups))
    update.update_arg(4, [matrix.node])


def _viewed(node: Node) -> Node:
    """Returns the tensor that a gradient is a part of."""
    is_a_part = node.target in (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor)
    return cast(Node, node.args[0]) if is_a_part else node


def _first_column(grad: Node, whole: Node) -> int | None:
    """Returns where a gradient starts in each row of `whole`, if it is a range of its columns."""
    if grad is whole or _viewed(grad) is not whole or grad.args[1] not in (1, 1 - _value(whole).dim()):
        return None
    sizes, start = _value(whole).shape[1:], grad.args[2]
    if not all(type(each) is int for each in (*sizes, start)) or grad.args[4:] not in ((), (1,)):
        return None
    return range(sizes[0])[cast(int, start)] * math.prod(sizes[1:])


def _share_empty_weights(graph: Graph) -> None:
    """Each call without per-id weights has an empty tensor in their place, and each would be an allocation."""
    firsts: dict[tuple[torch.dtype, torch.device], Node] = {}
    for node in [node for node in graph.nodes if node.target in _FILLED]:
        is_an_operand = all(user.target in (ops.lookup, ops.update) for user in node.users)
        if is_an_operand and node.args[0] == [0]:
            first = firsts.setdefault((_value(node).dtype, _value(node).device), node)
            if first is not node:
                node.replace_all_uses_with(first)
