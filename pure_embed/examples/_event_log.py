"""Reads who had which item from a file, in order of time."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from . import _times
from ._columns import ITEM, USER, Columns, Role, check_ids, header_naming, line_after, placed, rows_of
from ._delimited import Sample, sample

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
    """The columns `user` and `item`. Events with equal times, or with none, keep the order of the file."""
    found = sample(Path(path), columns=2)
    roles = USER._replace(flag=user), ITEM._replace(flag=item)
    header_line = header_naming(found, roles)
    if header_line is None and (user, item, time) == (None, None, None) and _has_a_history_a_line(found):
        return _histories_by_line(found, say)
    columns = _layout(found, header_line, roles, _TIME._replace(flag=time))
    events = rows_of(found, columns, say)
    if "time" not in columns.places:
        say("  with no column of times, the lines are taken to be in order of time")
        return events
    return events.iloc[np.argsort(_times.parsed(found, events["time"]), kind="stable")]


def _layout(found: Sample, header_line: int | None, roles: tuple[Role, Role], time: Role) -> Columns:
    if header_line is None:
        first_line = _first_full_line(found)
        header_line = first_line if _is_a_header(found, first_line) else None
        if header_line is not None and not any(role.flag for role in roles):
            problem = "this is neither an event nor a header that names the user and the item. Pass --user and --item."
            raise found.error(header_line, problem)
    if header_line is not None:
        first_line = line_after(found, header_line)
    table = found.table(first_line)
    dates = [at for at in table if _times.look_like_dates(table[at])]
    time_place = None if time.flag == NO_TIME else time.place(found, header_line)
    places = placed(found, header_line, roles, free=[at for at in table if at not in dates and at != time_place])
    if time_place is None and time.flag is None:
        time_place = _unnamed_time(found, header_line, table, roles, places)
    return Columns(header_line, first_line, places if time_place is None else places | {"time": time_place})


def _unnamed_time(
    found: Sample, header_line: int | None, table: pd.DataFrame, roles: tuple[Role, Role], places: dict[str, int]
) -> int | None:
    """The one column that can only be the time. A column that may be it is never left out unasked."""
    spare = [at for at in table if at not in places.values() and table[at].nunique() > 1]
    dates = [at for at in spare if _times.look_like_dates(table[at])]
    stamps = [at for at in spare if _times.look_like_timestamps(found, table[at])]
    if header_line is not None:
        header = dict(enumerate(found.lines[header_line]))
        hinted = [at for at in spare if re.search("time|date", header.get(at, ""), flags=re.IGNORECASE)]
        candidates = sorted({*dates, *stamps, *hinted})
        if len(candidates) == 1 and (dates or stamps == hinted):
            return candidates[0]
        if candidates:
            names = " or ".join(repr(header.get(at, at + 1)) for at in candidates)
            raise found.error(header_line, f"the time may be in {names}. {_ADVICE}")
        return None
    guessed = [places[role.name] for role in roles if role.flag is None]
    stamps += [at for at in guessed if _times.look_like_timestamps(found, table[at])]
    candidates = dates or stamps
    if len(candidates) == 1 and candidates[0] in spare:
        return candidates[0]
    if spare:
        raise found.error(table.index[0], f"it is not clear which column has the time. {_ADVICE}")
    return None


def _first_full_line(found: Sample) -> int:
    """A title has fewer fields than the table, or only a first one, which is no number."""
    for number, fields in found.lines.items():
        if len(fields) == found.width and (any(fields[1:]) or found.is_number(fields[0])):
            return number
    raise found.error(min(found.lines), "no line has both a user and an item.")


def _is_a_header(found: Sample, line: int) -> bool:
    """It names something, or has words where the lines below have digits."""
    fields = found.lines[line]
    if any(not _has_digits(fields[at]) for role in (USER, ITEM, _TIME) for at in role.named_in(fields)):
        return True
    below = [others for number, others in found.lines.items() if number > line]
    return any(
        word and not _has_digits(word) and all(_has_digits(others[at]) for others in below if at < len(others))
        for at, word in enumerate(fields)
    )


def _has_digits(field: str) -> bool:
    return any(map(str.isdigit, field))


def _has_a_history_a_line(found: Sample) -> bool:
    """Each line is another user's, and the lines are too uneven, or too wide and timeless, to be events."""
    lines = [[field for field in fields if field] or [""] for fields in found.lines.values()]
    if len({fields[0] for fields in lines}) < len(lines):
        return False
    table = found.table(min(found.lines))
    if any(_times.look_like_dates(table[at]) for at in table):
        return False
    is_uneven = len({len(fields) for fields in lines[1:]}) > 3
    return is_uneven or (found.width > 4 and not any(_times.look_like_timestamps(found, table[at]) for at in table))


def _histories_by_line(found: Sample, say: Callable[[str], object]) -> pd.DataFrame:
    say("each line is taken as a user, and then their items in order of time")
    first_line = min(found.lines)
    if _is_a_header(found, first_line):
        say(f"  lines taken as a title: {first_line}")
        first_line = line_after(found, first_line)
    lines = pd.Series(dict(found.uneven_lines(first_line)))
    users = lines.str[0]
    found.refuse(users.duplicated(), users, "the user {} has two lines. For one event a line, pass --user and --item.")
    events = pd.DataFrame({"user": users, "item": lines.str[1:]}).explode("item").dropna()
    events = events[events["item"] != ""]
    for role in (USER, ITEM):
        check_ids(found, role.name, events[role.name], say)
    return events
