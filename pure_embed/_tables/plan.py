"""Works out, once for each set of features that calls name, what the kernels are to be told."""

from __future__ import annotations

import functools
import json
from typing import NamedTuple

from pure_embed_kernels.call.layout import FeatureLayout, Group, encode

from .spec import SPECS, Spec

# An entry of a call is a feature's name or, for a gradient given row by row, a table's name in a tuple.
Entry = str | tuple[str]
NO_ROW = -1


class Part(NamedTuple):
    """The share of a call that falls to one group of tables."""

    group: int
    entries: tuple[int, ...]  # positions in the call, in order of table
    features: tuple[FeatureLayout, ...]


class Call(NamedTuple):
    layout: str
    buffers: tuple[int, ...]  # which of the state's the operator takes


class Plan(NamedTuple):
    entries: tuple[Entry, ...]
    features: tuple[FeatureLayout, ...]  # for each entry
    parts: tuple[Part, ...]
    lookup: Call
    update: Call
    form: str  # all that packed ids depend on


def _describe(spec: Spec, entry: Entry) -> tuple[int, FeatureLayout]:
    if isinstance(entry, tuple):
        place = spec.place(entry[0])
        return place.group, FeatureLayout(entry[0], place.table, None, NO_ROW, spec.counter_of[None])
    feature = spec.feature(entry)
    place, padding_id = spec.place(feature.table), spec.tables[feature.table].padding_id
    return place.group, FeatureLayout(entry, place.table, feature.pooling, padding_id, spec.counter_of[entry])


@functools.lru_cache(maxsize=4096)
def plan(key: str, entries: tuple[Entry, ...]) -> Plan:
    spec = SPECS[key]
    described = [_describe(spec, entry) for entry in entries]
    features = tuple(feature for _, feature in described)
    by_group: dict[int, list[int]] = {}
    for i in sorted(range(len(entries)), key=lambda i: (described[i][0], features[i].table, features[i].counter)):
        by_group.setdefault(described[i][0], []).append(i)
    parts = tuple(Part(group, tuple(own), tuple(features[i] for i in own)) for group, own in by_group.items())

    def call(for_lookup: bool) -> Call:
        groups: list[Group] = []
        buffers: list[int] = []
        for part in parts:
            rows, method, tables, span, sharding = spec.groups[part.group]
            if for_lookup:
                rows = rows._replace(rule=None, wide=rows.wide if rows.read else rows.wide[:1])
            groups.append(Group(rows, 1 + len(method.hyper), tables, part.features, sharding))
            buffers += range(span.start, span.start + len(rows.wide))
        return Call(encode(groups), tuple(buffers))

    arrangement = [(str(spec.groups[part.group].rows.compute_dtype), part.entries) for part in parts]
    form = json.dumps([entries, [feature.pooling for feature in features], arrangement])
    return Plan(entries, features, parts, call(True), call(False), form)


@functools.lru_cache(maxsize=4096)
def entries_of(form: str) -> tuple[Entry, ...]:
    return tuple(tuple(entry) if isinstance(entry, list) else entry for entry in json.loads(form)[0])


@functools.lru_cache(maxsize=4096)
def plan_of(key: str, form: str) -> Plan:
    """The plan for packed ids, which may come from another state or process."""
    found = plan(key, entries_of(form))
    if found.form != form:
        raise ValueError("These ids were packed for other tables or features. Pack them again for this state.")
    return found
