"""Finds the table in a delimited text file as people save it, and reads it with pandas."""

from __future__ import annotations

import contextlib
import csv
import gzip
import re
import statistics
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

# In order of trust: a file with semicolons may have decimal commas, and any file may have spaces.
_SEPARATORS = ("\t", "::", ";", ",", "|", r"\s+")
_FILLERS = ' \t\r\n,;|"'  # all that a blank row has
_SEVERAL_NUMBERS = re.compile(r"[\d.]+( +[\d.]+)+")
_SAMPLE_LINES = 200
_MAX_BLANK_LINES = 100_000
_MAX_LINE = 100_000
_CHUNK_ROWS = 50_000


class BadFile(ValueError):
    """The message is one line, and names the cause, the file and the line."""


class Sample(NamedTuple):
    """The first lines of a file, split into fields, and the means to read the rest."""

    path: Path
    separator: str
    width: int  # fields in most lines
    lines: dict[int, list[str]]  # the first lines that hold anything, by number from 1

    def error(self, line: int, problem: str) -> BadFile:
        return BadFile(f"{self.path}, line {line}: {problem}")

    def numbers(self, column: pd.Series) -> pd.Series:
        """Parses text. A cell gives NaN if it is not a finite number, or if its point or comma may mark thousands."""
        for mark, other in (",", "."), (".", ","):
            if column.str.contains(other, regex=False).any() or (mark == "," and self.separator != ";"):
                column = column.mask(column.str.fullmatch(rf"-?[1-9]\d{{0,2}}[{mark}]\d{{3}}"), "")
        text = column if self.separator == "," else column.str.replace(",", ".", regex=False)
        values = pd.to_numeric(text, errors="coerce").astype("float64")
        return values.where(np.isfinite(values))

    def is_number(self, field: str) -> bool:
        return bool(self.numbers(pd.Series([field])).notna().all())

    def refuse(self, bad: pd.Series, column: pd.Series, problem: str) -> None:
        """Raises for the first of the `bad` rows."""
        if bad.any():
            first = int(bad.argmax())
            raise self.error(bad.index[first], problem.format(repr(column.iloc[first][:40])))

    def table(self, first_line: int) -> pd.DataFrame:
        """Returns the sample's rows from `first_line` on, as text indexed by line number."""
        rows = {number: (fields + [""] * self.width)[: self.width] for number, fields in self.lines.items()}
        return pd.DataFrame.from_dict(rows, orient="index").loc[first_line:]

    def uneven_lines(self, first_line: int) -> Iterator[tuple[int, list[str]]]:
        """Yields the number and the fields of each line from `first_line` on that holds anything."""
        with _explaining(self.path), _opened(self.path) as file:
            for number, line in enumerate(file, 1):
                if number >= first_line and line.strip(_FILLERS):
                    yield number, _fields(line, self.separator)

    def chunks(self, first_line: int) -> Iterator[pd.DataFrame]:
        """Yields the rows from `first_line` on, as stripped text indexed by line number, without the blank ones."""
        too_long = f"it has more than the {self.width} fields of the other lines, such as {{}}."
        if len(self.lines[first_line]) > self.width + 1:
            raise self.error(first_line, too_long.format(repr(self.lines[first_line][-1])))
        with _explaining(self.path), warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning):
            reader = pd.read_csv(
                self.path,
                sep=self.separator,
                names=range(self.width + 1),
                skiprows=first_line - 1,
                dtype=str,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                encoding="utf-8-sig",
                compression="gzip" if self.path.suffix.lower() == ".gz" else None,
                chunksize=_CHUNK_ROWS,
            )
        with _explaining(self.path), reader:
            for chunk in reader:
                chunk = chunk.fillna("").apply(lambda column: column.str.strip()).set_axis(chunk.index + first_line)
                self.refuse(chunk[self.width] != "", chunk[self.width], too_long)
                yield chunk[(chunk != "").any(axis=1)]


def simplified(name: str) -> str:
    """Returns a header name without case, punctuation, or a type after a colon."""
    return re.sub(r"[\W_]", "", name.split(":")[0].casefold())


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise BadFile(f"{path}: this is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, csv.Error, pd.errors.ParserError) as error:
        raise BadFile(f"{path}: {' '.join(str(getattr(error, 'strerror', None) or error).split())}") from None


def _opened(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def _fields(line: str, separator: str) -> list[str]:
    if separator == "::":
        return [field.strip() for field in line.split(separator)]
    line, delimiter = (line.strip().replace("\t", " "), " ") if separator == r"\s+" else (line, separator)
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _first_lines(file: TextIO) -> dict[int, str]:
    """Returns the first lines that hold anything, by their number."""
    lines = {}
    for number in range(1, _MAX_BLANK_LINES + 1):
        line = file.readline(_MAX_LINE)
        if line.strip(_FILLERS):
            lines[number] = line
        if not line or len(lines) == _SAMPLE_LINES:
            break
    return lines


def read_sample(path: Path, columns: int) -> Sample:
    """Reads the start of a file whose table has at least `columns` columns, and finds its separator."""
    with _explaining(path), _opened(path) as file:
        lines = _first_lines(file)
        if not lines:
            raise BadFile(f"{path}: the file is empty.")
        for number, line in lines.items():
            if len(line) >= _MAX_LINE or "\0" in line:
                raise BadFile(
                    f"{path}, line {number}: this is not a line of UTF-8 text of under {_MAX_LINE:,} characters."
                )
        for separator in _SEPARATORS:
            split = {number: _fields(line, separator) for number, line in lines.items()}
            width = max(statistics.multimode(len(fields) for fields in split.values()))
            # No id is several numbers, so a file that starts so has both spaces and tabs between its columns.
            is_mixed = separator == "\t" and all(_SEVERAL_NUMBERS.fullmatch(fields[0]) for fields in split.values())
            if width >= columns and not is_mixed:
                return Sample(path, separator, width, split)
    raise BadFile(f"{path}, line {min(lines)}: expected {columns} or more columns, split by commas, tabs or the like.")
