"""From a table's columns to features, in a way that every site can repeat."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedwitness.data.cells import MISSING, Cells
from fedwitness.data.numerals import SIGNS
from fedwitness.data.survey import Reading
from fedwitness.data.tables import Table, read_cells
from fedwitness.encoding import Column, DateColumn, Encoding, NumberColumn, TextColumn, folded, listed
from fedwitness.errors import InputError

# Standard deviations from the federation's mean to a site's median. Other patients can explain the first,
# and only another unit the second.
UNUSUAL, FAR_OFF = 4, 10
TELLING_ROWS = 20  # fewer may all be odd by chance
DATE_REACH = 3  # standard deviations: later dates count as that late, since time goes on after training
DIGITS = 6  # of a mean or scale, so that the order of summing does not change the encoding
_OTHERWISE = "If the column holds something else, the operator can say so in [data.columns]."

logger = logging.getLogger(__name__)


def fit_columns(tables: Sequence[Table], readings: Sequence[Reading], label: str) -> Encoding:
    """The encoding of columns that are read in these ways, with the scales that `tables` give."""
    path = tables[0].path
    if unclear := [each for each in readings if each.kind == "unclear"]:
        raise InputError(
            f"It is not clear how to read {listed([each.name for each in unclear])} in {path}:"
            + "".join(f"\n  {each.name!r}: {each.why}" for each in unclear)
            + '\nSet each to "ignore", "number" or "category" in [data.columns]. The values of a category '
            "go to every site and into exports. `fedwitness init` shows them, and writes that table."
        )
    ignored = [each for each in readings if each.kind == "ignore"]
    for each in ignored:
        if each.why:
            logger.warning("%s: the column %r is left out, as %s.", path, each.name, each.why)
    used = sorted((each for each in readings if each.kind != "ignore"), key=lambda each: folded(each.name))
    if not used:
        raise InputError(f"{path} has no column to learn {label!r} from.")
    columns = tuple(_fit(tables, each) for each in used)
    return Encoding(label=label, columns=columns, ignored=tuple(each.name for each in ignored))


def _fit(tables: Sequence[Table], reading: Reading) -> Column:
    name, parts = reading.name, [(table, table.columns[folded(reading.name)]) for table in tables]
    if reading.kind == "category":
        return TextColumn(name=name, categories=reading.values)
    if reading.kind == "date":
        mean_day, days = _moments([table.days(cells)[cells.codes] for table, cells in parts], 1)
        return DateColumn(name=name, mean_day=mean_day, days=days)
    numbers, units = zip(
        *([each[cells.codes] for each in table.quantities(cells)] for table, cells in parts), strict=True
    )
    mean, scale = _moments(numbers, None)
    written = pd.Series(np.concatenate(units)[np.nan_to_num(np.concatenate(numbers)) != 0], dtype=object)
    return NumberColumn(name=name, mean=mean, scale=scale, unit=next(iter(written.mode()), ""))


def _moments(parts: Sequence[np.ndarray], flat_scale: float | None) -> tuple[float, float]:
    """The mean and scale of the finite values. Equal ones have `flat_scale`, or else their size."""
    values = np.concatenate(parts)
    if not len(values := values[np.isfinite(values)]):
        return 0, 1
    spread = values.std() if values.min() < values.max() else flat_scale or abs(values[0])
    scale = float(f"{spread:.{DIGITS}g}") or 1
    # The mean is rounded beside the scale: a time stamp's is large, and its spread small.
    return round(values.mean() / scale, DIGITS) * scale, scale


def encode(table: Table, encoding: Encoding) -> Tensor:
    """The table's rows as features. Raises InputError if it lacks a column of the encoding."""
    used = [column.name for column in encoding.columns]
    table.require(used)
    known = set(map(folded, (*used, *encoding.ignored, encoding.label or "")))
    if extra := [cells.name for name, cells in table.columns.items() if name not in known]:
        logger.warning("%s: the federation does not use the columns %s.", table.path, listed(extra))
    features = []
    for column in encoding.columns:
        cells = table.columns[folded(column.name)]
        if isinstance(column, TextColumn):
            features.append(_of_texts(table, cells, column))
        else:
            features.append(_of_values(table, cells, column))
    return torch.from_numpy(np.concatenate(features, axis=1))


