"""Sharded checkpoints: a folder with a file of tables from each rank, and one small file with all the rest.

Each save writes its tables to a new subfolder, and then replaces the one small file that names it. So a rank that
dies at any moment leaves the earlier checkpoint whole.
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

from .._base.torch_modes import without_gradients
from .._checkpoint.load import load as load_file
from .._checkpoint.save import save as save_file
from .._deltas.delta import restacked, unstacked
from .._tables.allocate import without_rows
from .._tables.placement import Places, checked_places, kept_apart
from .._tables.read_shards import blocks_of
from .._tables.spec import Spec, intern
from .._tables.state import Embeddings
from .._training.train_state import TrainState
from .._trees.nests import instances_in, map_nest
from .init import distribution_of, ranks_of_mesh, require_one_model
from .move_keys import ShardKeyCounts, key_counts_of_shards, with_keys_from
from .planner import Plan, plan_for
from .shard_files import Pieces, buffer_name, fill_from, in_order, list_pieces, list_pieces_of_format_1, write_pieces

_INDEX = "state.safetensors"
_TABLES = re.compile(r"tables-[0-9a-f]{15}")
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
    folder, state = Path(path), unstacked(state)
    states = instances_in(state, Embeddings)
    if not states:
        raise TypeError("pe.distributed.save takes a state with embeddings in it.")
    if len({emb._spec.ranks for emb in states}) > 1:
        raise ValueError("The embeddings of one sharded checkpoint must all be on the same mesh.")
    ranks, device = states[0]._spec.all_ranks, states[0].device
    for emb in states:
        require_one_model(emb)

    tables = f"tables-{number_of_each_rank(secrets.randbits(60), ranks, device)[0]:015x}"
    outline = map_nest(lambda part: without_rows(part) if isinstance(part, Embeddings) else part, state)
    extras = [each.extra for each in instances_in(outline, TrainState)]
    index = {
        "format": _FORMAT,
        "ranks": ranks.size,
        "tables": tables,
        "rows": [{name: table.rows for name, table in emb._spec.tables.items()} for emb in states],
        "keys": [{name: list(map(list, parts)) for name, parts in key_counts_of_shards(emb).items()} for emb in states],
        "has_extras": bool(extras),
        "state": outline,
    }
    try:
        with failing_together(ranks, device):
            write_pieces(folder / tables, states)
            if ranks.rank and index["has_extras"]:
                save_file(extras, folder / tables / _EXTRAS.format(rank=ranks.rank))
    except (OSError, TypeError, ValueError):  # on every rank, once all have stopped writing
        shutil.rmtree(folder / tables, ignore_errors=True)
        raise
    with failing_together(ranks, device):  # which also keeps the others from going on before the checkpoint is complete
        if ranks.rank == 0:
            _commit(folder, index, tables)


def _commit(folder: Path, index: object, tables: str) -> None:
    """Writes the file that names the new tables, and removes whichever tables are then not in use."""
    path = folder / _INDEX
    earlier = path.exists() and path.stat().st_ino
    try:
        save_file(index, path)
    except Exception:
        if earlier == (path.exists() and path.stat().st_ino):  # or else it was replaced, and only syncing failed
            shutil.rmtree(folder / tables, ignore_errors=True)
        raise
    for older in folder.iterdir():
        if _TABLES.fullmatch(older.name) and older.name != tables:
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
        device: This rank's own.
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
        index = _read_index(folder, device, provide)
        tables = folder / index["tables"]
        pieces = list_pieces(tables, index["ranks"]) if "format" in index else list_pieces_of_format_1(tables)
        if ranks.rank and ranks.size == index["ranks"] and index.get("has_extras"):
            extras = load_file(tables / _EXTRAS.format(rank=ranks.rank), device=device, provide=provide)
            for state, extra in zip(instances_in(index["state"], TrainState), extras, strict=True):
                vars(state)["extra"] = extra  # nobody else has this state yet
        numbers = itertools.count()

        def with_tables(part: object) -> object:
            if not isinstance(part, Embeddings):
                return part
            number = next(numbers)
            spec, places = _spec_on(mesh, plan, part, index["rows"][number], exchange_dtype)
            listed = index["keys"][number] if spec.key_counts_at else {}
            shards = {name: [ShardKeyCounts(*each) for each in parts] for name, parts in listed.items()}
            return _filled(part, spec, places, shards, pieces, number)

        return restacked(map_nest(with_tables, index["state"]))


def _read_index(folder: Path, device: torch.device | str, provide: Mapping[str, object] | None) -> dict[str, Any]:
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"{folder} is not a folder that pe.distributed.save completed: it has no {_INDEX}.")
    index = load_file(folder / _INDEX, device=device, provide=provide)
    if not (isinstance(index, dict) and _TABLES.fullmatch(str(index.get("tables")))):
        raise ValueError(f"{folder / _INDEX} was not written by pe.distributed.save.")
    if index.get("format", 1) > _FORMAT:
        raise ValueError(
            f"{folder} has format {index['format']}, newer than the {_FORMAT} that this pure_embed reads. Upgrade."
        )
    return index


def _spec_on(
    mesh: DeviceMesh | None,
    plan: Plan | None,
    outline: Embeddings,
    rows: Mapping[str, int],
    exchange_dtype: torch.dtype | None,
) -> tuple[Spec, Places]:
    spec, device = outline._spec, outline.device
    tables = {name: dataclasses.replace(table, rows=rows[name]) for name, table in spec.tables.items()}
    if mesh is None:
        return intern(tables, spec.features, spec.usages), {}
    plan = plan or plan_for(tables, spec.features, spec.usages, mesh.size(), math.inf, {}, {})
    places = checked_places(plan.place, tables, device)
    where = distribution_of(tables, plan, mesh, device, exchange_dtype)
    # A quantized row has one scale, so it cannot be split by columns.
    placements = [
        "rows" if placement == "columns" and spec.group_of(name).layout.rows.bits else placement
        for name, placement in zip(tables, where.placements, strict=True)
    ]
    where = where._replace(placements=tuple(placements))
    return intern(tables, spec.features, kept_apart(tables, spec.usages, places), where), places


def _filled(
    outline: Embeddings,
    spec: Spec,
    places: Places,
    shards: Mapping[str, list[ShardKeyCounts]],
    pieces: Pieces,
    number: int,
) -> Embeddings:
    def of_shard(name: str, shard: ShardKeyCounts, kind: BufferName) -> Iterator[Tensor]:
        return in_order(pieces, buffer_name(number, name, kind, shard.rank), shard.stored)

    emb = with_keys_from(outline, spec, shards, of_shard, places)
    for name, views in emb._views().items():
        for kind, view in () if name in shards else views.items():
            block = blocks_of(spec, name, kind, view.shape[1])[spec.all_ranks.rank]
            fill_from(pieces, buffer_name(number, name, kind), view, block)
    return emb
