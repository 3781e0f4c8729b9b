"""Reads who had which item from a file, in order of time."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from . import _times
from ._columns import ITEM, USER, Columns, Role, assign_columns, check_ids, header_naming, line_after, rows_of
from ._delimited import Sample, read_sample

NO_TIME = "none"
_TIME = Role(
    "time", ("time", "timestamp", "ts", "date", "datetime", "unixtime", "unixreviewtime", "eventtime", "createdat")
)
_ADVICE = f"Pass --time with its name or number, or --time {NO_TIME} if the lines are in order of time."


def read(
    path: Path | str,
    *,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    say: Callable[[str], object] = lambda _: None,
) -> pd.DataFrame:
    """Returns the columns `user` and `item`. Events with equal times, or with none, keep the order of the file."""
    sample = read_sample(Path(path), columns=2)
    roles = USER._replace(flag=user), ITEM._replace(flag=item)
    header_line = header_naming(sample, roles)
    if header_line is None and (user, item, time) == (None, None, None) and _has_one_history_per_line(sample):
        return _histories_by_line(sample, say)
    columns = _layout(sample, header_line, roles, _TIME._replace(flag=time))
    events = rows_of(sample, columns, say)
    if "time" not in columns.indices:
        say("  with no column of times, the lines are taken to be in order of time")
        return events
    return events.iloc[np.argsort(_times.parsed(sample, events["time"]), kind="stable")]


def _layout(sample: Sample, header_line: int | None, roles: tuple[Role, Role], time: Role) -> Columns:
    if header_line is None:
        first_line = _first_full_line(sample)
        header_line = first_line if _is_a_header(sample, first_line) else None
        if header_line is not None and not any(role.flag for role in roles):
            problem = "this is neither an event nor a header that names the user and the item. Pass --user and --item."
            raise sample.error(header_line, problem)
    if header_line is not None:
        first_line = line_after(sample, header_line)
    table = sample.table(first_line)
    dates = [index for index in table if _times.look_like_dates(table[index])]
    time_index = None if time.flag == NO_TIME else time.column_index(sample, header_line)
    indices = assign_columns(
        sample, header_line, roles, free=[index for index in table if index not in dates and index != time_index]
    )
    if time_index is None and time.flag is None:
        time_index = _unnamed_time(sample, header_line, table, roles, indices)
    return Columns(header_line, first_line, indices if time_index is None else indices | {"time": time_index})


def _unnamed_time(
    sample: Sample, header_line: int | None, table: pd.DataFrame, roles: tuple[Role, Role], indices: dict[str, int]
) -> int | None:
    """Returns the one column that can only be the time. It raises rather than ignore a column that may be the time."""
    spare = [index for index in table if index not in indices.values() and table[index].nunique() > 1]
    dates = [index for index in spare if _times.look_like_dates(table[index])]
    stamps = [index for index in spare if _times.look_like_timestamps(sample, table[index])]
    if header_line is not None:
        header = dict(enumerate(sample.lines[header_line]))
        hinted = [index for index in spare if re.search("time|date", header.get(index, ""), flags=re.IGNORECASE)]
        candidates = sorted({*dates, *stamps, *hinted})
        if len(candidates) == 1 and (dates or stamps == hinted):
            return candidates[0]
        if candidates:
            names = " or ".join(repr(header.get(index, index + 1)) for index in candidates)
            raise sample.error(header_line, f"the time may be in {names}. {_ADVICE}")
        return None
    guessed = [indices[role.name] for role in roles if role.flag is None]
    stamps += [index for index in guessed if _times.look_like_timestamps(sample, table[index])]
    candidates = dates or stamps
    if len(candidates) == 1 and candidates[0] in spare:
        return candidates[0]
    if spare:
        raise sample.error(table.index[0], f"it is not clear which column has the time. {_ADVICE}")
    return None


def _first_full_line(sample: Sample) -> int:
    """Returns the first line that is no title. A title has too few fields, or only a first one that is no number."""
    for number, fields in sample.lines.items():
        if len(fields) == sample.width and (any(fields[1:]) or sample.is_number(fields[0])):
            return number
    raise sample.error(min(sample.lines), "no line has both a user and an item.")


def _is_a_header(sample: Sample, line: int) -> bool:
    """Returns whether the line names a role, or has words where the lines below have digits."""
    fields = sample.lines[line]
    if any(not _has_digits(fields[index]) for role in (USER, ITEM, _TIME) for index in role.named_in(fields)):
        return True
    below = [others for number, others in sample.lines.items() if number > line]
    return any(
        word and not _has_digits(word) and all(_has_digits(others[index]) for others in below if index < len(others))
        for index, word in enumerate(fields)
    )


def _has_digits(field: str) -> bool:
    return any(map(str.isdigit, field))


def _has_one_history_per_line(sample: Sample) -> bool:
    """Returns whether each line is one user's whole history.

    That is so if no user has two lines, and the lines are too uneven to be events, or too wide and without times.
    """
    lines = [[field for field in fields if field] or [""] for fields in sample.lines.values()]
    if len({fields[0] for fields in lines}) < len(lines):
        return False
    table = sample.table(min(sample.lines))
    if any(_times.look_like_dates(table[index]) for index in table):
        return False
    is_uneven = len({len(fields) for fields in lines[1:]}) > 3
    return is_uneven or (
        sample.width > 4 and not any(_times.look_like_timestamps(sample, table[index]) for index in table)
    )


def _histories_by_line(sample: Sample, say: Callable[[str], object]) -> pd.DataFrame:
    say("each line is taken as a user, and then their items in order of time")
    first_line = min(sample.lines)
    if _is_a_header(sample, first_line):
        say(f"  lines taken as a title: {first_line}")
        first_line = line_after(sample, first_line)
    lines = pd.Series(dict(sample.uneven_lines(first_line)))
    users = lines.str[0]
    sample.refuse(users.duplicated(), users, "the user {} has two lines. For one event a line, pass --user and --item.")
    events = pd.DataFrame({"user": users, "item": lines.str[1:]}).explode("item").dropna()
    events = events[events["item"] != ""]
    for role in (USER, ITEM):
        check_ids(sample, role.name, events[role.name], say)
    return events
