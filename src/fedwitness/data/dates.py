"""Dates in their usual spellings, as days since 1970."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

# Each stands for its spellings with any of the separators below.
CLEAR = ("%Y %m %d", "%Y %m", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y")
DAY_FIRST, MONTH_FIRST = "%d %m %Y", "%m %d %Y"
SHORT_YEARS = ("%d %m %y", "%m %d %y", "%d %b %y", "%b %d %y")
_SEPARATORS = r"(?:(?<=\d)(?:st|nd|rd|th)\b)?[\s/.,-]+"
_TIME = r"(?:[ t](\d\d?:\d\d[\d:.]* ?(?:[ap]m)? ?(?:z|utc|[+-][\d:]+)?))?"
_EPOCH = pd.Timestamp(0, tz="UTC")


def as_days(texts: Sequence[str], formats: Sequence[str]) -> np.ndarray:
    """Each folded text in the first of `formats` that it fits, with any time of day. NaN if it fits none."""
    parts = pd.Series(texts, dtype=object).str.extract(rf"^(?=.*\d)(.{{6,24}}?){_TIME}$").fillna("")
    dates = parts[0].str.replace(_SEPARATORS, " ", regex=True)
    days = pd.Series(np.nan, parts.index)
    for form in formats:
        days = days.fillna(_days(dates[days.isna()], form))
    times = "1970-01-01 " + parts[1][days.notna()].str.upper()
    return (days + _days(times, "mixed")).to_numpy(float)


def _days(texts: pd.Series, form: str) -> pd.Series:
    return (pd.to_datetime(texts, format=form, errors="coerce", utc=True) - _EPOCH) / pd.Timedelta(days=1)
