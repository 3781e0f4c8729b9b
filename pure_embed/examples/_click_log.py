"""Click logs as a stream of tensors: Criteo's format, a CSV with a header, or made up."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ._columns import Role, explained, line_after
from ._delimited import BadFile, Sample, read_sample, simplified

MAX_COLUMNS = 200
_CRITEO = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]
_LABEL = Role("label", ("click", "label", "clicked", "isclick", "target", "y"))
_AMOUNT = r"\W{0,2}\d{1,3}(?:\W?\d{3})*[.,](?!0+\b)\d\d?\D{0,5}"
_CLICKS = {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0, "0,0": 0.0, "1,0": 1.0, "false": 0.0, "true": 1.0}


class Rows(NamedTuple):
    clicks: Tensor  # [n], 0 or 1
    numbers: Tensor  # [n, numbers + 1]: their signed logarithms, and a constant so that there is always one
    hashes: Tensor  # [n, categories], not negative


class Log(NamedTuple):
    categories: list[str]
    chunks: Callable[[], Iterator[Rows]]

    def batches(self, start: int, stop: int, size: int) -> Iterator[Rows]:
        """Yields the rows from `start` to `stop` in batches. Only the last batch is short."""
        leftover, position = None, 0
        for chunk in self.chunks():
            low, high = max(start - position, 0), max(stop - position, 0)
            position += len(chunk.clicks)
            columns = [column[low:high] for column in chunk]
            columns = columns if leftover is None else [torch.cat(pair) for pair in zip(leftover, columns, strict=True)]
            ready = len(columns[0]) if position >= stop else len(columns[0]) // size * size
            yield from (Rows(*(column[first : first + size] for column in columns)) for first in range(0, ready, size))
            leftover = [column[ready:] for column in columns]
            if position >= stop:
                return

    def survey(self) -> tuple[int, str]:
        """Returns the number of rows and a digest of them. Reading them all also finds any bad line before training."""
        count, digests = 0, [hashlib.sha256() for _ in Rows._fields]
        for chunk in self.chunks():
            count += len(chunk.clicks)
            for digest, column in zip(digests, chunk, strict=True):
                digest.update(column.numpy().tobytes())
        return count, "".join(digest.hexdigest()[:8] for digest in digests)


def _rows(clicks: np.ndarray, numbers: np.ndarray, hashes: np.ndarray) -> Rows:
    scaled = np.column_stack([np.sign(numbers) * np.log1p(np.abs(numbers)) / 2, np.ones(len(clicks))])
    return Rows(
        torch.tensor(clicks, dtype=torch.float32), torch.tensor(scaled, dtype=torch.float32), torch.tensor(hashes)
    )


def synthetic(count: int = 100_000) -> Log:
    """Makes a log like Criteo's, with skewed categories and counts, some of which move the odds of a click."""

    def stream() -> Iterator[Rows]:
        rng = np.random.default_rng(0)
        effects, slopes = rng.normal(0, 0.5, (8, 1000)), rng.normal(0, 0.25, 13)
        for start in range(0, count, 10_000):
            size = min(10_000, count - start)
            ids, numbers = rng.zipf(1.3, (size, 26)) % 1000, np.floor(rng.lognormal(1, 1, (size, 13)))
            odds = effects[np.arange(8), ids[:, :8]].sum(1) + (np.log1p(numbers) - 1.3) @ slopes - 1.5
            yield _rows(rng.random(size) < 1 / (1 + np.exp(-odds)), numbers, ids)

    return Log(_CRITEO[14:], stream)


