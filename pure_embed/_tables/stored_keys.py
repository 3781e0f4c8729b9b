"""Finds out which keys a keyed table has stored."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pure_embed_kernels import collectives
from pure_embed_kernels.call.group_state import KEYS
from pure_embed_kernels.call.keying import CAPACITY
from pure_embed_kernels.reference.index import find
from pure_embed_kernels.torch_private import is_plain_eager

from .._base.marks import opaque
from .._history.rewind import pinned
from .ids import check_tensor
from .spec import SPECS


@opaque
def are_stored(key: str, name: str, buffers: Sequence[Tensor], counters: Tensor, keys: Tensor) -> Tensor:
    spec = SPECS[key]
    flat = check_tensor(f"table {name!r}", "keys", keys, counters.device).flatten().long()
    group = spec.group_of(name)
    index = buffers[group.position(KEYS)]
    if not torch.compiler.is_compiling() and is_plain_eager():
        (index,) = pinned([index])
    assert group.layout.keying is not None
    capacities = torch.stack([counters[at + CAPACITY] for at in group.layout.keying.counts_at])
    number = spec.index(name).table
    span = torch.stack([capacities[:number].sum(), capacities[number]]).unsqueeze(0)
    if spec.ranks is None:
        return (find(index, span, flat)[0] >= 0).view(keys.shape)

    if torch.compiler.is_compiling():
        raise ValueError(f"Which keys the shards of {name!r} have cannot be compiled. Ask outside pe.jit.")
    counts = collectives.number_of_each_rank(len(flat), spec.ranks, flat.device)
    is_here = find(index, span, collectives.from_all_ranks(flat, spec.ranks, counts))[0] >= 0
    holders = collectives.all_reduce(is_here.int(), "sum", spec.ranks.process_group)
    return (holders.split(list(counts))[spec.ranks.own] > 0).view(keys.shape)
