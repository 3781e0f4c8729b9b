"""Makes a rank's shards, and joins them again."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pure_embed_kernels import collectives
from pure_embed_kernels.call.sharding import Ranks

from .._base.errors import described, listed
from .._base.modes import making_leaves
from .._history.copies import held_still
from .._optim.method import Optimizer
from .._storage.checkpoint.parts import buffer_parts
from .._storage.nests import map_nest
from .._tables.config import Feature, Table
from .._tables.extents import occupancies, table_views
from .._tables.init import build
from .._tables.placing import kept_apart
from .._tables.shards import moved_rows
from .._tables.spec import Distribution, Kind, intern
from .._tables.state import Embeddings
from .._training.stacks import for_each_member
from .keys import key_counts_of_shards, keyed_views, with_keys_from
from .planner import Plan, check_placement

T = TypeVar("T")
MESHES: dict[str, DeviceMesh] = {}  # by the name of their process group, which is all that a state holds


def distribution_of(
    tables: Mapping[str, Table],
    plan: Plan,
    mesh: DeviceMesh,
    device: torch.device | str,
    exchange_dtype: torch.dtype | None,
) -> Distribution:
    if exchange_dtype not in (None, torch.float16, torch.bfloat16):
        raise ValueError(f"exchange_dtype must be torch.bfloat16, torch.float16 or None, not {exchange_dtype!r}.")
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be what pe.distributed.plan made, not {described(plan)}.")
    if getattr(mesh, "ndim", None) != 1:
        raise TypeError(f"mesh must be a DeviceMesh of one dimension, not {mesh!r}.")
    if mesh.size() != plan.ranks:
        raise ValueError(f"The plan is for {plan.ranks} ranks, but the mesh has {mesh.size()}.")
    if torch.device(device).type != mesh.device_type:
        raise ValueError(f"The mesh is of {mesh.device_type} devices, but device is {str(device)!r}. Pass this rank's.")
    if odd := set(tables) ^ set(plan.placements):
        raise ValueError(f"The plan is for other tables: {listed(sorted(odd))} must be in both or in neither.")
    for name, table in tables.items():
        check_placement(name, table, plan.placements[name], plan.ranks)
    MESHES[group := mesh.get_group().group_name] = mesh
    return Distribution(
        Ranks(group, mesh.get_local_rank(), plan.ranks), tuple(plan.placements[name] for name in tables), exchange_dtype
    )


def init(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    optimizer: Optimizer | None = None,
    *,
    plan: Plan,
    mesh: DeviceMesh,
    seed: int = 0,
    device: torch.device | str = "cpu",
    weights: Mapping[str, Tensor] | None = None,
    exchange_dtype: torch.dtype | None = None,
) -> Embeddings:
    """This rank's part of what `pe.init` would make. Every rank calls it with the same arguments, but for `device`.

    Args:
        tables: As for `pe.init`.
        features: As for `pe.init`.
        optimizer: As for `pe.init`.
        plan: From `plan`.
        mesh: A `DeviceMesh` of one dimension.
        seed: As for `pe.init`.
        device: This rank's own, such as "cuda:1".
        weights: Whole tables, of which each rank copies its share.
        exchange_dtype: bfloat16 or float16, to round the rows and gradients that ranks exchange to half the bytes.

    Returns:
        An `Embeddings`, which all ranks then pass to the same calls.

    Example:
        >>> torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        >>> mesh = torch.distributed.init_device_mesh("cpu", (1,))
        >>> setting = {"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd()
        >>> emb = pe.distributed.init(*setting, plan=pe.distributed.plan(*setting, ranks=1), mesh=mesh)
        >>> torch.distributed.destroy_process_group()
    """
    distribution = distribution_of(tables, plan, mesh, device, exchange_dtype)
    return build(tables, features, optimizer, seed, device, weights, plan.place, distribution)


def shards(emb: Embeddings) -> dict[str, tuple[str, Tensor]]:
    """This rank's share of each plain table and slot, with the name of its table, under its name in a checkpoint."""
    spec = emb._spec
    names = [[table.name for table in group.layout.tables] for group in spec.groups for _ in group.kinds]
    found: dict[str, tuple[str, Tensor]] = {}
    for tables, views in zip(names, buffer_parts(emb, occupancies(spec, emb._buffers, emb._counters)), strict=True):
        found |= {name: (table, view) for table, (name, view) in zip(tables, views.items(), strict=True)}
    return {name: (table, view) for name, (table, view) in found.items() if table not in spec.key_counts_at}


def pinned_state(emb: Embeddings) -> Embeddings:
    return dataclasses.replace(emb, _buffers=tuple(map(held_still, emb._buffers)))


def gather(state: T) -> T:
    """`state` with every table whole, on every rank. All ranks call it together.

    Args:
        state: Any nest that holds states. Those that are whole already stay as they are.

    Returns:
        The same nest, which can then be differentiated, exported or given to `pe.save`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.distributed.gather(emb).table("t").shape
        torch.Size([9, 4])
    """
    return map_nest(lambda each: _gathered(each) if isinstance(each, Embeddings) else each, state)


def _gathered(emb: Embeddings) -> Embeddings:
    return emb if emb._spec.ranks is None else for_each_member(_gather, emb)


@making_leaves
def _gather(emb: Embeddings) -> Embeddings:
    spec = emb._spec
    assert spec.ranks is not None
    emb = pinned_state(emb)
    process_group, own_rank, ranks = spec.ranks
    own_keys = keyed_views(emb)

    def of_rank(table: str, rank: int, kind: Kind, count: int) -> Tensor:
        own = own_keys[table][kind].to(emb.device)
        outgoing = [[own] if rank == own_rank else []] * ranks
        sizes = [count * own.shape[1] * (sender == rank) for sender in range(ranks)]
        return collectives.exchange(outgoing, sizes, own, process_group).view(count, own.shape[1])

    modes = kept_apart(spec.tables, spec.modes, places={})
    whole = with_keys_from(
        emb, intern(spec.tables, spec.features, modes), key_counts_of_shards(emb), of_rank, places={}
    )
    sources, targets = (
        table_views(each._spec, each._buffers, occupancies(each._spec, each._buffers, each._counters))
        for each in (emb, whole)
    )
    for name in (name for name in spec.tables if name not in own_keys):
        for rows, lines in moved_rows(spec, whole._spec, name, sources[name], emb.device):
            for kind, values in lines.items():
                targets[name][kind][rows] = values
    return whole
