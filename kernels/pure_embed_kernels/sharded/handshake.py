"""What ranks tell each other before anything else travels: what they are doing, and the sizes that follow.

So a fault on one rank raises on all of them, before anything is written, and none is left waiting.
"""

from __future__ import annotations

import enum
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from .. import collectives
from ..call.header import HEADER_WIDTH
from ..call.layout import Group, kept_with_group
from ..collectives import Ranks
from ..memory.streams import send
from .errors import fault_code, raise_everywhere

TICKETS = 3  # transfers that a rank remembers: this step's, the next one's, and one for an evaluation
FEATURE_WORDS = HEADER_WIDTH + 2  # the sizes, then the count of skipped ids and the worst
# A fixed size lets ranks that name different features find that out. Messages of unequal size would abort gloo.
_BLOCK = 512


class Purpose(enum.Enum):
    LOOKUP = "a lookup"
    UPDATE = "an update"
    PREFETCH = "a prefetch"
    IN_TORCH = "a derivative or a list of rows"


class Heading(NamedTuple):
    """The start of a notice. The tickets of the transfers that have the sender's ids follow, and then its sizes."""

    signature: int
    settings: int  # a checksum of the step, the seed and the hyperparameters
    fault: int
    where: int
    ticket: int  # for this transfer. Rank 0's counts


class Notices(NamedTuple):
    ticket: int
    held: list[set[int]]  # by rank, the tickets of transfers with its ids
    sizes: np.ndarray  # [ranks, features, FEATURE_WORDS]


@kept_with_group
def signature_of(group: Group) -> int:
    """Of all that a transfer depends on, which is the same for a lookup and an update."""
    assert group.sharding is not None
    tables = group.tables, group.sharding[1:], bool(group.keying), group.counts_repeats
    features = [feature._replace(joined_column=0) for feature in group.features]
    return zlib.crc32(ascii((features, tables, group.rows.dim, group.rows.compute_dtype)).encode())


def exchange_notices(
    groups: Sequence[Group],
    purpose: Purpose,
    *,
    where: bool,
    error: Exception | None,
    ticket: int,
    held: Sequence[int],
    sizes: np.ndarray,
    device: torch.device,
    settings: int = 0,
) -> Notices:
    """`sizes` has those for each rank. It raises on every rank if one has an `error`, or they disagree."""
    assert groups[0].sharding is not None
    ranks = groups[0].sharding.ranks
    signature = zlib.crc32(ascii([purpose.name, *map(signature_of, groups)]).encode())
    start = len(Heading._fields) + TICKETS
    end = start + sizes[0].size
    words = np.zeros((ranks.size, end + -end % _BLOCK), np.int64)
    words[:, : len(Heading._fields) + len(held)] = (
        *Heading(signature, settings, fault_code(error), where, ticket),
        *held,
    )
    words[:, start:end] = sizes.reshape(ranks.size, -1)
    equal = [words.shape[1]] * ranks.size
    arrived = collectives.all_to_all(send(torch.from_numpy(words).view(-1), device), equal, equal, ranks.process_group)
    words = arrived.cpu().numpy().reshape(words.shape)
    headings = [Heading(*each) for each in words[:, : len(Heading._fields)].tolist()]
    _agree(groups, purpose, headings, error, ranks, device)
    tickets = [set(each) - {0} for each in words[:, len(Heading._fields) : start].tolist()]
    return Notices(headings[0].ticket, tickets, words[:, start:end].reshape(sizes.shape))


def _agree(
    groups: Sequence[Group],
    purpose: Purpose,
    headings: Sequence[Heading],
    error: Exception | None,
    ranks: Ranks,
    device: torch.device,
) -> None:
    if len({each.signature for each in headings}) > 1:
        names = ", ".join(repr(feature.name) for group in groups for feature in group.features)
        raise ValueError(
            f"The ranks made different calls: rank {ranks.rank} made {purpose.value} of "
            f"{names}. All must name the same features; one with nothing to send passes empty ids."
        )
    if any(each.fault for each in headings):
        raise_everywhere([each.fault for each in headings], error, ranks, device)
    if odd := [rank for rank, each in enumerate(headings) if each.settings != headings[0].settings]:
        raise ValueError(
            f"All ranks must have one model, but the states of ranks 0 and {odd[0]} differ in their step, seed or "
            "hyperparameters."
        )
    if len({each.where for each in headings}) > 1:
        conditions = [bool(each.where) for each in headings]
        raise ValueError(f"`where` must be the same on every rank, but by rank it is {conditions}.")
