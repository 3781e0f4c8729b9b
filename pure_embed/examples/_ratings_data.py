"""Ratings from a file, or made up."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ._delimited import BadFile, Sample, chunks, sample, simplified

_MIN_RATINGS = 20
_MAX_RATING = 1e15  # squares must fit in float32
_NAMES = {
    "user": ("user", "customer", "reviewer", "member", "u"),
    "item": ("item", "movie", "product", "book", "film", "song", "anime", "business", "isbn", "asin", "i"),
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


def read(path: Path | str) -> Ratings:
    """User, item and rating columns: by name if the file has a header, or else the first three."""
    found = sample(Path(path), columns=3)
    first_line, columns = _layout(found)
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


def _named(fields: list[str]) -> dict[str, list[int]]:
    names = [simplified(field).removesuffix("id") for field in fields]
    return {role: [i for i, name in enumerate(names) if name in known] for role, known in _NAMES.items()}


def _layout(found: Sample) -> tuple[int, list[int]]:
    """The first line of ratings, and the three columns."""
    numbers = list(found.lines)
    for at, number in enumerate(numbers[:-1]):
        if all(_named(found.lines[number]).values()):
            return numbers[at + 1], _from_header(found, number, found.lines[number])
    for number, fields in found.lines.items():
        fields = fields + [""] * (found.width - len(fields))
        # Titles and headers have no number where the rating belongs, and do not start with two numbers.
        if found.is_number(fields[2]) or all(map(found.is_number, fields[:2])):
            return number, [0, 1, 2]
        if sum(map(bool, fields)) >= 3:
            _from_header(found, number, fields)
    raise found.error(numbers[-1], "no line up to here has a user, an item and a number as its rating.")


def _from_header(found: Sample, line: int, fields: list[str]) -> list[int]:
    named = _named(fields)
    for role, places in named.items():
        if len(places) > 1:
            raise found.error(line, f"both {fields[places[0]]!r} and {fields[places[1]]!r} could be the {role} column.")
    if all(named.values()):
        return [places[0] for places in named.values()]
    if any(places not in ([], [usual]) for usual, places in enumerate(named.values())):
        missing = " and ".join(role for role, places in named.items() if not places)
        raise found.error(line, f"no name in the header means {missing}. Name the columns user, item and rating.")
    return [0, 1, 2]
