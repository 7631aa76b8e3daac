"""The classes in a table's column of labels."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedwitness.data.cells import DASHES, Cells
from fedwitness.data.labels import number_classes
from fedwitness.data.numerals import as_quantity
from fedwitness.data.survey import FEW_VALUES, FEWEST_ROWS
from fedwitness.data.tables import Table
from fedwitness.encoding import folded, listed, tidied
from fedwitness.errors import InputError
from fedwitness.settings.task import ColumnSetting

# Labels stand for themselves up to here, which leaves room for classes that only sites have. Higher ones
# that lie far apart, as years do, are names.
SPARSE_FROM = 100

logger = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """A table with its labels as numbers."""

    table: Table  # without the rows that have no label
    y: np.ndarray
    names: tuple[str, ...]  # none where `y` holds the table's own numbers


def find_labels(table: Table, label: str, given: ColumnSetting | None) -> Labelled:
    """The classes of a new federation. Doubtful ones are refused, unless the operator has `given` them."""
    cells = table.columns[folded(label)]
    approved = given if isinstance(given, list) else sorted(DASHES) if given else []
    is_absent = _is_absent(cells, approved)
    if not given and (dashes := is_absent & np.isin(cells.keys, [*DASHES])).any():
        raise _doubt(table, cells, dashes, "It may be a class, or stand for none. If none, empty the cell.")
    table = _without(table, cells, is_absent)
    cells = table.columns[folded(label)]
    numbers = _numbers(table, cells)
    found = _named(table, cells, cells.texts if numbers is None else [*map(_numeral, numbers)])
    if isinstance(given, list):
        allowed = {*map(folded, given), *(_numeral(as_quantity(folded(each), ".")[0]) for each in given)}
        stray = [at for at, name in enumerate(found.names) if folded(name) not in allowed]
        if (rows := np.isin(found.y, stray)).any():
            place = table.place_of(cells, _texts_of(cells, rows))
            raise InputError(f"{place}. That is not among its classes in data.columns: {listed(given)}.")
    elif not given:
        _refuse_doubtful(found, cells, numbers)
    if numbers is None or numbers.min() < 0 or (numbers % 1).any():
        return found
    if numbers.max() >= max(SPARSE_FROM, 2 * len(found.names)):
        return found
    return Labelled(table, numbers[cells.codes].astype(np.int64), ())


def match_labels(table: Table, label: str, classes: Sequence[str]) -> Labelled:
    """The labels for a federation whose `classes` are fixed. They are none where its labels are numbers."""
    cells = table.columns[folded(label)]
    table = _without(table, cells, _is_absent(cells, classes, has_signs=not classes or "-" in classes))
    cells = table.columns[folded(label)]
    if (numbers := _numbers(table, cells)) is None:
        return _named(table, cells, cells.texts)
    if classes and all(name == _numeral(as_quantity(name, ".")[0]) for name in classes):
        return _named(table, cells, [*map(_numeral, numbers)])
    return Labelled(
        table, *number_classes(numbers[cells.codes], f"The column {cells.name!r} of {table.path}")
    )


def _is_absent(cells: Cells, classes: Sequence[str], has_signs: bool = True) -> np.ndarray:
    """Which texts stand for no label. One of `classes` never does, though it be a dash or NA."""
    is_absent = cells.missing | ((cells.keys == "-") & (not has_signs))
    return is_absent & ~np.isin(cells.keys, [*map(folded, classes)])


def _without(table: Table, cells: Cells, is_absent: np.ndarray) -> Table:
    rows = is_absent[cells.codes]
    if rows.all():
        raise InputError(f"No row of {table.path} has a value in {cells.name!r}, the column to predict.")
    if not rows.any():
        return table
    logger.warning(
        "%s: %d rows have no %r and are left out, first line %d.",
        *(table.path, rows.sum(), cells.name, table.lines[rows][0]),
    )
    return table.at(~rows)


def _numbers(table: Table, cells: Cells) -> np.ndarray | None:
    """A number for each text, if all are bare numbers."""
    if any(not np.isfinite(numbers).all() or any(units) for numbers, units in cells.quantities.values()):
        return None
    return table.quantities(cells)[0]


def _numeral(number: float) -> str:
    return f"{number + 0:.15g}"  # adding 0 takes the sign off -0


def _named(table: Table, cells: Cells, texts: Sequence[str] | np.ndarray) -> Labelled:
    spelt = {folded(text): tidied(text) for text in sorted(texts, reverse=True)}
    number_of = {name: number for number, name in enumerate(sorted(spelt))}
    y = np.array([number_of[folded(text)] for text in texts])[cells.codes]
    return Labelled(table, y, tuple(spelt[name] for name in number_of))


def _refuse_doubtful(found: Labelled, cells: Cells, numbers: np.ndarray | None) -> None:
    table, sizes, count = found.table, np.bincount(found.y), len(found.names)
    column = f"The column {cells.name!r} of {table.path}"
    if count == 1:
        raise InputError(f"{column} has only the class {found.names[0]!r:.60}, so there is nothing to learn.")
    is_rare = sizes < FEWEST_ROWS
    is_varied = count > FEW_VALUES and is_rare.mean() > 0.5
    if numbers is not None and count > FEW_VALUES:  # so many classes would be numbered from 0 or 1
        is_varied |= (numbers % 1).any() or not 0 <= numbers.min() <= 1 or numbers.max() > 2 * count
    if is_varied:
        raise InputError(
            f"{column} has {count:,} different values, so it seems to hold measurements or names. The "
            f"built-in training predicts classes: group the values into a few. {_approval(cells)}"
        )
    plain: dict[str, int] = {}
    for at in np.argsort(-sizes, kind="stable"):
        key = re.sub(r"(?<=\D)[ _-](?=\w)|[.,;:!?'\"*]+$|^['\"]", "", folded(found.names[at]))
        if (commoner := plain.setdefault(key, at)) != at:
            what = f"It seems to be another spelling of {found.names[commoner]!r:.60}. Spell them alike."
            raise _doubt(table, cells, _texts_of(cells, found.y == at), what)
    if is_rare.any():
        what = f"Fewer than {FEWEST_ROWS} rows have that class. If it is a slip or a row of totals, mend it."
        raise _doubt(table, cells, _texts_of(cells, is_rare[found.y]), what)


def _texts_of(cells: Cells, rows: np.ndarray) -> np.ndarray:
    return np.isin(np.arange(len(cells.texts)), cells.codes[rows])


def _doubt(table: Table, cells: Cells, which: np.ndarray, what: str) -> InputError:
    return InputError(f"{table.place_of(cells, which)}. {what} {_approval(cells)}")


def _approval(cells: Cells) -> str:
    return (
        f'If each value is a class, set {cells.name!r} to "category" in [data.columns], or with the --column '
        "of init."
    )
