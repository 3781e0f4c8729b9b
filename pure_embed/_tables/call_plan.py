"""Plans a call: works out the kernels' layout once for each list of features that a lookup or an update names."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from pure_embed_kernels.call.key_index import UnseenKeys
from pure_embed_kernels.call.layout import FeatureLayout, Group, Layout, Pooling
from pure_embed_kernels.call.layout_json import encode
from pure_embed_kernels.call.named_buffers import KEYS
from pure_embed_kernels.call.row_format import RowFormat
from pure_embed_kernels.sources import KERNELS, source_digest

from .._optim.algorithm import require_trainable
from .spec import Spec, TableGroup

NO_ROW = -1
_PACKAGE = Path(__file__).parent.parent
_MATRIX = "matrix"
# A spec keeps this many plans of any size. It keeps more if they name each feature only a few times in all, as when a
# model looks up each of thousands of tables in a call of its own.
_PLANS_KEPT = 256
_ENTRIES_FOR_EACH_FEATURE = 8
_VARIANTS_KEPT = 8  # a call may differ for training, evaluation and the last batch of each; the rest are spare


def revision() -> str:
    """Returns a digest of the source, so that torch's disk cache does not mix the graphs of different versions."""
    return source_digest(_PACKAGE, KERNELS)


@dataclass(frozen=True)
class TableRows:
    """Stands in a call where a feature would, for a gradient that is given row by row."""

    table: str


# An *entry* of a call is one of the things that it gives ids for. A feature may be an entry several times.
Entry: TypeAlias = str | TableRows


class GroupPlan(NamedTuple):
    """The share of a call that falls to one group of tables."""

    group: TableGroup
    group_index: int
    entries: tuple[int, ...]  # positions in the call, in order of table
    features: tuple[FeatureLayout, ...]


@dataclass(frozen=True, eq=False)
class Invocation:
    """How to call one operator."""

    layout: Layout
    buffers: tuple[int, ...]  # the indices of the state's buffers that it takes

    @functools.cached_property
    def text(self) -> str:
        """The layout as a graph holds it. It has the revision, as Inductor's disk cache does not see our lowerings."""
        return encode(self.layout, revision=revision())


class CallPlan:
    """What follows from a spec, a list of entries, and whether the ids are packed or a matrix."""

    def __init__(self, spec: Spec, entries: tuple[Entry, ...], is_matrix: bool) -> None:
        self.spec = spec
        self.entries = entries
        self.is_matrix = is_matrix
        self.features = tuple(_feature_layout(spec, entry) for entry in entries)
        group_indices = [spec.index(_table_of(spec, entry)).group for entry in entries]
        self.dims = [spec.groups[index].layout.rows.dim for index in group_indices]

        # The order is fixed, so that sums do not depend on the order in which a call names its features.
        def sort_key(i: int) -> tuple[int, ...]:
            return group_indices[i], self.features[i].table, isinstance(entries[i], TableRows), self.features[i].counter

        order = sorted(range(len(entries)), key=sort_key)
        self.groups: list[GroupPlan] = []
        for index, run in itertools.groupby(order, group_indices.__getitem__):
            positions = tuple(run)
            features = tuple(self.features[i] for i in positions)
            self.groups.append(GroupPlan(spec.groups[index], index, positions, features))
        self.compute_dtypes = {group_plan.group.layout.rows.compute_dtype for group_plan in self.groups}
        self.joined_width = sum(self.dims)
        self.clips_gradients = any("max_gradient" in group_plan.group.usage.hyper for group_plan in self.groups)
        self.has_unpooled = any(feature.pooling is Pooling.NONE for feature in self.features)
        self.ignore_weights = tuple(isinstance(entry, str) and spec.features[entry].ignore_weights for entry in entries)
        self.group_indices = [group_plan.group_index for group_plan in self.groups]
        self.joined_dtype = torch.float64 if torch.float64 in self.compute_dtypes else torch.float32
        self.invocation = functools.cache(self._invocation)
        # Eager calls keep their guarded variants here, the newest first. Each purpose has a class of its own.
        self.kept: dict[Hashable, list[Any]] = {}

    def keep(self, purpose: Hashable, variant: object) -> None:
        """Adds a variant. The list is replaced and not changed, because another thread may be going through it."""
        self.kept[purpose] = [variant, *self.kept.get(purpose, ())][:_VARIANTS_KEPT]

    @functools.cached_property
    def key(self) -> str:
        """All that packed ids depend on, as text that a graph can guard and that means the same in any process."""
        entries = [[entry.table] if isinstance(entry, TableRows) else entry for entry in self.entries]
        poolings = [feature.pooling.label for feature in self.features]
        arrangement = [
            (str(group_plan.group.layout.rows.compute_dtype), group_plan.entries) for group_plan in self.groups
        ]
        return json.dumps([entries, poolings, _MATRIX if self.is_matrix else arrangement])

    def _invocation(
        self, *, updating: bool, joined: bool = False, unseen_keys: UnseenKeys = UnseenKeys.FIRST_VALUES
    ) -> Invocation:
        """Ignores `joined` if the activations differ in dtype, because kernels cannot join those."""
        joined = joined and len(self.compute_dtypes) == 1
        if updating:
            require_trainable(self.spec.groups[0].usage)
        columns = [0, *itertools.accumulate(self.dims)]
        groups: list[Group] = []
        buffers: list[int] = []
        for group_plan in self.groups:
            row_format = group_plan.group.layout.rows if updating else group_plan.group.layout.rows.for_lookup
            features = tuple(
                feature._replace(matrix_column=i if self.is_matrix else 0, joined_column=columns[i] if joined else 0)
                for i, feature in zip(group_plan.entries, group_plan.features, strict=True)
            )
            keying = group_plan.group.layout.keying
            group = dataclasses.replace(
                group_plan.group.layout,
                rows=row_format,
                features=features,
                matrix_features=len(self.entries) if self.is_matrix else 0,
                joined_width=self.joined_width if joined else 0,
                keying=keying and keying._replace(unseen_keys=unseen_keys),
            )
            groups.append(group)
            buffers += buffers_for(group_plan.group, row_format)
        return Invocation(Layout(tuple(groups)), tuple(buffers))


