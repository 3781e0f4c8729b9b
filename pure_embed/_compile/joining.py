"""A pass over a compiled graph that makes one call of lookups which do not depend on each other.

A module looks each of its tables up by itself, and a call costs as much as the rows of a small batch.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import operator
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from pure_embed_kernels import ops
from pure_embed_kernels.call.encoding import encode, parse, text_of
from pure_embed_kernels.call.header import HEADER_WIDTH, FeatureSizes, write_header
from pure_embed_kernels.call.layout import FeatureLayout, Group, Layout
from pure_embed_kernels.sources import source_digest


class _Source(NamedTuple):
    """What a lookup reads."""

    tables: str  # the group, as text and without features
    buffers: tuple[Node, ...]
    hyper: Node


class _Lookup(NamedTuple):
    """It has one feature, and no per-id weights."""

    node: Node
    source: _Source
    feature: FeatureLayout
    header: list[Node | int]
    parts: list[Node]  # the values, and any offsets
    no_weights: Node
    counters: Node


class JoinLookups(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        depths: dict[Node, int] = {}
        for node in graph.nodes:
            depths[node] = max(map(depths.__getitem__, node.all_input_nodes), default=0) + (node.target is ops.lookup)
        # Lookups cannot depend on each other if equally many lie before each.
        for depth in sorted(set(depths.values())):
            by_state: dict[Hashable, list[_Lookup]] = collections.defaultdict(list)
            for node in graph.find_nodes(op="call_function", target=ops.lookup):
                if depths.get(node) == depth and (lookup := _as_lookup(node)):
                    by_state[lookup.counters].append(lookup)
            for lookups in by_state.values():
                if len(lookups) > 1:
                    _join(graph, lookups)

    def uuid(self) -> str:
        return source_digest(Path(__file__))


def _as_lookup(node: Node) -> _Lookup | None:
    """Returns None for one that stays as it is. Those of sharded tables do, as all ranks must make the same calls."""
    text, buffers, operands, counters, _ = cast(tuple[str, list[Node], list[Node], Node, object], node.args)
    groups = parse(text).groups
    if len(groups) != 1 or len(groups[0].features) != 1 or _value(node)[0].dim() != 2:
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
    return _Lookup(node, source, group.features[0], header, parts, weights, counters)


def _value(node: Node) -> Any:
    return node.meta["val"]


def _join(graph: Graph, lookups: Sequence[_Lookup]) -> None:
    by_source: dict[_Source, list[_Lookup]] = collections.defaultdict(list)
    # An update orders its features in this way too, so the two can share their packed ids.
    for lookup in sorted(lookups, key=lambda each: (each.feature.table, each.feature.counter)):
        by_source[lookup.source].append(lookup)
    old_nodes = set(graph.nodes)
    with graph.inserting_before(lookups[-1].node):
        results = _joined_call(GraphAppendingTracer(graph), by_source)
    with V.fake_mode:
        for node in graph.nodes:
            if node not in old_nodes:
                node.meta["val"] = cast(Any, node.target)(*torch.fx.map_arg(node.args, _value))

    for lookup, result in zip(itertools.chain(*by_source.values()), results, strict=True):
        for output in list(lookup.node.users):
            output.replace_all_uses_with(result.node)
            graph.erase_node(output)
        graph.erase_node(lookup.node)
    stable_topological_sort(graph)
    graph.eliminate_dead_code()


def _joined_call(tracer: GraphAppendingTracer, by_source: dict[_Source, list[_Lookup]]) -> list[Proxy]:
    """Adds its nodes, and returns each lookup's result."""

    def with_proxies(arguments: Any) -> Any:
        return torch.fx.map_arg(arguments, lambda node: Proxy(node, tracer))

    def call(target: Any, *arguments: object) -> Any:
        return tracer.create_proxy("call_function", target, with_proxies(arguments), {})

    def sizes_of(lookup: _Lookup) -> FeatureSizes:
        numbers = with_proxies(lookup.header)
        return FeatureSizes(*map(operator.sub, numbers[HEADER_WIDTH:], numbers[:HEADER_WIDTH]))

    groups: list[Group] = []
    buffers: list[Node] = []
    operands: list[Node | Proxy] = []
    starts = []
    for source, lookups in by_source.items():
        sizes = list(map(sizes_of, lookups))
        parts = [each.parts[0] for each in lookups] + [offsets for each in lookups for offsets in each.parts[1:]]
        groups.append(dataclasses.replace(parse(source.tables).groups[0], features=tuple(x.feature for x in lookups)))
        buffers += source.buffers
        operands += source.hyper, call(ops.pack, write_header(sizes), parts)[0], lookups[0].no_weights
        starts.append([0, *itertools.accumulate(each.outputs for each in sizes)])

    text = encode(Layout(tuple(groups)), revision="joined")
    joined = call(ops.lookup, text, buffers, operands, lookups[0].counters, [each[-1] for each in starts])
    results = []
    for number, own in enumerate(starts):
        rows = joined[number]
        results += [call(torch.ops.aten.slice.Tensor, rows, 0, start, end) for start, end in itertools.pairwise(own)]
    return results
