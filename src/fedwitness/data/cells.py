"""One column of a table, and the ways in which its texts can be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fedwitness.data import dates
from fedwitness.data.numerals import CONVENTIONS, as_quantity
from fedwitness.encoding import folded, tidied

DASHES = {"-", "."}  # a missing value in some tables, and a result in others
# What pandas, R, SQL exports, Excel and the UCI collection write for a missing value.
MISSING = {"", "?", "#n/a", "<na>", "\\n", "n.a.", "n/a", "na", "nan", "null", *DASHES}


@dataclass(frozen=True, eq=False)
class Cells:
    """One column. Row i holds `texts[codes[i]]`, so that each distinct text is parsed once."""

    name: str
    texts: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, name: str, rows: np.ndarray) -> Self:
        """The column with that name and those texts."""
        codes, texts = pd.factorize(rows)
        return cls(tidied(name), texts, codes)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of several parts as one column."""
        if len(parts) == 1:
            return parts[0]
        return cls.of(parts[0].name, np.concatenate([part.texts[part.codes] for part in parts]))

    def at(self, rows: np.ndarray) -> Self:
        """The column of some rows."""
        return self.of(self.name, self.texts[self.codes[rows]])

    @cached_property
    def keys(self) -> np.ndarray:
        """The texts, folded."""
        return np.array([*map(folded, self.texts)], object)

    @cached_property
    def missing(self) -> np.ndarray:
        """Which texts stand for no value. Beside a plus sign, a dash is a test's negative result."""
        has_plus = any("+" in key and not key.strip("+-/() ") for key in self.keys)
        return np.array([key in MISSING and not (has_plus and key == "-") for key in self.keys])

    @cached_property
    def counts(self) -> pd.Series:
        """The number of rows with each folded text that is not missing, the commonest first."""
        rows = pd.Series(np.bincount(self.codes), self.keys)[~self.missing]
        return rows.groupby(level=0).sum().sort_values(ascending=False, kind="stable")

    @cached_property
    def quantities(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The texts' numbers and units, by each decimal mark that makes numbers of the most rows."""
        found = {}
        for mark in CONVENTIONS:
            numbers, units = zip(*(as_quantity(key, mark) for key in self.keys), strict=True)
            found[mark] = np.array(numbers), np.array(units, object)
        most = max(self.rows_with(numbers) for numbers, _ in found.values())
        return {mark: each for mark, each in found.items() if self.rows_with(each[0]) == most}

    @cached_property
    def days(self) -> list[np.ndarray]:
        """The texts as dates, by each order of day and month that makes dates of the most rows."""
        keys = self.keys.tolist()
        found = [dates.as_days(keys, (*dates.CLEAR, order)) for order in (dates.DAY_FIRST, dates.MONTH_FIRST)]
        return [each for each in found if self.rows_with(each) == max(map(self.rows_with, found))]

    @cached_property
    def short_dates(self) -> np.ndarray:
        """As `days`, for dates whose year has two digits. They are recognised only to be refused."""
        return dates.as_days(self.keys.tolist(), dates.SHORT_YEARS)

    def rows_with(self, values: np.ndarray) -> int:
        """The number of rows whose text has a finite one among `values`."""
        return int(np.isfinite(values)[self.codes].sum())
