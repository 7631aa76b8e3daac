"""Numbers as spreadsheets write them: with a decimal point or comma, and perhaps a unit."""

import math
import re
from functools import lru_cache

from babel.numbers import NumberFormatError, parse_decimal

# For each decimal mark: the separator of thousands, and locales that have both. India groups by two digits.
CONVENTIONS = {".": (",", ("en", "en_IN")), ",": (".", ("de",))}
SIGNS = "$€£¥₹%"  # units that no reader takes for part of a word
MAX_LENGTH = 64  # of a number as text: a double has 17 digits
LARGEST = 1e150  # its square, as in a variance, is still a double

_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}"
_QUANTITY = re.compile(
    rf"(?P<sign>[+-]?) ?(?P<before>[{SIGNS}]?) ?(?P<inner_sign>[+-]?)"
    rf"(?P<digits>[.,]?\d(?:[.,{_SPACES}]?\d)*[.,]?)(?P<power>e[+-]?\d+)?"
    rf" ?(?P<after>[{SIGNS}]|(?:°|/?[^\W\d_])[^\s,]{{0,11}})?"
)
_ONES = str.maketrans("0123456789", "1" * 10)


def as_quantity(text: str, mark: str) -> tuple[float, str]:
    """The number and the unit in a folded text whose decimal mark is `mark`. NaN if it holds no number."""
    text = text.replace("\N{MINUS SIGN}", "-")
    text = re.sub(rf"^([{SIGNS}]?) ?\((.+)\)(?= ?[{SIGNS}]?$)", r"-\1\2", text)  # an accountant's minus
    match = _QUANTITY.fullmatch(text) if len(text) <= MAX_LENGTH else None
    if not match or (match["sign"] and match["inner_sign"]):
        return math.nan, ""
    thousands = CONVENTIONS[mark][0]
    digits = re.sub(f"[{_SPACES}]", thousands, match["digits"])
    if not _is_well_formed(digits[0] + digits[1:].translate(_ONES), mark):
        return math.nan, ""
    plain = digits.replace(thousands, "").replace(mark, ".")
    value = float(f"{match['sign']}{match['inner_sign']}{plain}{match['power'] or ''}")
    return (value, match["before"] + (match["after"] or "")) if abs(value) <= LARGEST else (math.nan, "")


@lru_cache(maxsize=4096)
def _is_well_formed(shape: str, mark: str) -> bool:
    """Whether the separators stand where a locale puts them. Babel is slow, so it judges each shape once."""
    for locale in CONVENTIONS[mark][1]:
        try:
            parse_decimal(shape + "1" * shape.endswith(mark), locale, strict=True)
        except (NumberFormatError, ArithmeticError):
            continue
        return True
    return False
