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
from ._columns import ITEM, USER, Columns, Role, assign_columns, header_naming, line_after, rows_of
from ._delimited import BadFile, Sample, read_sample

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
    """Makes ratings from 1 to 5, from tastes with four factors plus noise."""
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
    """Reads the columns that are named here or in a header, or else the first three. `say` is told which."""
    sample = read_sample(Path(path), columns=3)
    columns = _layout(sample, USER._replace(flag=user), ITEM._replace(flag=item), _RATING._replace(flag=rating))
    frame = rows_of(sample, columns, say)
    values = sample.numbers(frame["rating"])
    problem = "the rating {} is not a number in plain digits, or too large."
    sample.refuse(~(values.abs() < _MAX_RATING), frame["rating"], problem)
    if len(values) < _MIN_RATINGS:
        raise BadFile(f"{path}: {len(values)} ratings are too few to train and test on. It takes {_MIN_RATINGS}.")
    users, items = (torch.tensor(pd.factorize(frame[role])[0]) for role in ("user", "item"))
    return Ratings(users, items, torch.tensor(values.to_numpy(), dtype=torch.float32))


def _layout(sample: Sample, user: Role, item: Role, rating: Role) -> Columns:
    roles = user, item, rating
    header_line = header_naming(sample, roles)
    if header_line is None:
        header_line, first_line = _top_of_the_table(sample, rating)
    else:
        first_line = line_after(sample, header_line)
    if header_line is not None and rating.column_index(sample, header_line) is None:
        raise sample.error(header_line, "no name in the header means rating. Pass --rating.")
    indices = assign_columns(sample, header_line, roles, free=range(sample.width))
    table = sample.table(first_line)
    for role in roles:
        column = table[indices[role.name]]
        is_time = _times.look_like_dates(column) or (role is rating and _times.look_like_timestamps(sample, column))
        if is_time and role.column_index(sample, header_line) is None:
            problem = f"column {indices[role.name] + 1} has times, so it is not the {role.name}."
            raise sample.error(first_line, f"{problem} Pass --user, --item and --rating.")
    return Columns(header_line, first_line, indices)


def _top_of_the_table(sample: Sample, rating: Role) -> tuple[int | None, int]:
    """Returns the line of the header, if there is one, and the first line of ratings."""
    header_line = None
    rating_index = 2 if rating.number is None else rating.column_index(sample, None)
    for number, fields in sample.table(min(sample.lines)).iterrows():
        # Titles and headers have no number where the rating belongs, and do not start with two numbers.
        if sample.is_number(fields[rating_index]) or all(map(sample.is_number, fields[:2])):
            return header_line, number
        is_full = (fields != "").sum() >= 3 and len(sample.lines[number]) <= sample.width + 1
        header_line = number if is_full else None
    if header_line == min(sample.lines):
        raise sample.error(header_line, "no rows follow the header.")
    problem = "no line up to here has a user, an item and a number as its rating. Pass --user, --item and --rating."
    raise sample.error(max(sample.lines), problem)
