"""CSV and TSV files, as columns of text."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any, Self
from zipfile import is_zipfile

import numpy as np
import pandas as pd

from fedwitness.data.cells import Cells
from fedwitness.encoding import folded, listed
from fedwitness.errors import InputError
from fedwitness.files import reading

DELIMITERS = ",;\t|"
HEADER_WITHIN = 100  # lines: more than any title and notes above a table take
SPARE_CELLS = 16  # that a row may have past the header's last, as stray delimiters leave

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Table:
    """A file's columns, as text."""

    path: Path
    delimiter: str
    columns: dict[str, Cells]  # by folded name
    lines: np.ndarray  # of each row in the file

    def at(self, rows: np.ndarray) -> Self:
        """The table of some rows."""
        columns = {name: cells.at(rows) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[rows])

    def require(self, names: Sequence[str]) -> None:
        """Raise InputError unless the table has all these columns."""
        if absent := [name for name in names if folded(name) not in self.columns]:
            raise InputError(
                f"{self.path} has no column {listed(absent)}. If its values are unknown, add it with empty "
                "cells."
            )

    def quantities(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """A number or NaN for each of `cells.texts`, and its unit."""
        readings = [*cells.quantities.values()]
        differ = _differ([numbers for numbers, _ in readings])
        if not differ.any():
            return readings[0]
        if self._mark is None:
            raise InputError(
                f"{self.place_of(cells, differ)}. It is not clear whether that has decimals or thousands. "
                "Save the numbers without separators of thousands, or with two or four decimals."
            )
        return cells.quantities[self._mark]

    def days(self, cells: Cells) -> np.ndarray:
        """A date, in days since 1970, or NaN for each of `cells.texts`."""
        # No country that writes dates with full stops puts the month first.
        is_dotted = np.array([key.partition(" ")[0].count(".") >= 2 for key in cells.keys])
        for doubtful, what in (
            (_differ(cells.days) & ~is_dotted, "whether the day or the month comes first"),
            (np.isfinite(cells.short_dates), "which year that is"),
        ):
            if doubtful.any():
                place = self.place_of(cells, doubtful)
                raise InputError(f"{place}. It is not clear {what}. Save the dates in the form 2024-01-31.")
        return cells.days[0]

    def place_of(self, cells: Cells, which: np.ndarray) -> str:
        """Names the first row whose text `which` is true for."""
        row = int(which[cells.codes].argmax())
        text = cells.texts[cells.codes[row]]
        return f"Line {self.lines[row]} of {self.path} has {text!r:.60} in the column {cells.name!r:.60}"

    @cached_property
    def _mark(self) -> str | None:
        """The file's decimal mark, for columns such as 1,234 that do not show their own."""
        certain = [each.quantities for each in self.columns.values() if len(each.quantities) == 1]
        shown = {mark for readings in certain for mark in readings}
        if len(shown) == 1:
            return shown.pop()
        return "." if self.delimiter == "," and not shown else None


def _differ(readings: Sequence[np.ndarray]) -> np.ndarray:
    return np.nan_to_num(readings[0]) != np.nan_to_num(readings[-1])


def read_cells(path: Path, known: Sequence[str], label: str | None = None) -> Table:
    """The rows below the header, which is the fullest row near the top that names a `known` column.

    A row that ends before its `label`, as a footnote does, is filled with empty cells.
    """
    if path.is_dir() or is_zipfile(path):  # as a workbook and an .npz file are
        raise InputError(
            f'{path} is not a table in text. Save it as "CSV UTF-8", with a row of column names.'
        )
    try:
        with reading(path):
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        delimiter, above, header = _find_header(path, lines[:HEADER_WITHIN], known)
        return _table(path, delimiter, header, _rows(lines, above, delimiter, len(header)), label)
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except pd.errors.ParserError as error:
        raise InputError(
            f"{path} is not a readable table: {error}. Is a quotation mark left open?"
        ) from error


def _parse(text: str, delimiter: str, **options: Any) -> pd.DataFrame:
    as_written: dict[str, Any] = {"dtype": object, "na_filter": False, "skip_blank_lines": False}
    return pd.read_csv(
        StringIO(text), sep=delimiter, header=None, skipinitialspace=True, **as_written, **options
    )


def _find_header(path: Path, lines: list[str], known: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines above the header, and its names."""
    wanted, headers = set(map(folded, known)), []
    for above, line in enumerate(lines):
        if line.count('"') % 2:  # a spreadsheet's cell can hold a line break
            ends = (end for end in range(above + 1, len(lines)) if lines[end].count('"') % 2)
            line = "\n".join(lines[above : next(ends, above) + 1])
        if any(name in folded(line.replace('""', '"')) for name in wanted):
            for delimiter in DELIMITERS:
                try:
                    row = _parse(line, delimiter, nrows=1).iloc[0].tolist()
                except (pd.errors.ParserError, pd.errors.EmptyDataError):
                    continue
                headers += [(delimiter, above, row)] * bool(wanted & set(map(folded, row)))
    if not headers:
        first = next(filter(str.strip, lines), "")
        raise InputError(f"{path} has no column {listed(known)}. Its first line is {first!r:.300}.")
    # A title, or a note such as "Target;yes or no", can hold the name too.
    return max(headers, key=lambda header: (sum(map(bool, header[2])), -header[1]))


def _rows(lines: list[str], above: int, delimiter: str, width: int) -> pd.DataFrame:
    """The header and the filled rows below it, by line number. A cell that a row lacks is None."""
    # Only the Python engine tells a cell that is absent from one that is empty.
    text, names = "\n" * above + "\n".join(lines[above:]), range(width + SPARE_CELLS)
    rows = _parse(text, delimiter, engine="python", names=names)
    joined = pd.Series(map("".join, rows.fillna("").to_numpy()), dtype=object)
    heights = 1 + joined.str.count("\n")
    return rows.set_axis(1 + heights.cumsum() - heights)[joined.str.strip().to_numpy() != ""]


def _table(path: Path, delimiter: str, header: list[str], rows: pd.DataFrame, label: str | None) -> Table:
    names = [*map(folded, header)]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path} has more than one column named {listed(twice)}. Rename them.")
    if label and folded(label) not in names:
        raise InputError(f"{path} has no column {label!r}. Its columns: {listed(header)}.")
    named = max(place for place, name in enumerate(names) if name) + 1
    alike = rows[rows[named - 1].fillna("").map(folded) == names[named - 1]].fillna("")
    # The header recurs where files were joined.
    rows = rows.drop([line for line, row in alike.iterrows() if [*map(folded, row[:named])] == names[:named]])
    if rows.empty:
        raise InputError(f"{path} has no rows below its header.")
    is_long = rows.iloc[:, len(names) :].fillna("").sum(axis=1).str.strip() != ""
    is_short = rows[named - 1].isna() & rows[names.index(folded(label)) if label else 0].notna()
    if (misfit := is_long | is_short).any():
        line = int(rows.index[misfit][0])
        raise InputError(
            f"Line {line} of {path} has {'more' if is_long[line] else 'fewer'} cells than the header's "
            f"{named}. A cell that holds the delimiter, as a decimal comma can, must be in quotation marks."
        )
    found = [Cells.of(name, rows[at].fillna("").to_numpy()) for at, name in enumerate(header)]
    for at, each in enumerate(found):
        # The first column is often a data frame's index, and a sparse one holds notes.
        if not each.name and at and each.counts.sum() > len(rows) / 2:
            raise InputError(f"Column {at + 1} of {path} has values and no name. Name it, or delete it.")
        if not (each.name or each.missing.all()):
            logger.warning("%s: column %d has no name, and is left out.", path, at + 1)
    return Table(
        path, delimiter, {folded(each.name): each for each in found if each.name}, rows.index.to_numpy()
    )
