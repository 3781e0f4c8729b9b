"""Checks the `place` option, which puts tables outside the device's memory, and groups the tables by their places."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import torch

from pure_embed_kernels.memory.placement import Place, place_of

from .._base.errors import described, unknown
from .._optim.algorithm import Usage
from .config import Table
from .state import Embeddings

Where: TypeAlias = Mapping[str, str | os.PathLike[str]]  # the `place` option, as users give it
Places: TypeAlias = Mapping[str, Place]  # it has only the tables that are placed
HOST = "host"


def checked_places(place: object, tables: Mapping[str, object], device: torch.device | str) -> Places:
    if place is None:
        return {}
    if not isinstance(place, Mapping):
        raise TypeError(f"place must be a dict from table names to 'host' or a folder, not {described(place)}.")
    target = torch.empty(0, device=device).device
    found = {name: _place(name, where, tables, target) for name, where in place.items()}
    return {name: checked for name, checked in found.items() if checked is not None}


def _place(name: str, where: object, tables: Mapping[str, object], device: torch.device) -> Place | None:
    if name not in tables:
        raise unknown("table", name, tables, " to place")
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"Table {name!r} must be placed on the 'host' or in a folder, not {described(where)}.")
    if where == HOST and device.type in ("cpu", "cuda"):
        return Place(None, device) if device.type == "cuda" else None  # the CPU's tables are there anyway
    if device.type != "cpu":
        raise ValueError(f"Table {name!r} cannot lie in {os.fspath(where)!r}, which {device} cannot reach. Try 'host'.")
    if sys.platform != "linux":
        raise ValueError(f"Table {name!r} cannot lie in a folder on {sys.platform}: that needs Linux.")
    if not os.fspath(where) or not Path(where).is_dir():
        raise FileNotFoundError(f"Table {name!r} is to lie in {os.fspath(where)!r}, but there is no such folder.")
    return Place(Path(where).resolve(), device)


def places_of(emb: Embeddings) -> Places:
    found: dict[str, Place] = {}
    for group in emb._spec.groups:
        if place := place_of(group.named(emb._buffers).weights):
            found |= dict.fromkeys((table.name for table in group.layout.tables), place)
    return found


def split_by_place(
    tables: Mapping[str, Table], usages: Mapping[str, Usage], places: Mapping[str, object]
) -> dict[str, Usage]:
    """Returns `usages` with a different `part` for each place, as tables in different places cannot share a buffer.

    Parts are numbered from 0 among tables that could otherwise share one. So tables that are all in one place have the
    same spec as tables that are not placed.
    """
    seen: dict[object, list[object]] = {}
    separated = {}
    for name, table in tables.items():
        usage = dataclasses.replace(usages[name], part=0)
        place = places.get(name)
        known_places = seen.setdefault((table.dim, table.dtype, usage), [])
        if place not in known_places:
            known_places.append(place)
        separated[name] = dataclasses.replace(usage, part=known_places.index(place))
    return separated
