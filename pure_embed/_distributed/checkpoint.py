"""Saves and loads sharded checkpoints: a folder with a file of tables from each rank, and a manifest with all the rest.

Each save writes its tables to a new subfolder, and then replaces the manifest, which names that subfolder. So a rank
that dies at any moment leaves the earlier checkpoint whole.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pure_embed_kernels.call.named_buffers import BufferName
from pure_embed_kernels.collectives import ALONE, number_of_each_rank
from pure_embed_kernels.sharded.errors import failing_together

from .._base.nests import instances_in, map_nest
from .._base.torch_modes import without_gradients
from .._checkpoint.load import load as load_file
from .._checkpoint.save import save as save_file
from .._deltas.delta import restacked, unstacked
from .._tables.allocate import without_rows
from .._tables.placement import Places, checked_places, split_by_place
from .._tables.read_shards import blocks_of
from .._tables.spec import Spec, intern
from .._tables.state import Embeddings
from .._training.train_state import TrainState
from .init import distribution_of, ranks_of_mesh, require_one_model
from .move_keys import ShardKeyCounts, key_counts_of_shards, with_keys_from
from .planner import Plan, plan_for
from .shard_files import (
    Pieces,
    fill_from,
    list_pieces,
    list_pieces_of_format_1,
    shard_in_order,
    stored_name,
    write_pieces,
)

_MANIFEST = "state.safetensors"
_SUBFOLDER_PATTERN = re.compile(r"tables-[0-9a-f]{15}")
_EXTRAS = "extra-{rank}.safetensors"
_FORMAT = 2


@without_gradients
def save(state: object, path: str | os.PathLike[str]) -> None:
    """Writes a checkpoint to a folder that all ranks can reach, atomically. All ranks call it together.

    Each rank writes its own shards and its own `extra`. All else, such as the dense parameters, is taken from rank 0.

    Args:
        state: Any nest that `pe.save` takes, with embeddings in it.
        path: Of the folder.

    Returns:
        None.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.distributed.save(emb, "run")
    """
    folder = Path(path)
    state = unstacked(state)
    states = instances_in(state, Embeddings)
    if not states:
        raise TypeError("pe.distributed.save takes a state with embeddings in it.")
    if len({emb._spec.ranks for emb in states}) > 1:
        raise ValueError("The embeddings of one sharded checkpoint must all be on the same mesh.")
    ranks, device = states[0]._spec.all_ranks, states[0].device
    for emb in states:
        require_one_model(emb)

    subfolder = f"tables-{number_of_each_rank(secrets.randbits(60), ranks, device)[0]:015x}"
    outline = map_nest(lambda node: without_rows(node) if isinstance(node, Embeddings) else node, state)
    key_counts = [
        {name: list(map(list, counts)) for name, counts in key_counts_of_shards(emb).items()} for emb in states
    ]
    extras = [each.extra for each in instances_in(outline, TrainState)]
    manifest = {
        "format": _FORMAT,
        "ranks": ranks.size,
        "tables": subfolder,
        "rows": [{name: table.rows for name, table in emb._spec.tables.items()} for emb in states],
        "keys": key_counts,
        "has_extras": bool(extras),
        "state": outline,
    }
    try:
        with failing_together(ranks, device):
            write_pieces(folder / subfolder, states)
            if ranks.rank and manifest["has_extras"]:
                save_file(extras, folder / subfolder / _EXTRAS.format(rank=ranks.rank))
    except (OSError, TypeError, ValueError):  # every rank gets here, once all have stopped writing
        shutil.rmtree(folder / subfolder, ignore_errors=True)
        raise
    with failing_together(ranks, device):  # this also makes the other ranks wait until the checkpoint is complete
        if ranks.rank == 0:
            _commit(folder, manifest, subfolder)


def _commit(folder: Path, manifest: object, subfolder: str) -> None:
    """Writes the manifest, which names the new tables, and removes whichever tables are then not in use."""
    path = folder / _MANIFEST
    earlier_inode = path.exists() and path.stat().st_ino
    try:
        save_file(manifest, path)
    except Exception:
        # If the inode has changed, the manifest was replaced and only syncing failed.
        if earlier_inode == (path.exists() and path.stat().st_ino):
            shutil.rmtree(folder / subfolder, ignore_errors=True)
        raise
    for older in folder.iterdir():
        if _SUBFOLDER_PATTERN.fullmatch(older.name) and older.name != subfolder:
            shutil.rmtree(older, ignore_errors=True)


@without_gradients
def load(
    path: str | os.PathLike[str],
    *,
    mesh: DeviceMesh | None = None,
    plan: Plan | None = None,
    device: torch.device | str = "cpu",
    provide: Mapping[str, object] | None = None,
    exchange_dtype: torch.dtype | None = None,
) -> Any:
    """What `save` wrote, on any number of ranks.

    Args:
        path: Of the folder.
        mesh: The ranks to load on, which all call this together. Without it, the tables are whole in this process.
        plan: By default, one that the planner makes for the mesh.
        device: This rank's device.
        provide: As for `pe.load`.
        exchange_dtype: As for `init`. A checkpoint does not hold it.

    Returns:
        The nest, with this rank's shards in it. If the number of ranks has changed, all get the `extra` of rank 0.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.distributed.save(emb, "run")
        >>> torch.equal(pe.distributed.load("run").table("t"), emb.table("t"))
        True
    """
    folder = Path(path)
    if plan is not None and mesh is None:
        raise ValueError("Loading under a plan needs the mesh as well.")
    ranks = ALONE if mesh is None else ranks_of_mesh(mesh)
    with failing_together(ranks, torch.device(device)):
        manifest = _read_manifest(folder, device, provide)
        subfolder = folder / manifest["tables"]
        pieces = (
            list_pieces(subfolder, manifest["ranks"]) if "format" in manifest else list_pieces_of_format_1(subfolder)
        )
        if ranks.rank and ranks.size == manifest["ranks"] and manifest.get("has_extras"):
            extras = load_file(subfolder / _EXTRAS.format(rank=ranks.rank), device=device, provide=provide)
            for state, extra in zip(instances_in(manifest["state"], TrainState), extras, strict=True):
                vars(state)["extra"] = extra  # nobody else has this state yet
        state_indices = itertools.count()

        def with_tables(node: object) -> object:
            if not isinstance(node, Embeddings):
                return node
            state_index = next(state_indices)
            spec, places = _spec_on(mesh, plan, node, manifest["rows"][state_index], exchange_dtype)
            listed = manifest["keys"][state_index] if spec.key_counts_at else {}
            shards = {name: [ShardKeyCounts(*each) for each in counts] for name, counts in listed.items()}
            return _filled(node, spec, places, shards, pieces, state_index)

        return restacked(map_nest(with_tables, manifest["state"]))


def _read_manifest(folder: Path, device: torch.device | str, provide: Mapping[str, object] | None) -> dict[str, Any]:
    if not (folder / _MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} is not a folder that pe.distributed.save completed: it has no {_MANIFEST}.")
    manifest = load_file(folder / _MANIFEST, device=device, provide=provide)
    if not (isinstance(manifest, dict) and _SUBFOLDER_PATTERN.fullmatch(str(manifest.get("tables")))):
        raise ValueError(f"{folder / _MANIFEST} was not written by pe.distributed.save.")
    if manifest.get("format", 1) > _FORMAT:
        raise ValueError(
            f"{folder} has format {manifest['format']}, newer than the {_FORMAT} that this pure_embed reads. Upgrade."
        )
    return manifest


def _spec_on(
    mesh: DeviceMesh | None,
    plan: Plan | None,
    outline: Embeddings,
    rows: Mapping[str, int],
    exchange_dtype: torch.dtype | None,
) -> tuple[Spec, Places]:
    """Returns the spec and the places that a saved state gets on this mesh."""
    spec, device = outline._spec, outline.device
    tables = {name: dataclasses.replace(table, rows=rows[name]) for name, table in spec.tables.items()}
    if mesh is None:
        return intern(tables, spec.features, spec.usages), {}
    plan = plan or plan_for(tables, spec.features, spec.usages, mesh.size(), math.inf, {}, {})
    places = checked_places(plan.place, tables, device)
    distribution = distribution_of(tables, plan, mesh, device, exchange_dtype)
    # A quantized row has one scale, so it cannot be split by columns.
    placements = [
        "rows" if placement == "columns" and spec.group_of(name).layout.rows.bits else placement
        for name, placement in zip(tables, distribution.placements, strict=True)
    ]
    distribution = distribution._replace(placements=tuple(placements))
    return intern(tables, spec.features, split_by_place(tables, spec.usages, places), distribution), places


def _filled(
    outline: Embeddings,
    spec: Spec,
    places: Places,
    shards: Mapping[str, list[ShardKeyCounts]],
    pieces: Pieces,
    state_index: int,
) -> Embeddings:
    """Returns a state with the counters and hyperparameters of `outline`, and this rank's rows from the files."""

    def read_shard(name: str, shard: ShardKeyCounts, buffer_name: BufferName) -> Iterator[Tensor]:
        return shard_in_order(pieces, stored_name(state_index, name, buffer_name, shard.rank), shard.stored)

    emb = with_keys_from(outline, spec, shards, read_shard, places)
    for name, views in emb._views().items():
        if name in shards:  # it is keyed, and has been filled
            continue
        for buffer_name, view in views.items():
            block = blocks_of(spec, name, buffer_name, view.shape[1])[spec.all_ranks.rank]
            fill_from(pieces, stored_name(state_index, name, buffer_name), view, block)
    return emb
