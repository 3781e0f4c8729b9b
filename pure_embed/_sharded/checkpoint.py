"""Sharded checkpoints: a folder with the tables in torch.distributed.checkpoint's format, and the rest in ours.

Each save writes its tables to a new subfolder, and then replaces the one small file that names it. So a rank that
dies at any moment leaves the earlier checkpoint whole.
"""

from __future__ import annotations

import dataclasses
import math
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pure_embed_kernels import collectives
from pure_embed_kernels.places import is_in_a_folder

from .._base.modes import without_gradients
from .._storage import checkpoint as files
from .._storage.checkpoint.parts import name_of
from .._storage.nests import map_nest, restacked, unstacked
from .._tables.blank import free_host_memory, without_rows
from .._tables.placing import Places, checked_places, kept_apart
from .._tables.spec import Distribution, Kind, Spec, intern
from .._tables.state import Embeddings
from .keys import ShardKeyCounts, ShardReader, key_counts_of_shards, keyed_views, with_keys_from
from .planner import Plan, plan_for
from .states import MESHES, distribution_of, pinned_state, shards

_INDEX, _TABLES = "state.safetensors", re.compile(r"tables-[0-9a-f]{15}")


def _items(states: list[Embeddings]) -> dict[str, Any]:
    """What torch.distributed.checkpoint is to move. It stores once what several ranks offer under one name."""
    from torch.distributed.tensor import Shard

    items = {}
    for number, emb in enumerate(states):
        spec = emb._spec
        for name, (table, view) in shards(emb).items():
            placement, size = spec.placement(table), spec.tables[table]
            if not size.rows or (isinstance(placement, int) and not len(view)):
                continue
            if spec.ranks and (placement == "rows" or (placement == "columns" and view.dim() == 2)):
                shape = (size.rows, size.dim) if placement == "columns" else (size.rows, *view.shape[1:])
                whole = torch.empty(shape, device="meta")
                axis = Shard(int(placement == "columns"))
                view = _distributed(view, MESHES[spec.ranks.process_group], axis, whole)
            items[f"{number}/{name}"] = view
    return items


