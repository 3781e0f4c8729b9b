"""The *handshake* that ranks exchange before anything else travels: what they are doing, and the sizes that follow.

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

TRANSFERS_KEPT = 3  # transfers that a rank remembers: this step's, the next one's, and one for an evaluation
FEATURE_WORDS = HEADER_WIDTH + 2  # the sizes, then the count of skipped ids and the worst
# A fixed size lets ranks that name different features find that out. Messages of unequal size would abort gloo.
_BLOCK_WORDS = 512


class Purpose(enum.Enum):
    LOOKUP = "a lookup"
    UPDATE = "an update"
    PREFETCH = "a prefetch"
    IN_TORCH = "a derivative or a list of rows"


class Heading(NamedTuple):
    """The start of a handshake. The ids of the transfers that the sender could reuse follow, and then its sizes."""

    signature: int
    settings: int  # a checksum of the step, the seed and the hyperparameters
    fault: int
    where: int
    transfer_id: int  # proposed for this transfer. All ranks take that of rank 0


class Handshakes(NamedTuple):
    """What the handshakes of all ranks have said."""

    transfer_id: int
    reusable: list[set[int]]  # by rank, the remembered transfers that carried the same ids
    sizes: np.ndarray  # [ranks, features, FEATURE_WORDS]


@kept_with_group
def signature_of(group: Group) -> int:
    """Returns a checksum of all that a transfer of this group depends on. A lookup and an update have the same one."""
    assert group.sharding is not None
    tables = group.tables, group.sharding[1:], bool(group.keying), group.counts_repeats
    features = [feature._replace(joined_column=0) for feature in group.features]
    return zlib.crc32(ascii((features, tables, group.rows.dim, group.rows.compute_dtype)).encode())


def exchange_handshakes(
    groups: Sequence[Group],
    purpose: Purpose,
    *,
    where: bool,
    error: Exception | None,
    transfer_id: int,
    reusable: Sequence[int],
    sizes: np.ndarray,
    device: torch.device,
    settings: int = 0,
) -> Handshakes:
    """Sends each rank its row of `sizes`. It raises on every rank if one has an `error`, or if they disagree."""
    assert groups[0].sharding is not None
    ranks = groups[0].sharding.ranks
    signature = zlib.crc32(ascii([purpose.name, *map(signature_of, groups)]).encode())
    heading = Heading(signature, settings, fault_code(error), where, transfer_id)
    start = len(heading) + TRANSFERS_KEPT
    end = start + sizes[0].size
    words = np.zeros((ranks.size, end + -end % _BLOCK_WORDS), np.int64)
    words[:, : len(heading) + len(reusable)] = (*heading, *reusable)
    words[:, start:end] = sizes.reshape(ranks.size, -1)
    counts = [words.shape[1]] * ranks.size
    arrived = collectives.all_to_all(
        send(torch.from_numpy(words).view(-1), device), counts, counts, ranks.process_group
    )
    words = arrived.cpu().numpy().reshape(words.shape)
    headings = [Heading(*row) for row in words[:, : len(heading)].tolist()]
    _require_agreement(groups, purpose, headings, error, ranks, device)
    reusable_by_rank = [set(row) - {0} for row in words[:, len(heading) : start].tolist()]
    return Handshakes(headings[0].transfer_id, reusable_by_rank, words[:, start:end].reshape(sizes.shape))


def _require_agreement(
    groups: Sequence[Group],
    purpose: Purpose,
    headings: Sequence[Heading],
    error: Exception | None,
    ranks: Ranks,
    device: torch.device,
) -> None:
    if len({heading.signature for heading in headings}) > 1:
        names = ", ".join(repr(feature.name) for group in groups for feature in group.features)
        raise ValueError(
            f"The ranks made different calls: rank {ranks.rank} made {purpose.value} of "
            f"{names}. All must name the same features; one with nothing to send passes empty ids."
        )
    if any(heading.fault for heading in headings):
        raise_everywhere([heading.fault for heading in headings], error, ranks, device)
    differing = [rank for rank, heading in enumerate(headings) if heading.settings != headings[0].settings]
    if differing:
        raise ValueError(
            f"All ranks must have one model, but the states of ranks 0 and {differing[0]} differ in their step, seed "
            "or hyperparameters."
        )
    if len({heading.where for heading in headings}) > 1:
        conditions = [bool(heading.where) for heading in headings]
        raise ValueError(f"`where` must be the same on every rank, but by rank it is {conditions}.")
