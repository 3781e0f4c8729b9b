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

from ._columns import explained
from ._delimited import BadFile, Sample, chunks, sample, simplified

MAX_COLUMNS = 200
_CRITEO = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]
_LABELS = ("click", "label", "clicked", "isclick", "target", "y")
_CLICKS = {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0, "0,0": 0.0, "1,0": 1.0, "false": 0.0, "true": 1.0}


class Rows(NamedTuple):
    clicks: Tensor  # [n], 0 or 1
    numbers: Tensor  # [n, numbers + 1]: their signed logarithms, and a constant so that there is always one
    hashes: Tensor  # [n, categories], not negative


class Log(NamedTuple):
    categories: list[str]
    chunks: Callable[[], Iterator[Rows]]

    def batches(self, start: int, stop: int, size: int) -> Iterator[Rows]:
        """Rows `start` to `stop`. Only the last batch is short."""
        left, position = None, 0
        for chunk in self.chunks():
            low, high = max(start - position, 0), max(stop - position, 0)
            position += len(chunk.clicks)
            parts = [column[low:high] for column in chunk]
            parts = parts if left is None else [torch.cat(pair) for pair in zip(left, parts, strict=True)]
            whole = len(parts[0]) if position >= stop else len(parts[0]) // size * size
            yield from (Rows(*(part[at : at + size] for part in parts)) for at in range(0, whole, size))
            left = [part[whole:] for part in parts]
            if position >= stop:
                return

    def survey(self) -> tuple[int, str]:
        """The number of rows and a digest of them. Reading them all first also finds any bad line before training."""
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
    """Like Criteo's: skewed categories and counts, some of which move the odds of a click."""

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
    """`id` is left out. I1 to I13 and columns with decimals are numbers, the rest categories. `say` is told which."""
    found = sample(Path(path), columns=2)
    first_line, names, target, header = _layout(found, label)
    chosen = {simplified(name): True for name in as_numbers} | {simplified(name): False for name in as_categories}
    if absent := [name for name in chosen if name not in names or name == names[target]]:
        raise BadFile(f"{path}: no column but the label is called {absent[0]!r}, as --numbers or --categories says.")
    # By name, so that the order of the columns does not matter.
    inputs = [at for at, name in enumerate(names) if at != target and (name in chosen or name not in ("id", ""))]
    inputs.sort(key=lambda at: (len(names[at]), names[at]))
    first_rows = next(chunks(found, first_line))
    counts = [at for at in inputs if chosen.get(names[at], _looks_like_numbers(found, names[at], first_rows[at]))]
    categories = {names[at]: at for at in inputs if at not in counts}
    say(explained(found, header, {"label": [target], "numbers": counts, "categories": list(categories.values())}))
    if not 1 <= len(categories) <= MAX_COLUMNS:
        raise BadFile(f"{path}: it has {len(categories)} columns of categories, and there must be 1 to {MAX_COLUMNS}.")

    def stream() -> Iterator[Rows]:
        for chunk in chunks(found, first_line):
            clicks = chunk[target].str.lower().map(_CLICKS)
            found.refuse(clicks.isna(), chunk[target], "the label is {}, not 0 or 1.")
            numbers = np.zeros((len(chunk), len(counts)))
            for column, at in enumerate(counts):
                values = found.numbers(chunk[at])
                found.refuse(
                    values.isna() & (chunk[at] != ""),
                    chunk[at],
                    f"column {at + 1} has {{}}, not a number in plain digits.",
                )
                numbers[:, column] = values.fillna(0)
            hashes = [pd.util.hash_array(chunk[at].to_numpy(object)) >> 1 for at in categories.values()]
            yield _rows(clicks.to_numpy(float), numbers, np.column_stack(hashes).astype(np.int64))

    return Log(list(categories), stream)


def _looks_like_numbers(found: Sample, name: str, column: pd.Series) -> bool:
    """Whole numbers may as well be the codes of categories, but those with a fraction are not."""
    if name in _CRITEO[1:]:
        return name in _CRITEO[1:14]
    values = found.numbers(column[column != ""])
    return bool(values.notna().all() and (values % 1 != 0).any())


def _layout(found: Sample, label: str | None) -> tuple[int, list[str], int, list[str] | None]:
    """The first line of data, the columns' simplified names, which is the label, and the header."""
    wanted = _LABELS if label is None else (simplified(label),)
    for number, fields in found.lines.items():
        names = [simplified(field) for field in fields]
        targets = [at for at, name in enumerate(names) if name in wanted]
        if targets and sum(map(bool, names)) >= 2 and len(fields) >= found.width - 1:
            if len(targets) > 1:
                raise found.error(
                    number, f"both {fields[targets[0]]!r} and {fields[targets[1]]!r} could be the label. Pass --label."
                )
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise found.error(number, f"two columns are called {twice[0]!r}.")
            if number == max(found.lines):
                raise found.error(number, "no rows follow the header.")
            return min(later for later in found.lines if later > number), names[: found.width], targets[0], fields
        if label is None and found.is_number(fields[0]) and sum(map(bool, fields)) >= 2:
            if found.width != len(_CRITEO) and not (found.width == len(_CRITEO) + 1 and not fields[-1]):
                raise found.error(
                    number,
                    f"no header names a label, and Criteo's format has 40 fields, not {found.width}. Pass --label.",
                )
            return number, _CRITEO, 0, None
    raise found.error(min(found.lines), f"no header has a label column called {' or '.join(wanted)}. Pass --label.")
