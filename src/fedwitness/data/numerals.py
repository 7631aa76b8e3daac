"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import math
import re

from fedwitness.encoding import folded

MARKS = ".,"
# What pandas, R, SQL exports, Excel and the UCI collection write for a missing value.
MISSING = {"", "-", ".", "?", "#n/a", "<na>", "\\n", "n.a.", "n/a", "na", "nan", "null"}
_UNITS = "$€£¥₹% "
_SPACES_IN_NUMBERS = " '\N{RIGHT SINGLE QUOTATION MARK}"
MAX_LENGTH = 64  # of a number as text: a double has 17 digits
LARGEST = 1e150  # its square, as in a variance, is still a double


def _pattern(mark: str) -> re.Pattern[str]:
    between = f"[{MARKS.replace(mark, '')}{_SPACES_IN_NUMBERS}]"
    # Groups of two digits are the Indian way: 12,34,567.
    whole = rf"[1-9]\d{{0,2}}(?:{between}\d{{3}})+|[1-9]\d?(?:{between}\d\d)+{between}\d{{3}}|\d*"
    return re.compile(rf"([+-]?)[{_UNITS}]*({whole})(?:[{mark}](\d*))?(e[+-]?\d+)?")


_PATTERNS = {mark: _pattern(mark) for mark in MARKS}


def is_missing(text: str) -> bool:
    return folded(text) in MISSING


def as_number(text: str, mark: str) -> float:
    """NaN unless `text` is a finite number whose decimal mark is `mark`."""
    text = folded(text).replace("\N{MINUS SIGN}", "-").strip(_UNITS)
    if text.startswith("(") and text.endswith(")"):  # an accountant's minus
        text = "-" + text[1:-1].strip(_UNITS)
    match = _PATTERNS[mark].fullmatch(text) if len(text) <= MAX_LENGTH else None
    if not match or not (match[2] or match[3]):
        return math.nan
    whole = "".join(filter(str.isdecimal, match[2]))
    value = float(f"{match[1]}{whole}.{match[3] or ''}{match[4] or ''}")
    return value if abs(value) <= LARGEST else math.nan
