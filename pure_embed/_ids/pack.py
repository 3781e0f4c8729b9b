"""Packs ids from any container into the `Packed` that operators take, in the cheapest way for that container."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pure_embed_kernels.memory.allocation import concatenated
from pure_embed_kernels.memory.streams import stream_of
from pure_embed_kernels.operators import ops
from pure_embed_kernels.private_torch.func_wrappers import outside_transforms, vmap_and_grad_levels
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.tensors import TensorGuard
from pure_embed_kernels.private_torch.transforms import is_plain_eager

from .._base.errors import listed
from .._base.tracing import opaque, static
from .._tables.call_plan import CallPlan, TableRows, entries_of, plan_for_entries, plan_of
from .._tables.spec import SPECS
from .._tables.state import Embeddings, HasTables, tables_of
from .containers import Columns, FeatureIds, Ids, Packed, by_feature, check_matrix, is_keyed_jagged, with_tensors
from .from_torchrec import can_pack_whole, for_features, pack_whole
from .packed_tensors import bags_of, header_of, joined_weights, pack_features


def pack(emb: HasTables, ids: Ids) -> Packed:
    """The same ids in the form that kernels read, which is taken wherever ids are.

    It saves packing twice, for `lookup` and for `update`, and can be done ahead in a data loader.

    Args:
        emb: Any state with the tables and features that the result will be used with.
        ids: As for `lookup`. They are copied.

    Returns:
        A `Packed`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> ids = pe.pack(emb, {"f": torch.tensor([1, 2])})
        >>> int(pe.update(emb, ids, pe.lookup(emb, ids)).step)
        1
    """
    emb = tables_of(emb)
    if not isinstance(ids, Columns):
        return pack_for_one_call(emb, ids)
    plan_key = _plan_key_of_matrix(emb._key, ids.names)
    _check_matrix(ids.names, ids.ids)
    return Packed(plan_key, (), (), (ids.ids.clone(),), ())


def pack_for_one_call(emb: Embeddings, ids: Ids) -> Packed:
    """Packs ids for use at once. The result may share a matrix with `ids`, which the call that takes it checks."""
    if isinstance(ids, Columns):
        return Packed(_plan_key_of_matrix(emb._spec.key, ids.names), (), (), (ids.ids,), ())
    if isinstance(ids, Packed):
        return ids
    if is_keyed_jagged(ids) and not is_compiling() and is_plain_eager() and can_pack_whole(emb, ids):
        return pack_whole(emb, ids)
    named = named_ids(emb, ids)
    return pack_entries(emb, plan_key_of_features(emb._key, tuple(named)), list(named.values()))


def named_ids(emb: Embeddings, ids: Ids) -> Mapping[str, FeatureIds]:
    if is_keyed_jagged(ids):
        return for_features(emb, ids)
    return by_feature(ids if torch.compiler.is_dynamo_compiling() else with_tensors(ids))


@static
def plan_key_of_features(spec_key: str, names: tuple[str, ...]) -> str:
    return plan_for_entries(SPECS[spec_key], names).key


@static
def plan_key_of_tables(spec_key: str, tables: tuple[str, ...]) -> str:
    return plan_for_entries(SPECS[spec_key], tuple(map(TableRows, tables))).key


@static
def names_of(plan_key: str) -> tuple[str, ...]:
    """Returns the feature names of packed ids that a user gave, whose entries are all features."""
    return entries_of(plan_key)  # type: ignore[return-value]


@static
def _plan_key_of_matrix(spec_key: str, names: Sequence[str]) -> str:
    return _kept_plan_key_of_matrix(spec_key, names)


@functools.lru_cache(maxsize=256)
def _kept_plan_key_of_matrix(spec_key: str, names: tuple[str, ...]) -> str:
    repeated = [name for name, count in collections.Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"Columns name {listed(repeated)} more than once. Give each column a feature of its own.")
    return plan_for_entries(SPECS[spec_key], names, is_matrix=True).key


_check_matrix = opaque(check_matrix)


def pack_entries(emb: Embeddings, plan_key: str, given: Sequence[FeatureIds]) -> Packed:
    """Packs `given`, which has the ids of each entry of the plan."""
    is_eager = not is_compiling() and (is_plain_eager() or vmap_and_grad_levels() is not None)
    if not is_eager or set(map(type, given)) != {Tensor}:
        return pack_features(emb._key, plan_key, emb._counters, given)
    # Bags of a fixed length come in the same shapes step after step, and then only their values are new.
    plan = plan_of(emb._spec, plan_key)
    device = emb._counters.device
    purpose = _Packer, device, stream_of(device)
    for packer in plan.kept.get(purpose, ()):
        if packer.guard(*given):
            return packer.pack(given)
    packed = pack_features(emb._key, plan_key, emb._counters, given)
    plan.keep(purpose, _Packer(packed, plan, given))  # type: ignore[arg-type]
    return packed


class _Packer:
    """Packs tensors of the shapes, strides and dtypes that `first` was made from."""

    def __init__(self, first: Packed, plan: CallPlan, given: Sequence[Tensor]) -> None:
        self.guard = TensorGuard(given).check
        self.static_fields = first._form, first._shapes, first._counts
        # `concatenated` writes to an `out` tensor, which a transform does not allow.
        self.join = concatenated if is_plain_eager() else torch.cat
        self.groups = []  # each group's header, and the positions of its entries
        weights = []
        with outside_transforms():  # or these would be wrapped for a level that soon ends
            for group_plan, ids in zip(plan.groups, first._ids, strict=True):
                header = header_of(
                    group_plan, [bags_of(given[entry], ignore_weights=False) for entry in group_plan.entries]
                )
                self.groups.append((ops.header_on(ids.device, header), group_plan.entries))
                weights.append(joined_weights(group_plan, [], ids.device))
        self.weights = tuple(weights)
        self.is_flat = all(ids.dim() == 1 for ids in given)

    def pack(self, given: Sequence[Tensor]) -> Packed:
        flat = given if self.is_flat else [ids.flatten() for ids in given]
        ids = [self.join([header, *map(flat.__getitem__, order)]) for header, order in self.groups]
        return Packed(*self.static_fields, tuple(ids), self.weights)
