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


def look_like_timestamps(sample: Sample, column: pd.Series) -> bool:
    """Returns whether most cells could be Unix times.

    Long ids look the same, so this is weaker evidence than a date.
    """
    return bool((sample.numbers(column) > _YEAR_1973).mean() > 0.5)


def parsed(sample: Sample, column: pd.Series) -> np.ndarray:
    """Returns values that sort as the times do."""
    if sample.is_number(column.iloc[0]):
        sample.refuse(sample.numbers(column).isna(), column, "the time {} is not a number like the first.")
        # Nanoseconds have more digits than a float.
        return pd.to_numeric(column.str.replace(",", ".", regex=False)).to_numpy()
    day_is_first = _day_is_first(sample, column)
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(column, format="mixed", dayfirst=day_is_first, errors="coerce", utc=True)
    is_bad = times.isna() | ~column.str.contains(r"\d")  # pandas takes "now" and "May"
    sample.refuse(is_bad, column, "the time {} is neither a number nor a date like 2024-01-31 09:30.")
    return times.dt.tz_localize(None).to_numpy()


def _day_is_first(sample: Sample, column: pd.Series) -> bool:
    """Decides for the whole column. pandas would guess for each date, and put 01/02 and 13/02 in different months."""
    fields = column.str.extract(_DAY_AND_MONTH)
    first, second = (pd.to_numeric(fields[name]) for name in ("first", "second"))
    if ((first > 12) | (fields["mark"] == ".")).any():
        sample.refuse(~(second <= 12), column, "the time {} does not start with a day and a month, as others do.")
        return True
    if not (second > 12).any():
        problem = "in the time {}, either number may be the month. Write dates like 2024-01-31."
        sample.refuse(first.notna() & (first != second), column, problem)
    return False
