"""Each user's items in order of time: from a file or made up, and packed into rows of one length."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pure_embed as pe

from ._sasrec import Positions

PADDING = -1
_MIN_USERS = 10
_MIN_HISTORY = 4  # two to train on, one to stop by, and one to test on


class Histories(NamedTuple):
    """User u had `items[starts[u]:ends[u]]`. Items are numbered from 0, in order of first appearance."""

    items: Tensor
    starts: Tensor
    ends: Tensor

    @property
    def item_count(self) -> int:
        return int(self.items.max()) + 1

    def digest(self) -> str:
        return hashlib.sha256(b"".join(column.numpy().tobytes() for column in self)).hexdigest()

    def tested(self) -> Histories:
        """Returns the users with enough items to have two held out."""
        chosen = self.ends - self.starts >= _MIN_HISTORY
        return Histories(self.items, self.starts[chosen], self.ends[chosen])

    def without_last(self, count: int) -> Histories:
        """Drops the last `count` items of each tested user. The other users keep all their items."""
        return self._replace(ends=self.ends - count * (self.ends - self.starts >= _MIN_HISTORY))

    def select(self, users: Tensor | slice) -> Histories:
        return Histories(self.items, self.starts[users], self.ends[users])

    def last_item_is_a_repeat(self) -> Tensor:
        """Returns, for each user, whether they had their last item before."""
        earlier = self._replace(ends=self.ends - 1).as_bags()
        user = torch.repeat_interleave(earlier.offsets.diff())
        repeats = user[earlier.values == self.items[self.ends - 1][user]]
        return repeats.bincount(minlength=len(self.ends)) > 0

    def as_bags(self) -> pe.Jagged:
        lengths = self.ends - self.starts
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        positions = torch.arange(int(offsets[-1])) + (self.starts - offsets[:-1]).repeat_interleave(lengths)
        return pe.Jagged(self.items[positions], offsets)


def _grouped(user: np.ndarray, item: np.ndarray) -> Histories:
    """Groups events, which are in order of time, by user."""
    users = pd.factorize(user)[0]
    counts = torch.tensor(np.bincount(users))
    items = pd.factorize(item[np.argsort(users, kind="stable")])[0]
    return Histories(torch.tensor(items), counts.cumsum(0) - counts, counts.cumsum(0))


def synthetic(users: int = 2000, items: int = 500) -> Histories:
    """Makes histories in which an item mostly leads to one of a few others, and otherwise to a popular one."""
    rng = np.random.default_rng(0)
    followers = rng.integers(items, size=(items, 4))
    lengths = 3 + rng.geometric(0.1, users)
    walks = rng.zipf(1.2, (users, lengths.max())) % items
    for position in range(1, walks.shape[1]):
        followed = followers[walks[:, position - 1], rng.integers(4, size=users)]
        walks[:, position] = np.where(rng.random(users) < 0.6, followed, walks[:, position])
    user, time = np.nonzero(np.arange(walks.shape[1]) < lengths[:, None])
    return _grouped(user, walks[user, time])


def from_events(events: pd.DataFrame, source: object) -> Histories:
    histories = _grouped(events["user"].to_numpy(), events["item"].to_numpy())
    if len(histories.tested().ends) < _MIN_USERS:
        raise ValueError(f"{source}: it takes {_MIN_USERS} users with {_MIN_HISTORY} items each to train and test on.")
    return histories


class Rows(NamedTuple):
    """Packed histories. Each tensor is `[rows, length]`, with `PADDING` where a row is not full."""

    items: Tensor
    targets: Tensor  # the item that followed
    positions: Positions


def packed(histories: Histories, length: int, rng: np.random.Generator) -> Rows:
    """Packs all pairs of an item and the next, with several histories to a row, so that short ones waste no work.

    A history that is longer than a row is cut into pieces from its end.
    """
    pairs = (histories.ends - histories.starts - 1).numpy()
    counts = -(-pairs // length)
    user = np.repeat(np.arange(len(pairs)), counts)
    skipped = (np.arange(len(user)) - np.repeat(np.cumsum(counts) - counts, counts)) * length
    order = rng.permutation(len(user))
    sizes = np.minimum(pairs[user] - skipped, length)[order]
    stops = (histories.ends.numpy()[user] - 1 - skipped)[order]
    slots = _first_slots(sizes, length)

    piece = np.repeat(np.arange(len(sizes)), sizes)
    age = np.repeat(np.cumsum(sizes), sizes) - 1 - np.arange(len(piece))
    source = torch.tensor(stops[piece] - 1 - age)
    columns = torch.full((4, (slots.max() // length + 1) * length), PADDING)
    values = [histories.items[source], histories.items[source + 1], torch.tensor(age), torch.tensor(piece)]
    columns[:, slots[piece] + sizes[piece] - 1 - age] = torch.stack(values)
    items, targets, ages, pieces = columns.view(4, -1, length)[:, rng.permutation(columns.shape[1] // length)]
    return Rows(items, targets, Positions(ages.clamp(min=0), pieces))


def _first_slots(sizes: np.ndarray, length: int) -> np.ndarray:
    """Returns where each piece starts, counting through all rows. A piece goes into the fullest row that has room."""
    rows_by_capacity: list[list[int]] = [[] for _ in range(length + 1)]
    slots = []
    rows = 0
    for size in sizes.tolist():
        capacity = next((capacity for capacity in range(size, length) if rows_by_capacity[capacity]), length)
        row = rows if capacity == length else rows_by_capacity[capacity].pop()
        rows += capacity == length
        slots.append((row + 1) * length - capacity)
        rows_by_capacity[capacity - size].append(row)
    return np.array(slots)


def latest(histories: Histories, length: int) -> tuple[Tensor, Positions]:
    """Returns a row for each user that ends in their last items. Rows are no longer than the longest history."""
    age = torch.arange(min(length, int((histories.ends - histories.starts).max()))).flip(0)
    source = histories.ends.unsqueeze(-1) - 1 - age
    is_real = source >= histories.starts.unsqueeze(-1)
    items = torch.where(is_real, histories.items[source.clamp(min=0)], PADDING)
    return items, Positions(age.expand_as(items), is_real.long())
