"""Works out which column of a file is what, and says so."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ._delimited import Sample, simplified

USER = ("user", "customer", "reviewer", "member", "u")
ITEM = ("item", "movie", "product", "book", "film", "song", "anime", "business", "isbn", "asin", "i")
Names: TypeAlias = Mapping[
    str, Sequence[str]
]  # for each role, in the order of a file with no header, what it is called


class Columns(NamedTuple):
    first_line: int
    places: list[int]  # for each role
    header: list[str] | None


def named(fields: Sequence[str], names: Names) -> dict[str, list[int]]:
    """For each role, the columns of a header that mean it."""
    plain = [simplified(field).removesuffix("id") for field in fields]
    return {role: [at for at, name in enumerate(plain) if name in known] for role, known in names.items()}


def titled(found: Sample, names: Names) -> Columns | None:
    """If a header names every role."""
    for number, following in itertools.pairwise(found.lines):
        if all(named(found.lines[number], names).values()):
            return Columns(following, from_header(found, number, names), found.lines[number])
    return None


def from_header(found: Sample, line: int, names: Names) -> list[int]:
    """A role that the header does not name is in its usual place, if those that it does name are in theirs."""
    fields = found.lines[line]
    by_role = named(fields, names)
    for role, places in by_role.items():
        if len(places) > 1:
            raise found.error(line, f"both {fields[places[0]]!r} and {fields[places[1]]!r} could be the {role} column.")
    if all(by_role.values()):
        return [places[0] for places in by_role.values()]
    if any(places not in ([], [usual]) for usual, places in enumerate(by_role.values())):
        missing = " and ".join(role for role, places in by_role.items() if not places)
        raise found.error(line, f"no name in the header means {missing}. Name the columns {', '.join(names)}.")
    return list(range(len(names)))


def explained(found: Sample, header: Sequence[str] | None, roles: Mapping[str, Sequence[int]]) -> str:
    """A line for each role with its columns, and one for the columns that have none."""

    def column(at: int) -> str:
        return f"{at + 1} {header[at][:40]!r}" if header and at < len(header) else str(at + 1)

    used = {at for places in roles.values() for at in places}
    everything = {**roles, "not used": [at for at in range(found.width) if at not in used]}
    lines = [f"  {role}: {', '.join(map(column, sorted(places)))}" for role, places in everything.items() if places]
    return "\n".join([f"columns, {'by the header' if header else 'by their places, as there is no header'}:", *lines])
