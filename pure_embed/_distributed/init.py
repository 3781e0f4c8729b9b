"""Makes a rank's shards, and gathers all ranks' shards into whole tables again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.call.named_buffers import KEYS, BufferName
from pure_embed_kernels.collectives import Ranks, from_all_ranks
from pure_embed_kernels.sharded.errors import failing_together

from .._base.errors import described, listed
from .._base.nests import map_nest
from .._base.torch_modes import never_in_inference_mode
from .._optim.algorithm import Optimizer, as_data
from .._stacks.stacks import for_each_member
from .._tables.allocate import stretches
from .._tables.config import Feature, Table
from .._tables.init import build
from .._tables.placement import split_by_place
from .._tables.read_shards import moved_rows, require_equal
from .._tables.spec import Distribution, intern
from .._tables.state import Embeddings
from .move_keys import ShardKeyCounts, key_counts_of_shards, with_keys_from
from .planner import Plan, check_placement

T = TypeVar("T")


def ranks_of_mesh(mesh: DeviceMesh) -> Ranks:
    if getattr(mesh, "ndim", None) != 1:
        raise TypeError(f"mesh must be a DeviceMesh of one dimension, not {mesh!r}.")
    return Ranks(mesh.get_group().group_name, mesh.get_local_rank(), mesh.size())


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
    ranks = ranks_of_mesh(mesh)
    if mesh.size() != plan.ranks:
        raise ValueError(f"The plan is for {plan.ranks} ranks, but the mesh has {mesh.size()}.")
    if torch.device(device).type != mesh.device_type:
        raise ValueError(f"The mesh is of {mesh.device_type} devices, but device is {str(device)!r}. Pass this rank's.")
    if unmatched := set(tables) ^ set(plan.placements):
        raise ValueError(f"The plan is for other tables: {listed(sorted(unmatched))} must be in both or in neither.")
    for name, table in tables.items():
        check_placement(name, table, plan.placements[name], plan.ranks)
    return Distribution(ranks, tuple(plan.placements[name] for name in tables), exchange_dtype)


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
    """This rank's share of what `pe.init` would make. Every rank calls it with the same arguments, but for `device`.

    Args:
        tables: As for `pe.init`.
        features: As for `pe.init`.
        optimizer: As for `pe.init`.
        plan: From `plan`.
        mesh: A `DeviceMesh` of one dimension.
        seed: As for `pe.init`.
        device: This rank's device, such as "cuda:1".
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
    with failing_together(distribution.ranks, torch.device(device)):
        emb = build(tables, features, optimizer, seed, device, weights, plan.place, distribution)
    require_one_model(emb)
    copies = {
        name: emb.table(name)
        for name in tables
        if name in (weights or {}) and emb._spec.placement(name) == "replicated"
    }
    require_equal(distribution.ranks, emb.device, {"the weights of their replicated tables": copies})
    return emb


def require_one_model(emb: Embeddings) -> None:
    """Raises on every rank unless all have the same description, seed, step and hyperparameters."""
    spec = emb._spec
    description = (
        spec.tables,
        spec.features,
        list(map(as_data, spec.usages.values())),
        list(map(spec.placement, spec.tables)),
    )
    facts = {
        "their tables, features, optimizers or plan": ascii(description),
        "their seed": emb._counters[..., SEED],
        "their step": emb.step,
        "their hyperparameters": emb._hyper,
    }
    require_equal(spec.all_ranks, emb.device, facts)


def gather(state: T) -> T:
    """`state` with every table whole, on every rank. All ranks call it together.

    Args:
        state: Any nest that holds states. Those that are whole already stay as they are.

    Returns:
        The same nest, which can then be exported or given to `pe.save`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.distributed.gather(emb).table("t").shape
        torch.Size([9, 4])
    """
    return map_nest(lambda each: _gathered(each) if isinstance(each, Embeddings) else each, state)


def _gathered(emb: Embeddings) -> Embeddings:
    return emb if emb._spec.ranks is None else for_each_member(_gather, emb)


@never_in_inference_mode
def _gather(emb: Embeddings) -> Embeddings:
    require_one_model(emb)
    spec, sources = emb._spec, emb._views()

    def read_shard(name: str, shard: ShardKeyCounts, buffer_name: BufferName) -> Iterator[Tensor]:
        to_send = sources[name][buffer_name]
        if shard.rank != spec.all_ranks.rank:
            to_send = to_send[:0]
        for rows in stretches(0, shard.stored, spec.tables[name].dim, emb.device):
            yield from_all_ranks(to_send[rows].to(emb.device), spec.all_ranks)

    whole_spec = intern(spec.tables, spec.features, split_by_place(spec.tables, spec.usages, places={}))
    whole = with_keys_from(emb, whole_spec, key_counts_of_shards(emb), read_shard, places={})
    for name, targets in whole._views().items():
        if KEYS in targets:  # it is keyed, and has been filled
            continue
        for rows, moved in moved_rows(spec, whole_spec, name, sources[name], emb.device):
            for buffer_name, values in moved.items():
                targets[buffer_name][rows] = values
    return whole
