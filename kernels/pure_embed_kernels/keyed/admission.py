"""Gives rows to an update's new keys, for one member: in the order of the keys, after those that are stored."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..call.index import Found, KeyKernels
from ..call.keying import INDEX
from ..call.operands import Operands
from ..call.undo import History
from .eviction import Eviction, make_space


class Admission:
    """Making it changes only the translated ids and the key counts in `new_counters`. A full table evicts or raises."""

    __slots__ = ("admitted", "evictions", "new")

    def __init__(
        self,
        keys: KeyKernels,
        found: Found,
        where: Tensor | None,
        new_counters: Tensor,
        counters: Tensor,
        hyper: Tensor,
        buffers: Sequence[Tensor],
    ) -> None:
        self.admitted = admitted = keys.admit(found, counters, hyper, where, new_counters)
        self.evictions: Sequence[Eviction] = ()
        if not admitted.is_known_to_fit:
            call = Operands(keys.group, (), buffers, counters, hyper, found.ids)
            self.evictions = make_space(keys, call, admitted.counts(), new_counters)
        self.new = admitted.number(buffers[INDEX], found.ids, new_counters)

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        for eviction in self.evictions:
            eviction.write(buffers, history)
        if history is not None:
            history.add(self.new)
        self.admitted.store(buffers, self.new)
