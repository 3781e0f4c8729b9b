"""Fills the tables of a state that nobody else has yet, a stretch of rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pure_embed_kernels import back_ends, noise
from pure_embed_kernels.call.group_state import KEYS, WEIGHTS, Kind
from pure_embed_kernels.call.keying import STORED
from pure_embed_kernels.call.rows import INIT_SCALE
from pure_embed_kernels.reference.first_values import first_rows, first_weights
from pure_embed_kernels.reference.index import TorchKeys
from pure_embed_kernels.torch_private import is_plain_eager

from .extents import Occupancy, layout_now
from .spec import Spec
from .state import Embeddings

_CHUNK = {"cpu": 1 << 17}  # elements at a time, so that the temporaries stay in cache
_DEVICE_CHUNK = 1 << 23


def stretches(start: int, stop: int, dim: int, device: torch.device) -> Iterator[slice]:
    size = _CHUNK.get(device.type, _DEVICE_CHUNK) // dim
    return (slice(low, min(low + size, stop)) for low in range(start, stop, size))


def fill_first(spec: Spec, name: str, views: Mapping[Kind, Tensor], seed: int, hyper: Tensor, start: int = 0) -> None:
    """Gives a table's rows from `start` on their first values. `hyper` ends as a table's hyperparameters do."""
    layout, table = spec.group_of(name).layout, spec.tables[name]
    ids, columns = spec.span(name)
    key = noise.table_key(seed, 0, noise.salt(name))
    origin = layout.keying.origin if layout.keying else None
    for rows in stretches(start, len(views[WEIGHTS]), table.dim, hyper.device):
        own = (
            views[KEYS][rows, 0]
            if table.keyed
            else ids.start + torch.arange(rows.start, rows.stop, device=hyper.device)
        )
        lines = first_rows(layout.held.rows, origin, key, hyper, own)
        if len(columns) < table.dim:
            lines[0] = first_weights(key, own, hyper[INIT_SCALE], columns, table.dtype)
        for view, values in zip(views.values(), lines, strict=False):
            view[rows] = values
    if not table.keyed and table.padding_id is not None and table.padding_id in ids[start:]:
        views[WEIGHTS][table.padding_id - ids.start] = 0


def link_keys(emb: Embeddings, occupied: Mapping[str, Occupancy]) -> None:
    """Makes the index of each of these tables, whose keys and key counts are in place."""
    for group in emb._spec.groups:
        for table in layout_now(group, occupied).tables:
            if table.name not in occupied or not occupied[table.name].stored:
                continue
            kernels = back_ends.key_kernels(emb.device) if is_plain_eager() else TorchKeys
            index = group.named(emb._buffers).index.narrow(-2, table.first_row, table.rows)
            stored = emb._counters[..., emb._spec.key_counts_at[table.name] + STORED]
            for member in itertools.product(*map(range, stored.shape)):
                kernels.relink(index[member], int(stored[member]))
