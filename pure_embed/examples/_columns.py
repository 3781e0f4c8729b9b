"""Works out which column of a file has which role, and tells the user."""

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
        """Returns the indices of the header's fields that name this role."""
        if self.flag is not None:
            return [index for index, field in enumerate(fields) if not self.number and _same_name(field, self.flag)]
        plain = [simplified(field).removesuffix("id" if self.is_an_id else "") for field in fields]
        indices = [index for index, name in enumerate(plain) if name in self.known_as]
        return indices or [index for index, name in enumerate(plain) if name in self.else_known_as]

    def column_index(self, sample: Sample, header_line: int | None) -> int | None:
        """Returns the index of the column that the flag or the header gives this role, if either does."""
        if self.number is not None:
            if not 1 <= self.number <= sample.width:
                raise sample.error(min(sample.lines), f"--{self.name} is {self.number}, of {sample.width} columns.")
            return self.number - 1
        fields = [] if header_line is None else sample.lines[header_line]
        indices = self.named_in(fields)
        line = header_line or min(sample.lines)
        if len(indices) > 1:
            both = f"both {fields[indices[0]]!r} and {fields[indices[1]]!r}"
            raise sample.error(line, f"{both} could be the {self.name} column. Pass --{self.name}.")
        if self.flag is not None and not indices:
            raise sample.error(line, f"no header has a column {self.flag!r}, as --{self.name} says.")
        return indices[0] if indices else None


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
    indices: dict[str, int]  # of the columns, by role


def _same_name(first: str, second: str) -> bool:
    return simplified(first) == simplified(second)


def header_naming(sample: Sample, roles: Sequence[Role]) -> int | None:
    """Returns the number of the first line that names each role for which no flag gives a column number."""
    by_name = [role for role in roles if role.number is None]
    for number, fields in sample.lines.items():
        if by_name and len(fields) >= sample.width - 1 and all(role.named_in(fields) for role in by_name):
            return number
    return None


def line_after(sample: Sample, header_line: int) -> int:
    if header_line == max(sample.lines):
        raise sample.error(header_line, "no rows follow the header.")
    return min(number for number in sample.lines if number > header_line)


def assign_columns(
    sample: Sample, header_line: int | None, roles: Sequence[Role], free: Sequence[int]
) -> dict[str, int]:
    """Returns each role's column. An unnamed role takes its usual one among `free`, if the others have theirs."""
    given = {role.name: role.column_index(sample, header_line) for role in roles}
    usual = dict(zip(given, free, strict=False))
    missing = [name for name, index in given.items() if index is None]
    line = header_line or min(sample.lines)
    is_usual = len(usual) == len(given) and all(index in (None, usual[name]) for name, index in given.items())
    if missing and not is_usual:
        flags = " and ".join(f"--{name}" for name in missing)
        raise sample.error(line, f"nothing says which column is the {' or the '.join(missing)}. Pass {flags}.")
    return {name: usual[name] if index is None else index for name, index in given.items()}


def rows_of(sample: Sample, columns: Columns, say: Callable[[str], object]) -> pd.DataFrame:
    """Returns the text of each role's column, indexed by line number."""
    indices = list(columns.indices.values())
    if len(set(indices)) < len(indices):
        raise sample.error(columns.first_line, f"one column cannot be two of the {', '.join(columns.indices)}.")
    roles = {name: [index] for name, index in columns.indices.items()}
    say(explained(sample, columns.header_line, columns.first_line, roles))
    frame = pd.concat(chunk[indices] for chunk in sample.chunks(columns.first_line))
    frame = frame.set_axis(list(columns.indices), axis=1)
    for role in (USER, ITEM):
        check_ids(sample, role.name, frame[role.name], say)
    return frame


def check_ids(sample: Sample, role: str, ids: pd.Series, say: Callable[[str], object]) -> None:
    """Refuses missing ids. A word such as NA may be a real name, but if it is the commonest id it means none."""
    advice = f"Remove those lines, or choose another column with --{role}."
    sample.refuse(ids == "", ids, f"the {role} is missing in {(ids == '').sum():,} of {len(ids):,} lines. {advice}")
    counts = ids.value_counts()
    for word, count in counts[counts.index.str.casefold().isin(_MISSING)].items():
        if count > 1 and (counts >= count).sum() == 1:
            sample.refuse(ids == word, ids, f"the {role} is {{}} in {count:,} lines, which means none. {advice}")
        say(f"  {word!r}, in {count:,} lines, is taken as the name of one {role}")


def explained(sample: Sample, header_line: int | None, first_line: int, roles: Mapping[str, Sequence[int]]) -> str:
    """Returns a report with a line for each role, and lines for the columns and the titles that are not used."""
    header = [] if header_line is None else sample.lines[header_line]

    def column(index: int) -> str:
        return f"{index + 1} {header[index][:40]!r}" if index < len(header) else str(index + 1)

    used = {index for indices in roles.values() for index in indices}
    everything = {**roles, "not used": [index for index in range(sample.width) if index not in used]}
    lines = [f"  {role}: {', '.join(map(column, sorted(indices)))}" for role, indices in everything.items() if indices]
    if titles := [str(number) for number in sample.lines if number < first_line and number != header_line]:
        lines.append(f"  lines taken as a title: {', '.join(titles)}")
    return "\n".join(
        [f"columns, {'by the header' if header else 'by their positions, as there is no header'}:", *lines]
    )