def buffers_for(group: TableGroup, row_format: RowFormat) -> tuple[int, ...]:
    """Returns the indices, among a state's buffers, of those that a call takes to use the group in this format."""
    key_index = [group.position(KEYS)] if group.layout.keying else []
    return *range(group.buffers.start, group.buffers.start + len(row_format.buffers)), *key_index


def _table_of(spec: Spec, entry: Entry) -> str:
    return entry.table if isinstance(entry, TableRows) else spec.feature(entry).table


def _feature_layout(spec: Spec, entry: Entry) -> FeatureLayout:
    table = _table_of(spec, entry)
    index = spec.index(table).table
    if isinstance(entry, TableRows):
        padding_id = None if spec.tables[table].keyed else NO_ROW  # in a keyed table, -1 is a key like any other
        # The library makes these ids, so none is bad, and any feature's fault counters will do for them.
        return FeatureLayout(table, index, Pooling.NONE, padding_id, spec.first_fault)
    pooling = Pooling.named(spec.features[entry].pooling)
    return FeatureLayout(entry, index, pooling, spec.tables[table].padding_id, spec.counter_of[entry])


def plan_for_entries(spec: Spec, entries: tuple[Entry, ...], is_matrix: bool = False) -> CallPlan:
    """Returns the plan, which the spec caches both by its entries and by its key. Plans hold calls' other caches."""
    plan = spec.plans.get((entries, is_matrix))
    if plan is not None:
        return plan
    plan = CallPlan(spec, entries, is_matrix)
    has_many_plans = len(spec.plans) >= 2 * _PLANS_KEPT
    if has_many_plans and spec.planned_entries > _ENTRIES_FOR_EACH_FEATURE * len(spec.features):
        spec.plans.clear()
        spec.planned_entries = 0
    spec.planned_entries += len(entries)
    spec.plans[entries, is_matrix] = spec.plans[plan.key] = plan
    return plan


@functools.lru_cache(maxsize=256)
def entries_of(plan_key: str) -> tuple[Entry, ...]:
    entries, *_ = json.loads(plan_key)
    return tuple(TableRows(entry[0]) if isinstance(entry, list) else entry for entry in entries)


def plan_of(spec: Spec, plan_key: str) -> CallPlan:
    """Returns the plan for packed ids, which may come from another state or process."""
    plan = spec.plans.get(plan_key)
    if plan is None:
        _, _, arrangement = json.loads(plan_key)
        plan = plan_for_entries(spec, entries_of(plan_key), is_matrix=arrangement == _MATRIX)
    if plan.key != plan_key:
        raise ValueError("These ids were packed for other tables or features. Pack them again for this state.")
    return plan
