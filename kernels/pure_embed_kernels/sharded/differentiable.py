"""Routes a call in differentiable torch operations: each id goes, as a bag of one, to the ranks that hold its row.

Every rank sees the ids of all. So the memory grows with all ranks' batches, but not with their shards.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import torch
from torch import Tensor

from .. import collectives
from ..call.header import FeatureSizes, write_header
from ..call.layout import Group, Pooling, Spread
from ..call.operands import Operands
from ..private_torch.modes import in_plain_torch
from ..private_torch.transforms import is_batched, is_under_vmap
from ..reference.locate import Located, locate_one
from .handshake import Purpose, exchange_handshakes
from .send_ids import on_the_shard


class RoutedPositions:
    """A call's ids, sent to their shards. All ranks make it together.

    `local` is the call on this rank's shards, and `located` decodes the ids that this rank was given.
    """

    def __init__(self, call: Operands, where: Tensor | None) -> None:
        group = call.group
        assert group.sharding is not None
        self.dim = group.rows.dim
        self.sharding = group.sharding
        self.ranks = group.sharding.ranks
        self.columns = group.sharding.columns(group.rows.dim, self.ranks.rank)
        self.located, self.usable, self.counts = _located_on_all_ranks(call, where)

        features, ids = self._gathered(torch.stack([self.located.feature, call.ids], -1)).unbind(-1)
        positions, values = [], []
        for number, feature in enumerate(group.features):
            positions.append(((features == number) & group.holds(feature.table, ids)).nonzero()[:, 0])
            values.append(ids[positions[-1]] - group.held.tables[feature.table].first_id)
        self.held = torch.cat(positions)  # among the usable positions of all ranks

        counts = [len(feature_ids) for feature_ids in values]
        header = write_header([FeatureSizes(count, offsets=0, weights=0, outputs=count) for count in counts])
        unpooled = tuple(feature._replace(pooling=Pooling.NONE, padding_id=None) for feature in group.features)
        packed = torch.cat([torch.tensor(header, device=ids.device), *values])
        self.local = dataclasses.replace(
            call, group=on_the_shard(group, unpooled), ids=packed, weights=call.weights[:0].detach()
        )

    def _gathered(self, by_position: Tensor) -> Tensor:
        return collectives.from_all_ranks(by_position[self.usable], self.ranks, self.counts)

    def to_shards(self, by_position: Tensor) -> Tensor:
        """Sends a whole row for each of this rank's positions, and returns this rank's columns for each local id."""
        return self._gathered(by_position)[self.held, self.columns.start : self.columns.stop]

    def to_senders(self, rows: Tensor) -> Tensor:
        """Sends rows the opposite way to `to_shards`. Positions that hold no usable id get zeros."""
        ranks, count = self.ranks, len(self.usable)
        rows = torch.nn.functional.pad(rows, (self.columns.start, self.dim - self.columns.stop))
        answers = rows.new_zeros(sum(self.counts), self.dim).index_copy(0, self.held, rows)
        if self.sharding.spread is Spread.REPLICATED:
            local_answers = answers.split(self.counts)[ranks.rank]
        else:
            arrived = collectives.exchange_rows(answers, self.counts, [count] * ranks.size, ranks.process_group)
            local_answers = arrived.view(ranks.size, count, self.dim).sum(0)
        return local_answers.new_zeros(len(self.located.bag), self.dim).index_copy(0, self.usable, local_answers)


def _located_on_all_ranks(call: Operands, where: Tensor | None) -> tuple[Located, Tensor, list[int]]:
    """Returns the decoded ids, the positions of the usable ones, and their number on each rank."""
    if is_batched(call.ids):
        raise ValueError(
            "For a derivative of a sharded stack, the members must share their ids, which decide what travels."
        )
    is_wanted = where is None or is_under_vmap() or bool(where)
    try:
        located = locate_one(call.group, call.ids)
    except (IndexError, ValueError) as error:
        _exchange_counts(call.group, 0, is_wanted, error, call.ids.device)  # which raises on all of them
        raise
    usable = (located.bag >= 0).nonzero()[:, 0]
    return located, usable, _exchange_counts(call.group, len(usable), is_wanted, None, call.ids.device)


@in_plain_torch
def _exchange_counts(group: Group, count: int, where: bool, error: Exception | None, device: torch.device) -> list[int]:
    assert group.sharding is not None
    sizes = np.full(group.sharding.ranks.size, count)
    handshakes = exchange_handshakes(
        [group], Purpose.IN_TORCH, where=where, error=error, transfer_id=0, reusable=(), sizes=sizes, device=device
    )
    return handshakes.sizes.tolist()
