"""What a federation's parties must read alike: its classes, and how a table's columns become features."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence

from pydantic import BaseModel, FiniteFloat, PositiveFloat

from fedwitness.stored import StoredFile

MAX_CLASSES = 100_000  # a round limit: larger labels are more likely ids than classes
ENCODING = "encoding.json"  # in a run folder and in a kit
NAMES_SHOWN = 8  # in a message: enough to recognise a list by


def tidied(name: str) -> str:
    """The same name, as macOS, Windows and a careless typist would each have written it."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def folded(name: str) -> str:
    """Equal for names that differ only in letter case, spaces or Unicode form."""
    return tidied(unicodedata.normalize("NFKC", name).casefold())


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:NAMES_SHOWN])
    return shown + (f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else "")


class NumberColumn(BaseModel):
    """Two features: (value - mean) / scale, or 0 if it is missing, and whether it is."""

    name: str
    mean: FiniteFloat
    scale: PositiveFloat


class TextColumn(BaseModel):
    """A feature for each category, one for any other text, and one for a missing value."""

    name: str
    categories: tuple[str, ...]  # folded


class Encoding(StoredFile):
    classes: tuple[str, ...] = ()  # in the order of the model's outputs; none where labels are numbers
    label: str | None = None  # the column of a table
    columns: tuple[NumberColumn | TextColumn, ...] = ()  # in the order of their features
    ignored: tuple[str, ...] = ()

    @property
    def digest(self) -> str | None:
        """Equal for two that give the same numbers for the same data."""
        if not (self.classes or self.columns):
            return None
        columns = [each.model_dump() | {"name": folded(each.name)} for each in self.columns]
        return hashlib.sha256(json.dumps([[*map(folded, self.classes)], columns]).encode()).hexdigest()
