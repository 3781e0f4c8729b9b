"""Ids travel to the shards, and pooled rows travel back."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import collectives
from ..back_ends import device_backend
from ..call.layout import Pooling
from ..call.operands import Operands
from ..memory import recycled
from ..reference import step
from ..reference.locate import Located, locate
from .delivery import deliver
from .routing import Route, travels_by_id


def located(call: Operands) -> Located:
    return Located(*(field[0] for field in locate(call.group, call.ids.unsqueeze(0))))


def reads_whole_rows(local: Operands) -> bool:
    """Whether a lookup needs more than this rank's columns, as `max_norm` does."""
    return bool(local.group.part and local.group.rows.read and local.group.rows.read.reduces)


def fetch(call: Operands) -> list[tuple[Route, dict[int, Tensor]]]:
    """For each feature, the rows that each rank answered with."""
    sharding, (routes, local, entries, _) = call.group.sharding, deliver(call, updating=False)
    assert sharding is not None
    ranks, width = range(sharding.ranks.size), len(sharding.columns(call.group.rows.dim, sharding.ranks.own))
    asked = [0] * len(ranks)
    for rank, _, outputs in entries:
        asked[rank] += outputs
    pooled = recycled((sum(asked), width), call.weights.dtype, call.weights.device)
    if local and reads_whole_rows(local):
        pooled = step.lookup(local, located(local), len(pooled))
    elif local:
        device_backend(local.group, pooled.device).bind_lookup(local, len(pooled))(local, pooled)

    widths = [len(sharding.columns(call.group.rows.dim, rank)) for rank in ranks]
    sizes = [[route.messages[r].outputs * widths[r] if r in route.messages else 0 for route in routes] for r in ranks]
    answers = collectives.all_to_all(
        pooled.reshape(-1), [n * width for n in asked], list(map(sum, sizes)), sharding.ranks.process_group
    )
    pieces = answers.split([size for its_sizes in sizes for size in its_sizes])
    return [
        (route, {rank: pieces[rank * len(routes) + i].view(-1, widths[rank]) for rank in route.messages})
        for i, route in enumerate(routes)
    ]


def by_position(route: Route, answers: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
    """For ids that travelled singly: their positions, and their rows."""
    assert route.split is not None
    return torch.cat(route.split.positions), torch.cat(list(answers.values()))


def peaks(route: Route, positions: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each bag's maxima, and an index of each row's bag."""
    assert route.split is not None
    index = route.split.bag[positions].unsqueeze(-1).expand_as(rows)
    return rows.new_zeros(route.own.outputs, rows.shape[1]).scatter_reduce(
        0, index, rows, "amax", include_self=False
    ), index


def lookup(call: Operands, out: Tensor) -> None:
    fetched = fetch(call)
    for (route, answers), its_out in zip(fetched, out.split([route.own.outputs for route, _ in fetched]), strict=True):
        if route.split is None:
            torch.cat(list(answers.values()), 1, out=its_out)
        elif not travels_by_id(route.feature):
            torch.sum(torch.stack(list(answers.values())), 0, out=its_out)
            if route.split.divisor is not None:
                its_out /= route.split.divisor
        elif route.feature.pooling is Pooling.NONE:
            its_out.zero_().index_copy_(0, *by_position(route, answers))
        else:
            its_out.copy_(peaks(route, *by_position(route, answers))[0])
