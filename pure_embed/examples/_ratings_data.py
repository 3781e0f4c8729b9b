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

from . import _times
from ._columns import ITEM, USER, Columns, Role, header_naming, line_after, placed, rows_of
from ._delimited import BadFile, Sample, sample

_MIN_RATINGS = 20
_MAX_RATING = 1e15  # squares must fit in float32
_RATING = Role("rating", ("rating", "ratings", "score", "stars", "overall", "bookrating", "userrating"))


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


def read(
    path: Path | str,
    *,
    user: str | None = None,
    item: str | None = None,
    rating: str | None = None,
    say: Callable[[str], object] = lambda _: None,
) -> Ratings:
    """The columns that are named here or in a header, or else the first three. `say` is told which."""
    found = sample(Path(path), columns=3)
    columns = _layout(found, USER._replace(flag=user), ITEM._replace(flag=item), _RATING._replace(flag=rating))
    frame = rows_of(found, columns, say)
    values = found.numbers(frame["rating"])
    problem = "the rating {} is not a number in plain digits, or too large."
    found.refuse(~(values.abs() < _MAX_RATING), frame["rating"], problem)
    if len(values) < _MIN_RATINGS:
        raise BadFile(f"{path}: {len(values)} ratings are too few to train and test on. It takes {_MIN_RATINGS}.")
    users, items = (torch.tensor(pd.factorize(frame[role])[0]) for role in ("user", "item"))
    return Ratings(users, items, torch.tensor(values.to_numpy(), dtype=torch.float32))


def _layout(found: Sample, user: Role, item: Role, rating: Role) -> Columns:
    roles = user, item, rating
    header_line = header_naming(found, roles)
    if header_line is None:
        header_line, first_line = _top_of_the_table(found, rating)
    else:
        first_line = line_after(found, header_line)
    if header_line is not None and rating.place(found, header_line) is None:
        raise found.error(header_line, "no name in the header means rating. Pass --rating.")
    places = placed(found, header_line, roles, free=range(found.width))
    table = found.table(first_line)
    for role in roles:
        column = table[places[role.name]]
        is_time = _times.look_like_dates(column) or (role is rating and _times.look_like_timestamps(found, column))
        if is_time and role.place(found, header_line) is None:
            problem = f"column {places[role.name] + 1} has times, so it is not the {role.name}."
            raise found.error(first_line, f"{problem} Pass --user, --item and --rating.")
    return Columns(header_line, first_line, places)


def _top_of_the_table(found: Sample, rating: Role) -> tuple[int | None, int]:
    """The line of the header, if there is one, and the first line of ratings."""
    header_line = None
    at = 2 if rating.number is None else rating.place(found, None)
    for number, fields in found.table(min(found.lines)).iterrows():
        # Titles and headers have no number where the rating belongs, and do not start with two numbers.
        if found.is_number(fields[at]) or all(map(found.is_number, fields[:2])):
            return header_line, number
        is_full = (fields != "").sum() >= 3 and len(found.lines[number]) <= found.width + 1
        header_line = number if is_full else None
    if header_line == min(found.lines):
        raise found.error(header_line, "no rows follow the header.")
    problem = "no line up to here has a user, an item and a number as its rating. Pass --user, --item and --rating."
    raise found.error(max(found.lines), problem)
