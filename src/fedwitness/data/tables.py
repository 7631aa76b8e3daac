"""CSV and TSV files, as columns of text."""

import csv
import logging
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from zipfile import is_zipfile

import numpy as np

from fedwitness.data.numerals import MARKS, as_number, is_missing
from fedwitness.encoding import folded, listed, tidied
from fedwitness.errors import InputError
from fedwitness.files import reading

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # rows: more than any title and notes above a table take

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Cells:
    """A column. Row i holds `texts[codes[i]]`, so that each distinct text is parsed once."""

    name: str
    texts: list[str]
    codes: np.ndarray

    @cached_property
    def missing(self) -> np.ndarray:
        return np.array([is_missing(text) for text in self.texts])

    @cached_property
    def readings(self) -> dict[str, np.ndarray]:
        """The texts as numbers, by each decimal mark that makes numbers of the most of them."""
        found = {mark: np.array([as_number(text, mark) for text in self.texts]) for mark in MARKS}
        counts = {mark: np.isfinite(values)[self.codes].sum() for mark, values in found.items()}
        return {mark: found[mark] for mark in MARKS if counts[mark] == max(counts.values())}


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    delimiter: str
    columns: dict[str, Cells]  # by folded name
    lines: Sequence[int]  # of each row in the file

    def numbers(self, cells: Cells) -> np.ndarray:
        """A number for each of `cells.texts`, or NaN."""
        first, *other = cells.readings.values()
        differ = np.nan_to_num(first) != np.nan_to_num(other[0]) if other else np.zeros(0)
        if not differ.any():
            return first
        if self._mark is None:
            raise InputError(
                f"{self.place_of(cells, differ[cells.codes])}. It is not clear whether that has decimals or "
                "thousands. Save the numbers without separators of thousands, or with two or four decimals."
            )
        return cells.readings[self._mark]

    def place_of(self, cells: Cells, where: np.ndarray) -> str:
        """Names the first row that `where` is true for."""
        row = int(where.argmax())
        text = cells.texts[cells.codes[row]]
        return f"Line {self.lines[row]} of {self.path} has {text!r:.60} in the column {cells.name!r:.60}"

    @cached_property
    def _mark(self) -> str | None:
        """The file's decimal mark, for columns such as 1,234 that do not show their own."""
        certain = [each.readings for each in self.columns.values() if len(each.readings) == 1]
        shown = {mark for readings in certain for mark in readings}
        if len(shown) == 1:
            return shown.pop()
        return "." if self.delimiter == "," and not shown else None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_cells(path: Path, known: Sequence[str], label: str | None) -> Table:
    """The header is the first row that names any `known` column. Rows without a `label` are left out."""
    if path.is_dir() or is_zipfile(path):  # as a workbook and an .npz file are
        raise InputError(
            f'{path} is not a table in text. Save it as "CSV UTF-8", with a row of column names.'
        )
    with reading(path), _parsing(path):
        delimiter, above, header = _find_header(path, known)
        names = [folded(name) for name in header]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{path} has more than one column named {listed(twice)}. Rename them.")
        if label and folded(label) not in names:
            raise InputError(f"{path} has no column {label!r}. Its columns: {listed(header)}.")
        rows = islice(_rows(path, delimiter), above + 1, None)
        return _gather(path, delimiter, header, _usable(path, rows, names, label))


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except csv.Error as error:
        raise InputError(
            f"{path} is not a readable table: {error}. Is a quotation mark left open?"
        ) from error


def _rows(path: Path, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
        yield from ((reader.line_num, row) for row in reader if "".join(row).strip())


def _find_header(path: Path, known: Sequence[str]) -> tuple[str, int, list[str]]:
    wanted, headers, widest = set(map(folded, known)), [], list[str]()
    for delimiter in DELIMITERS:
        for above, (_, row) in enumerate(islice(_rows(path, delimiter, strict=False), HEADER_WITHIN)):
            widest = max(widest, row, key=len)
            if wanted & set(map(folded, row)):
                headers.append((delimiter, above, row))
    if not headers:
        raise InputError(
            f"{path} has no column {listed(known)}. Its first rows hold {listed(widest) or 'nothing'}."
        )
    # A title, or a note such as "Target;yes or no", can hold the name too.
    return max(headers, key=lambda header: (sum(map(bool, header[2])), -header[1]))


def _usable(
    path: Path, rows: Iterator[tuple[int, list[str]]], names: list[str], label: str | None
) -> Iterator[tuple[int, list[str]]]:
    at, unlabelled = names.index(folded(label)) if label else None, []
    named = max(place for place, name in enumerate(names) if name) + 1
    for line, row in rows:
        if at is not None and (len(row) <= at or is_missing(row[at])):
            unlabelled.append(line)
        elif len(row) < named or "".join(row[len(names) :]).strip():
            raise InputError(
                f"Line {line} of {path} has {len(row)} cells, and the header has {named}. A cell that holds "
                "the delimiter, as a decimal comma can, must be in quotation marks."
            )
        elif folded(row[named - 1]) != names[named - 1] or [*map(folded, row[:named])] != names[:named]:
            yield line, row[:named]  # and not the header again, as where files were joined
    if unlabelled:
        logger.warning(
            "%s: %d rows have no %r and are left out, first line %d.",
            *(path, len(unlabelled), label, unlabelled[0]),
        )


def _gather(path: Path, delimiter: str, header: list[str], rows: Iterator[tuple[int, list[str]]]) -> Table:
    seen, codes, lines = [dict[str, int]() for _ in header], [array("i") for _ in header], array("q")
    for line, row in rows:
        lines.append(line)
        for texts, column, text in zip(seen, codes, row, strict=False):
            column.append(texts.setdefault(text, len(texts)))
    if not lines:
        raise InputError(f"{path} has no rows below its header.")
    found = [Cells(tidied(n), [*t], np.array(c)) for n, t, c in zip(header, seen, codes, strict=True)]
    if unnamed := [at + 1 for at, each in enumerate(found) if not (each.name or each.missing.all())]:
        logger.warning("%s: column %d has no name, and is left out.", path, unnamed[0])
    return Table(path, delimiter, {folded(each.name): each for each in found if each.name}, lines)