def _distributed(shard: Tensor, mesh: DeviceMesh, axis: Any, whole: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    if (
        shard.device.type != mesh.device_type
    ):  # a shard in the host's memory, which torch would move to the mesh's device
        mesh = DeviceMesh.from_group(mesh.get_group(), shard.device.type)
    return DTensor.from_local(shard, mesh, [axis], shape=whole.shape, stride=whole.stride())


def _shard_name(number: int, table: str, rank: int, kind: Kind) -> str:
    return f"{number}/{name_of('tables', table, 'shards', rank, *kind)}"


def _keyed_items(states: list[Embeddings], keyed: list[dict[str, list[ShardKeyCounts]]]) -> dict[str, Any]:
    """A keyed table is stored shard by shard, as its keys are in no order."""
    items: dict[str, Tensor] = {}
    for number, emb in enumerate(states):
        own = emb._spec.ranks.own if emb._spec.ranks else 0
        for table, views in keyed_views(emb).items():
            if any(part.rank == own and part.stored for part in keyed[number][table]):
                items |= {_shard_name(number, table, own, kind): view.contiguous() for kind, view in views.items()}
    return items


def _shard_reader(folder: Path, number: int, outline: Embeddings) -> ShardReader:
    import torch.distributed.checkpoint as dcp

    empty = keyed_views(outline)

    def read(table: str, rank: int, kind: Kind, count: int) -> Tensor:
        lines = torch.empty(count, empty[table][kind].shape[1], dtype=empty[table][kind].dtype, device="cpu")
        if count:
            dcp.load({_shard_name(number, table, rank, kind): lines}, checkpoint_id=folder, no_dist=True)
        return lines

    return read


def _ranks_of(states: list[Embeddings]) -> dict[str, Any]:
    groups = {each.process_group for emb in states if (each := emb._spec.ranks)}
    if len(groups) > 1 or (groups and not all(emb._spec.ranks for emb in states)):
        raise ValueError("The embeddings of one sharded checkpoint must all be on the same mesh.")
    return {"process_group": MESHES[groups.pop()].get_group()} if groups else {"no_dist": True}


def _on_device_of(states: list[Embeddings]) -> AbstractContextManager[object]:
    """Under NCCL, torch sends its plans through the current device, which must be this rank's own."""
    if states and states[0].device.type == "cuda":
        return torch.cuda.device(states[0].device)
    return nullcontext()


@contextmanager
def _reporting(path: Path, action: str) -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:  # not an Exception, and pages long
        rank, (cause, _) = min(error.failures.items())
        raise OSError(
            f"{action} the tables of {path} failed on rank {rank}: {type(cause).__name__}: {cause}"
        ) from error


def _require_memory(emb: Embeddings) -> None:
    """torch's format has each shard in memory while it writes or reads that, which one in a folder may not fit."""
    for table, view in shards(emb).values():
        if is_in_a_folder(view) and view.nbytes > free_host_memory():
            raise MemoryError(
                f"This rank's part of table {table!r} lies in a folder, and is larger than the free memory that "
                "torch's format would bring it into. Split it over more ranks, or save a whole state with pe.save."
            )


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Writes a checkpoint to a folder that all ranks can reach, atomically. All ranks call it together.

    Each rank writes its own shards. What lies outside the tables, such as the dense parameters, is taken from rank 0.

    Args:
        state: Any nest that `pe.save` takes, with embeddings in it.
        path: Of the folder.

    Returns:
        None.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.distributed.save(emb, "run")
    """
    import torch.distributed.checkpoint as dcp

    folder, states = Path(path), []

    def outline(part: Any) -> Any:
        if not isinstance(part, Embeddings):
            return part
        _require_memory(part)
        states.append(pinned_state(part))
        return without_rows(part)

    rest, ranks = map_nest(outline, unstacked(state)), _ranks_of(states)
    if not states:
        raise TypeError("pe.distributed.save takes a state with embeddings in it.")
    where = states[0]._spec.ranks

    def from_rank_0(number: int) -> int:
        mine = states[0]._counters.new_tensor(0 if where and where.own else number)
        return int(collectives.all_reduce(mine, "sum", where.process_group)) if where else number

    tables = f"tables-{from_rank_0(secrets.randbits(60)):015x}"
    keyed = list(map(key_counts_of_shards, states))
    is_first = not (where and where.own)
    try:
        with _reporting(folder, "Saving"), _on_device_of(states):
            dcp.save(_items(states) | _keyed_items(states, keyed), storage_writer=_writer(folder / tables), **ranks)
    except OSError:  # on every rank, once all have stopped writing
        shutil.rmtree(folder / tables, ignore_errors=True)
        raise
    failed = True
    try:
        if is_first:
            rows = [{name: table.rows for name, table in emb._spec.tables.items()} for emb in states]
            index = {"tables": tables, "rows": rows, "state": rest}
            if any(keyed):
                index["keys"] = [{name: list(map(list, parts)) for name, parts in each.items()} for each in keyed]
            _commit(folder, index)
        failed = False
    finally:
        failed_there = from_rank_0(failed)  # also keeps the others from going on before the checkpoint is complete
    if failed_there:
        raise OSError(f"Saving {folder} failed on rank 0. Any earlier checkpoint is intact.")


def _writer(folder: Path) -> Any:
    from torch.distributed.checkpoint import FileSystemWriter

    class CandidWriter(FileSystemWriter):
        def write_data(self, *arguments: Any) -> Any:
            try:
                return super().write_data(*arguments)
            except RuntimeError as error:  # torch's archive hides a failed write behind "unexpected pos"
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    # Copying ahead would wait only for the current device, and write a state on another before its bytes arrive.
    return CandidWriter(folder, per_thread_copy_ahead=0)


def _commit(folder: Path, index: dict[str, Any]) -> None:
    """Writes the file that names the new tables, and removes whichever tables are then not in use."""
    try:
        files.save(index, folder / _INDEX)
    except Exception:
        shutil.rmtree(folder / index["tables"], ignore_errors=True)
        raise
    for older in folder.iterdir():
        if _TABLES.fullmatch(older.name) and older.name != index["tables"]:
            shutil.rmtree(older, ignore_errors=True)


@without_gradients
def load(
    path: str | os.PathLike[str],
    *,
    mesh: DeviceMesh | None = None,
    plan: Plan | None = None,
    device: torch.device | str = "cpu",
    provide: Mapping[str, Any] | None = None,
    exchange_dtype: torch.dtype | None = None,
) -> Any:
    """What `save` wrote, on any number of ranks. The tables' format is torch's, which holds pickles: trust the source.

    Args:
        path: Of the folder.
        mesh: The ranks to load on, which all call this together. Without it, the tables are whole in this process.
        plan: By default, one that the planner makes for the mesh.
        device: This rank's own.
        provide: As for `pe.load`.
        exchange_dtype: As for `init`. A checkpoint does not hold it.

    Returns:
        The nest, with this rank's shards in it.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.distributed.save(emb, "run")
        >>> torch.equal(pe.distributed.load("run").table("t"), emb.table("t"))
        True
    """
    import torch.distributed.checkpoint as dcp

    folder, states = Path(path), []  # type: ignore[var-annotated]
    if plan is not None and mesh is None:
        raise ValueError("Loading under a plan needs the mesh as well.")
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"{folder} is not a folder that pe.distributed.save completed: it has no {_INDEX}.")
    index = files.load(folder / _INDEX, device=device, provide=provide)
    if not (isinstance(index, dict) and _TABLES.fullmatch(str(index.get("tables")))):
        raise ValueError(f"{folder / _INDEX} was not written by pe.distributed.save.")

    def full_size(part: Any) -> Any:
        if not isinstance(part, Embeddings):
            return part
        spec, rows = part._spec, index["rows"][len(states)]
        tables = {name: dataclasses.replace(table, rows=rows[name]) for name, table in spec.tables.items()}
        where = None
        places: Places = {}
        if mesh is not None:
            chosen = plan or plan_for(tables, spec.features, spec.modes, mesh.size(), math.inf, {}, {})
            where = _with_quantized_rows_whole(spec, distribution_of(tables, chosen, mesh, device, exchange_dtype))
            places = checked_places(chosen.place, tables, device)
        listed = index["keys"][len(states)] if spec.key_counts_at else {}
        keyed = {name: [ShardKeyCounts(*each) for each in parts] for name, parts in listed.items()}
        read = _shard_reader(folder / index["tables"], len(states), part)
        with _reporting(folder, "Loading"):
            states.append(
                with_keys_from(
                    part,
                    intern(tables, spec.features, kept_apart(tables, spec.modes, places), where),
                    keyed,
                    read,
                    places,
                )
            )
        return states[-1]

    state = map_nest(full_size, index["state"])
    with _reporting(folder, "Loading"), _on_device_of(states):
        dcp.load(_items(states), checkpoint_id=folder / index["tables"], **_ranks_of(states))
    return restacked(state)


def _with_quantized_rows_whole(spec: Spec, where: Distribution) -> Distribution:
    """A quantized row has one scale, so it cannot be split by columns."""
    placements = [
        "rows" if placement == "columns" and spec.group_of(name).layout.rows.bits else placement
        for name, placement in zip(spec.tables, where.placements, strict=True)
    ]
    return where._replace(placements=tuple(placements))
