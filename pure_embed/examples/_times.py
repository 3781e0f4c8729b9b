"""Recognises and reads a column of times."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd

from ._delimited import Sample

_YEAR_1973 = 1e8  # in seconds since 1970
_DATE = r"(?<![\w-])(?:\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[ -][A-Za-z]{3,9}[ ,-]+\d{2,4}|[A-Za-z]{3,9} \d\d?,? \d{4})"
_DAY_AND_MONTH = r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)[-/.]\d\d"


def look_like_dates(column: pd.Series) -> bool:
    return bool(column.str.contains(_DATE + r"(?![\d-])").mean() > 0.5)


def look_like_timestamps(found: Sample, column: pd.Series) -> bool:
    """Long ids look the same, so this is weaker evidence than a date is."""
    return bool((found.numbers(column) > _YEAR_1973).mean() > 0.5)


def parsed(found: Sample, column: pd.Series) -> np.ndarray:
    """Values that sort as the times do."""
    if found.is_number(column.iloc[0]):
        found.refuse(found.numbers(column).isna(), column, "the time {} is not a number like the first.")
        # Nanoseconds have more digits than a float.
        return pd.to_numeric(column.str.replace(",", ".", regex=False)).to_numpy()
    day_is_first = _day_is_first(found, column)
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(column, format="mixed", dayfirst=day_is_first, errors="coerce", utc=True)
    is_bad = times.isna() | ~column.str.contains(r"\d")  # pandas takes "now" and "May"
    found.refuse(is_bad, column, "the time {} is neither a number nor a date like 2024-01-31 09:30.")
    return times.dt.tz_localize(None).to_numpy()


def _day_is_first(found: Sample, column: pd.Series) -> bool:
    """pandas would guess for each date on its own, and 01/02 and 13/02 would land in different months."""
    parts = column.str.extract(_DAY_AND_MONTH)
    first, second = (pd.to_numeric(parts[name]) for name in ("first", "second"))
    if ((first > 12) | (parts["mark"] == ".")).any():
        found.refuse(~(second <= 12), column, "the time {} does not start with a day and a month, as others do.")
        return True
    if not (second > 12).any():
        problem = "in the time {}, either number may be the month. Write dates like 2024-01-31."
        found.refuse(first.notna() & (first != second), column, problem)
    return False
