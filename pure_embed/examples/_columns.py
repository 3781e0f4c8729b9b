"""Works out which column of a file is what, and says so."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from ._delimited import Sample, simplified

_MISSING = ("na", "n/a", "nan", "null", "none", "\\n", "<na>", "#n/a")


class Role(NamedTuple):
    """What a program needs a column for. A flag of the same name chooses the column, by its name or number."""

    name: str
    known_as: Sequence[str]
    else_known_as: Sequence[str] = ()  # if no column has one of the first names
    is_an_id: bool = False  # then its name may end in that word
    flag: str | None = None

    @property
    def number(self) -> int | None:
        return int(self.flag) if self.flag is not None and self.flag.isdecimal() else None

    def named_in(self, fields: Sequence[str]) -> list[int]:
        """The places at which a header names this role."""
        if self.flag is not None:
            return [at for at, field in enumerate(fields) if not self.number and _same_name(field, self.flag)]
        plain = [simplified(field).removesuffix("id" if self.is_an_id else "") for field in fields]
        places = [at for at, name in enumerate(plain) if name in self.known_as]
        return places or [at for at, name in enumerate(plain) if name in self.else_known_as]

    def place(self, found: Sample, header_line: int | None) -> int | None:
        """The column that the flag or the header gives this role, if either does."""
        if self.number is not None:
            if not 1 <= self.number <= found.width:
                raise found.error(min(found.lines), f"--{self.name} is {self.number}, of {found.width} columns.")
            return self.number - 1
        fields = [] if header_line is None else found.lines[header_line]
        places = self.named_in(fields)
        line = header_line or min(found.lines)
        if len(places) > 1:
            both = f"both {fields[places[0]]!r} and {fields[places[1]]!r}"
            raise found.error(line, f"{both} could be the {self.name} column. Pass --{self.name}.")
        if self.flag is not None and not places:
            raise found.error(line, f"no header has a column {self.flag!r}, as --{self.name} says.")
        return places[0] if places else None


USER = Role(
    "user", ("user", "customer", "reviewer", "member", "visitor", "u"), else_known_as=("session",), is_an_id=True
)
ITEM = Role(
    "item",
    ("item", "movie", "product", "book", "film", "song", "anime", "business", "isbn", "asin", "i"),
    else_known_as=("parentasin", "artist", "track"),
    is_an_id=True,
)


class Columns(NamedTuple):
    header_line: int | None
    first_line: int
    places: dict[str, int]  # by role


def _same_name(first: str, second: str) -> bool:
    return simplified(first) == simplified(second)


def header_naming(found: Sample, roles: Sequence[Role]) -> int | None:
    """The first line that names each of these roles for which no flag gives a number."""
    by_name = [role for role in roles if role.number is None]
    for number, fields in found.lines.items():
        if by_name and len(fields) >= found.width - 1 and all(role.named_in(fields) for role in by_name):
            return number
    return None


def line_after(found: Sample, header_line: int) -> int:
    if header_line == max(found.lines):
        raise found.error(header_line, "no rows follow the header.")
    return min(number for number in found.lines if number > header_line)


def placed(found: Sample, header_line: int | None, roles: Sequence[Role], free: Sequence[int]) -> dict[str, int]:
    """A role that nothing names is in its usual place among the `free` columns, if the others are in theirs."""
    given = {role.name: role.place(found, header_line) for role in roles}
    usual = dict(zip(given, free, strict=False))
    missing = [name for name, place in given.items() if place is None]
    line = header_line or min(found.lines)
    is_usual = len(usual) == len(given) and all(place in (None, usual[name]) for name, place in given.items())
    if missing and not is_usual:
        flags = " and ".join(f"--{name}" for name in missing)
        raise found.error(line, f"nothing says which column is the {' or the '.join(missing)}. Pass {flags}.")
    return {name: usual[name] if place is None else place for name, place in given.items()}


def rows_of(found: Sample, columns: Columns, say: Callable[[str], object]) -> pd.DataFrame:
    """The text of each role's column, by line number."""
    places = list(columns.places.values())
    if len(set(places)) < len(places):
        raise found.error(columns.first_line, f"one column cannot be two of the {', '.join(columns.places)}.")
    roles = {name: [at] for name, at in columns.places.items()}
    say(explained(found, columns.header_line, columns.first_line, roles))
    frame = pd.concat(chunk[places] for chunk in found.chunks(columns.first_line))
    frame = frame.set_axis(list(columns.places), axis=1)
    for role in (USER, ITEM):
        check_ids(found, role.name, frame[role.name], say)
    return frame


def check_ids(found: Sample, role: str, ids: pd.Series, say: Callable[[str], object]) -> None:
    """A word such as NA may be somebody's name. If it is the commonest id, it stands for many who have none."""
    advice = f"Remove those lines, or choose another column with --{role}."
    found.refuse(ids == "", ids, f"the {role} is missing in {(ids == '').sum():,} of {len(ids):,} lines. {advice}")
    counts = ids.value_counts()
    for word, count in counts[counts.index.str.casefold().isin(_MISSING)].items():
        if count > 1 and (counts >= count).sum() == 1:
            found.refuse(ids == word, ids, f"the {role} is {{}} in {count:,} lines, which means none. {advice}")
        say(f"  {word!r}, in {count:,} lines, is taken as the name of one {role}")


def explained(found: Sample, header_line: int | None, first_line: int, roles: Mapping[str, Sequence[int]]) -> str:
    """A line for each role with its columns, and one for the columns and the lines that are not used."""
    header = [] if header_line is None else found.lines[header_line]

    def column(at: int) -> str:
        return f"{at + 1} {header[at][:40]!r}" if at < len(header) else str(at + 1)

    used = {at for places in roles.values() for at in places}
    everything = {**roles, "not used": [at for at in range(found.width) if at not in used]}
    lines = [f"  {role}: {', '.join(map(column, sorted(places)))}" for role, places in everything.items() if places]
    if titles := [str(number) for number in found.lines if number < first_line and number != header_line]:
        lines.append(f"  lines taken as a title: {', '.join(titles)}")
    return "\n".join([f"columns, {'by the header' if header else 'by their places, as there is no header'}:", *lines])
