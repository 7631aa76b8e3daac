"""What a federation's parties must read alike: its classes, and how a table's columns become features."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence
from typing import Literal, get_args

from pydantic import BaseModel, FiniteFloat, PositiveFloat

from fedwitness.stored import StoredFile

MAX_CLASSES = 100_000  # a round limit: larger labels are more likely ids than classes
ENCODING = "encoding.json"  # in a run folder and in a kit
NAMES_SHOWN = 8  # in a message: enough to recognise a list by

Depth = Literal[8, 10, 12, 14, 16]  # the bits that scanners and cameras fill of a 16-bit value
DEPTHS = get_args(Depth)


def tidied(name: str) -> str:
    """Normalise a name, which macOS, Windows and a careless typist would each write in their own way."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def folded(name: str) -> str:
    """Give a key that is equal for names that differ only in letter case, spaces or Unicode form."""
    return tidied(unicodedata.normalize("NFKC", name).casefold())


def listed(names: Sequence[str]) -> str:
    """Join the first few names for a message, and count the rest."""
    shown = ", ".join(f"{name!r:.60}" for name in names[:NAMES_SHOWN])
    return shown + (f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else "")


class NumberColumn(BaseModel):
    """Two features: (value - mean) / scale, or 0 if it is missing, and whether it is."""

    name: str
    mean: FiniteFloat
    scale: PositiveFloat
    unit: str = ""  # folded; the only one that a cell may name


class DateColumn(BaseModel):
    """Two features, as for a number: that of the days since 1970, with `days` as its scale."""

    name: str
    mean_day: FiniteFloat
    days: PositiveFloat


class TextColumn(BaseModel):
    """A feature for each category, one for any other text, and one for a missing value."""

    name: str
    categories: tuple[str, ...]  # folded


Column = NumberColumn | DateColumn | TextColumn


class Encoding(StoredFile):
    """A federation's classes, and the features that its table's columns become."""

    # Under format 1, 16-bit image files use all their bits, and transparency is dropped.
    format: Literal[1, 2] = 2  # type: ignore[assignment]
    classes: tuple[str, ...] = ()  # in the order of the model's outputs; none where labels are numbers
    label: str | None = None  # the column of a table
    columns: tuple[Column, ...] = ()  # in the order of their features
    ignored: tuple[str, ...] = ()
    bits: Depth | None = None  # that files of 16-bit grey use; without it, each reader observes its own

    @property
    def digest(self) -> str | None:
        """A digest that is equal for two encodings that give the same numbers for the same data."""
        depth = [] if self.bits in (None, 16) else [self.bits]
        if not (self.classes or self.columns or depth):
            return None
        columns = [each.model_dump(exclude={"unit"}) | {"name": folded(each.name)} for each in self.columns]
        return hashlib.sha256(
            json.dumps([[*map(folded, self.classes)], columns, *depth]).encode()
        ).hexdigest()