def _scaled(table: Table, cells: Cells, column: NumberColumn | DateColumn) -> np.ndarray:
    if isinstance(column, DateColumn):
        return ((table.days(cells) - column.mean_day) / column.days).clip(-DATE_REACH, DATE_REACH)
    numbers, units = table.quantities(cells)
    # A sign may be left off, as a spreadsheet's format adds it. Beside 1.5k, a bare 900 has another unit.
    is_sign = np.array([unit in SIGNS for unit in units])
    is_other = (units != column.unit) & (units != "") if column.unit else ~is_sign
    if column.unit not in SIGNS and (units == column.unit).any():
        is_other |= (units == "") & (np.nan_to_num(numbers) != 0)
    if is_other.any():
        expected = f"are in {column.unit!r}" if column.unit else "have no unit"
        raise InputError(
            f"{table.place_of(cells, is_other)}, whose numbers {expected}. Write them all in that way. "
            f"{_OTHERWISE}"
        )
    return (numbers - column.mean) / column.scale


def _of_values(table: Table, cells: Cells, column: NumberColumn | DateColumn) -> np.ndarray:
    scaled = _scaled(table, cells, column)
    if (stray := ~cells.missing & ~(np.abs(scaled) < np.finfo(np.float32).max)).any():
        kind = "dates" if isinstance(column, DateColumn) else "numbers"
        raise InputError(
            f"{table.place_of(cells, stray)}, which holds {kind}. Correct the cell or empty it. {_OTHERWISE}"
        )
    features = np.stack([np.where(cells.missing, 0, scaled), cells.missing], axis=1)
    return features.astype(np.float32)[cells.codes]


def _places(cells: Cells, column: TextColumn) -> np.ndarray:
    """Each text's feature. The two after the categories are for any other text, and for a missing value."""
    place_of, other = {text: at for at, text in enumerate(column.categories)}, len(column.categories)
    return np.array([place_of.get(key, other + (key in MISSING)) for key in cells.keys])


def _of_texts(table: Table, cells: Cells, column: TextColumn) -> np.ndarray:
    places, other = _places(cells, column), len(column.categories)
    if count := int((places[cells.codes] == other).sum()):
        logger.warning(
            "%s: in %d rows, %r has a rare or unknown value, and all those count as one: %s.",
            *(table.path, count, cells.name, listed(cells.texts[places == other].tolist())),
        )
    return np.eye(other + 2, dtype=np.float32)[places[cells.codes]]


def encode_at_site(table: Table, encoding: Encoding) -> Tensor:
    """`encode`, for a table that did not shape the encoding. Refuses a column in other words or units."""
    features = encode(table, encoding)
    for column in encoding.columns:
        cells = table.columns[folded(column.name)]
        has_enough_rows = cells.counts.sum() >= TELLING_ROWS
        about = f"The column {cells.name!r} of {table.path}"
        if isinstance(column, TextColumn):
            # A lone value can be a category of the site's own, such as its town.
            is_varied = min(len(cells.counts), len(column.categories)) > 1
            if has_enough_rows and is_varied and not set(cells.keys) & set(column.categories):
                raise InputError(
                    f"{about} has {listed([*cells.counts.index])}, and none of the federation's categories: "
                    f"{listed(column.categories)}. Spell them alike, or empty the cells if none applies."
                )
        elif isinstance(column, NumberColumn) and not cells.missing.all():
            distance = abs(np.nanmedian(_scaled(table, cells, column)[cells.codes]))
            doubt = f"{about} lies far from the federation's, which is near {column.mean:.3g}."
            if has_enough_rows and distance > FAR_OFF:
                raise InputError(f"{doubt} Convert it to that unit, or empty the cells.")
            if distance > UNUSUAL:
                logger.warning("%s Is the unit the same?", doubt)
    return features


def read_table(path: str | Path, encoding: str | Path) -> Tensor:
    """Read the CSV or TSV file at `path` as a federation's model takes it: float32 rows, in the file's order.

    `encoding` is the `encoding.json` of a run folder or a kit. The file needs no labels.
    """
    return read_features(Path(path), Encoding.read(Path(encoding)))


def read_features(path: Path, encoding: Encoding) -> Tensor:
    """Read a table's file, and encode it as a site does."""
    return encode_at_site(read_cells(path, column_names(path, encoding)), encoding)


def column_names(path: Path, encoding: Encoding) -> list[str]:
    """The names of the encoding's columns. Raises InputError, naming `path`, if it has none."""
    if not encoding.columns:
        raise InputError(
            f"{path} is a table, and the federation has no columns to read it by. For those, its server "
            "needs a table as data.path, and data.label."
        )
    return [column.name for column in encoding.columns]
