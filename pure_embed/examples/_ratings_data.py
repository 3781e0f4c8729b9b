"""Ratings from a file, or made up."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ._columns import ITEM, USER, Columns, explained, from_header, named, titled
from ._delimited import BadFile, Sample, chunks, sample

_MIN_RATINGS = 20
_MAX_RATING = 1e15  # squares must fit in float32
_NAMES = {
    "user": USER,
    "item": ITEM,
    "rating": ("rating", "ratings", "score", "stars", "overall", "bookrating", "userrating"),
}


class Ratings(NamedTuple):
    """Users and items are numbered from 0, in order of first appearance."""

    user: Tensor
    item: Tensor
    rating: Tensor

    def digest(self) -> str:
        return hashlib.sha256(b"".join(column.numpy().tobytes() for column in self)).hexdigest()


def synthetic() -> Ratings:
    """Ratings from 1 to 5, of tastes with four factors plus noise."""
    rng = np.random.default_rng(0)
    users, items = rng.normal(0, 0.6, (400, 5)), rng.normal(0, 0.6, (300, 5))
    user, item = rng.integers(400, size=30_000), rng.integers(300, size=30_000)
    taste = users[user, 0] / 2 + items[item, 0] + (users[user, 1:] * items[item, 1:]).sum(1)
    rating = np.clip(np.rint(3.4 + taste + rng.normal(0, 0.4, len(user))), 1, 5)
    return Ratings(torch.tensor(user), torch.tensor(item), torch.tensor(rating, dtype=torch.float32))


def read(path: Path | str, say: Callable[[str], object] = lambda _: None) -> Ratings:
    """User, item and rating columns: by name if the file has a header, or else the first three. `say` is told which."""
    found = sample(Path(path), columns=3)
    first_line, columns, header = _layout(found)
    say(explained(found, header, dict(zip(_NAMES, ([at] for at in columns), strict=True))))
    frame = pd.concat(chunk[columns] for chunk in chunks(found, first_line))
    user, item, text = (frame[column] for column in columns)
    found.refuse(user == "", user, "the user is missing.")
    found.refuse(item == "", item, "the item is missing.")
    rating = found.numbers(text)
    found.refuse(~(rating.abs() < _MAX_RATING), text, "the rating {} is not a number in plain digits, or too large.")
    if len(rating) < _MIN_RATINGS:
        raise BadFile(f"{path}: {len(rating)} ratings are too few to train and test on. It takes {_MIN_RATINGS}.")
    codes = (torch.tensor(pd.factorize(column)[0]) for column in (user, item))
    return Ratings(*codes, torch.tensor(rating.to_numpy(), dtype=torch.float32))  # type: ignore[call-arg]


def _layout(found: Sample) -> Columns:
    if (by_name := titled(found, _NAMES)) is not None:
        return by_name
    header = None
    for number, fields in found.lines.items():
        padded = fields + [""] * (found.width - len(fields))
        # Titles and headers have no number where the rating belongs, and do not start with two numbers.
        if not found.is_number(padded[2]) and not all(map(found.is_number, padded[:2])):
            header = number if sum(map(bool, fields)) >= 3 and len(fields) <= found.width + 1 else None
        elif header is None:
            return Columns(number, [0, 1, 2], None)
        elif not named(found.lines[header], _NAMES)["rating"]:
            raise found.error(header, "no name in the header means rating. Name the columns user, item and rating.")
        else:
            return Columns(number, from_header(found, header, _NAMES), found.lines[header])
    raise found.error(max(found.lines), "no line up to here has a user, an item and a number as its rating.")