def read(
    path: Path | str,
    label: str | None = None,
    *,
    as_numbers: Sequence[str] = (),
    as_categories: Sequence[str] = (),
    say: Callable[[str], object] = lambda _: None,
) -> Log:
    """Opens a log, and tells `say` how it reads each column.

    A column called `id` is left out. I1 to I13 and columns with decimals are numbers, and the rest are categories.
    """
    sample = read_sample(Path(path), columns=2)
    header_line, first_line, names, target = _layout(sample, _LABEL._replace(flag=label))
    by_number = {str(index + 1): name for index, name in enumerate(names)}
    flags = dict.fromkeys(as_numbers, True) | dict.fromkeys(as_categories, False)
    chosen = {by_number.get(flag, simplified(flag)): is_number for flag, is_number in flags.items()}
    if absent := [name for name in chosen if name not in names or name == names[target]]:
        raise BadFile(f"{path}: no column but the label is called {absent[0]!r}, as --numbers or --categories says.")
    # The inputs are sorted by name, so that the order of the columns does not matter.
    inputs = [
        index for index, name in enumerate(names) if index != target and (name in chosen or name not in ("id", ""))
    ]
    inputs.sort(key=lambda index: (len(names[index]), names[index]))
    first_rows = next(sample.chunks(first_line))
    numeric = [
        index
        for index in inputs
        if chosen.get(names[index], _looks_like_numbers(sample, names[index], first_rows[index]))
    ]
    categories = {names[index]: index for index in inputs if index not in numeric}
    roles = {"label": [target], "numbers": numeric, "categories": list(categories.values())}
    say(explained(sample, header_line, first_line, roles))
    if not 1 <= len(categories) <= MAX_COLUMNS:
        raise BadFile(f"{path}: it has {len(categories)} columns of categories, and there must be 1 to {MAX_COLUMNS}.")

    def stream() -> Iterator[Rows]:
        for chunk in sample.chunks(first_line):
            clicks = chunk[target].str.lower().map(_CLICKS)
            sample.refuse(clicks.isna(), chunk[target], "the label is {}, not 0 or 1.")
            numbers = np.zeros((len(chunk), len(numeric)))
            for position, index in enumerate(numeric):
                values = sample.numbers(chunk[index])
                sample.refuse(
                    values.isna() & (chunk[index] != ""),
                    chunk[index],
                    f"column {index + 1} has {{}}, not a number in plain digits. "
                    "If it is a category, pass --categories.",
                )
                numbers[:, position] = values.fillna(0)
            hashes = [pd.util.hash_array(chunk[index].to_numpy(object)) >> 1 for index in categories.values()]
            yield _rows(clicks.to_numpy(float), numbers, np.column_stack(hashes).astype(np.int64))

    return Log(list(categories), stream)


def _looks_like_numbers(sample: Sample, name: str, column: pd.Series) -> bool:
    """Returns whether a column has fractions. Whole numbers may just as well be the codes of categories."""
    if name in _CRITEO[1:]:
        return name in _CRITEO[1:14]
    # A few bad cells, marks for thousands or units must not make categories of amounts. They get an error later.
    filled = column[column != ""]
    values = sample.numbers(filled)
    return bool((values.notna().mean() > 0.5 and (values % 1 > 0).any()) or filled.str.fullmatch(_AMOUNT).mean() > 0.5)


class _Layout(NamedTuple):
    header_line: int | None
    first_line: int
    names: list[str]  # simplified
    target: int


def _layout(sample: Sample, label: Role) -> _Layout:
    for number, fields in sample.lines.items():
        if sum(map(bool, fields)) < 2 or len(fields) < sample.width - 1:
            continue
        target = label.column_index(sample, number) if label.number or label.named_in(fields) else None
        if target is None and label.flag is None and sample.is_number(fields[0]):
            return _Layout(None, number, _criteo_names(sample, number), 0)
        if target is None:
            continue
        if target < len(fields) and fields[target].lower() in _CLICKS:
            return _Layout(None, number, [f"column{index + 1}" for index in range(sample.width)], target)
        names = [simplified(field) for field in fields]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise sample.error(number, f"two columns are called {twice[0]!r}.")
        return _Layout(number, line_after(sample, number), [*names, ""][: sample.width], target)
    wanted = label.flag or " or ".join(label.known_as)
    raise sample.error(min(sample.lines), f"no header has a label column called {wanted}. Pass --label.")


def _criteo_names(sample: Sample, line: int) -> list[str]:
    ends_in_a_separator = sample.width == len(_CRITEO) + 1 and not sample.lines[line][-1]
    if sample.width != len(_CRITEO) and not ends_in_a_separator:
        problem = f"no header names a label, and Criteo's format has 40 fields, not {sample.width}. Pass --label."
        raise sample.error(line, problem)
    return _CRITEO
