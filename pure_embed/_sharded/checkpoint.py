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

from .._base.modes import without_gradients
from .._storage import checkpoint as files
from .._storage.checkpoint.parts import name_of
from .._storage.nests import map_nest
from .._tables.blank import without_rows
from .._tables.placing import Places, checked_places, kept_apart, places_of
from .._tables.spec import Kind, intern
from .._tables.state import Embeddings
from .keys import ShardCensus, ShardReader, censuses, keyed_views, with_keys_from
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
                whole = torch.empty((size.rows, size.dim)[: view.dim()], device="meta")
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


def _keyed_items(states: list[Embeddings], keyed: list[dict[str, list[ShardCensus]]]) -> dict[str, Any]:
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
        if part.step.dim() or part._spec.is_frozen:
            raise ValueError("A frozen state or a stack of states is not sharded. Save it with pe.save.")
        if any(place.folder for place in places_of(part).values()):
            raise ValueError("torch's format would bring a table in a folder into memory. Save it with pe.save.")
        states.append(pinned_state(part))
        return without_rows(part)

    rest, ranks = map_nest(outline, state), _ranks_of(states)
    if not states:
        raise TypeError("pe.distributed.save takes a state with embeddings in it.")
    where = states[0]._spec.ranks

    def from_rank_0(number: int) -> int:
        mine = states[0]._counters.new_tensor(0 if where and where.own else number)
        return int(collectives.all_reduce(mine, "sum", where.process_group)) if where else number

    tables = f"tables-{from_rank_0(secrets.randbits(60)):015x}"
    keyed = list(map(censuses, states))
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
            where = distribution_of(tables, chosen, mesh, device, exchange_dtype)
            places = checked_places(chosen.place, tables, device)
        listed = index["keys"][len(states)] if spec.census_of else {}
        keyed = {name: [ShardCensus(*each) for each in parts] for name, parts in listed.items()}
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
    return state
