"""From a table's columns to features and labels, in a way that every site can repeat."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedwitness.data.labels import number_classes
from fedwitness.data.tables import Cells, Table, read_cells
from fedwitness.encoding import Encoding, NumberColumn, TextColumn, folded, listed, tidied
from fedwitness.errors import InputError

# A category is a feature, and its text goes to every site. Rare ones teach nothing, and may name a person.
MOST_CATEGORIES, FEWEST_ROWS = 100, 3
FEW_VALUES = 12  # so few, as in "0", "1", "2", "3+", lose nothing as categories
FAR_OFF = 10  # standard deviations: a median that far from the federation's mean is in another unit
DIGITS = 6  # of a mean or scale, so that the order of summing does not change the encoding
IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|index|unnamed: 0))$|[a-z]I[dD]$")

Sample = Sequence[tuple[Table, np.ndarray]]  # some rows of each table

logger = logging.getLogger(__name__)


def labels_of(table: Table, label: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's class, and the classes' names unless they are numbers."""
    cells = table.columns[folded(label)]
    if np.isfinite(numbers := table.numbers(cells)).all():
        return number_classes(numbers[cells.codes], f"The column {cells.name!r} of {table.path}")
    spelt = {folded(text): tidied(text) for text in sorted(cells.texts, reverse=True)}
    number_of = {name: number for number, name in enumerate(sorted(spelt))}
    y = np.array([number_of[folded(text)] for text in cells.texts])[cells.codes]
    return y, tuple(spelt[name] for name in number_of)


def fit_columns(sample: Sample, label: str, ignore: Sequence[str], text: Sequence[str]) -> Encoding:
    first = sample[0][0]
    if unknown := [name for name in (*ignore, *text) if folded(name) not in first.columns]:
        raise InputError(f"{first.path} has no column {listed(unknown)}.")
    wanted = sorted(first.columns.keys() - {folded(label), *map(folded, ignore)})
    for table, _ in sample:
        _require(table, [first.columns[name].name for name in wanted])
    fitted = {name: _fit(sample, name, name in map(folded, text)) for name in wanted}
    useless = [first.columns[name].name for name, column in fitted.items() if column is None]
    if useless:
        logger.warning(
            "%s: left out as identifiers, or for lack of values that recur: %s.", first.path, listed(useless)
        )
    if len(useless) == len(fitted):
        raise InputError(f"{first.path} has no column to learn {label!r} from.")
    return Encoding(label=label, columns=tuple(filter(None, fitted.values())), ignored=(*ignore, *useless))


def _fit(sample: Sample, name: str, is_text: bool) -> NumberColumn | TextColumn | None:
    counts, numbers = Counter[str](), []
    for table, rows in sample:
        cells = table.columns[name]
        present = cells.codes[rows][~cells.missing[cells.codes[rows]]]
        for code, count in zip(*np.unique(present, return_counts=True), strict=True):
            counts[folded(cells.texts[code])] += int(count)
        numbers.append(np.full(len(present), np.nan) if is_text else table.numbers(cells)[present])
    values = np.concatenate(numbers)
    if not len(values) or (IDENTIFIER.search(cells.name) and len(counts) == len(values)):
        return None
    # A stray text among many numbers is reported when the column is encoded.
    is_number = np.isfinite(values)
    if is_number.all() or (is_number.mean() > 0.5 and len(counts) > FEW_VALUES):
        values = values[is_number]
        scale = _rounded(values.std() if values.min() < values.max() else abs(values[0])) or 1
        # The mean is rounded beside the scale: a time stamp's is large, and its spread small.
        return NumberColumn(name=cells.name, mean=round(values.mean() / scale, DIGITS) * scale, scale=scale)
    common = sorted(counts, key=lambda text: (-counts[text], text))[:MOST_CATEGORIES]
    categories = sorted(text for text in common if counts[text] >= FEWEST_ROWS)
    return TextColumn(name=cells.name, categories=tuple(categories)) if categories else None


def _rounded(value: float) -> float:
    return float(f"{value:.{DIGITS}g}")


def encode(table: Table, encoding: Encoding) -> Tensor:
    used = [column.name for column in encoding.columns]
    _require(table, used)
    known = set(map(folded, (*used, *encoding.ignored, encoding.label or "")))
    if extra := [cells.name for name, cells in table.columns.items() if name not in known]:
        logger.warning("%s: the federation does not use the columns %s.", table.path, listed(extra))
    features = []
    for column in encoding.columns:
        cells = table.columns[folded(column.name)]
        if isinstance(column, NumberColumn):
            features.append(_of_numbers(table, cells, column))
        else:
            features.append(_of_texts(table, cells, column))
    return torch.from_numpy(np.concatenate(features, axis=1))


def _require(table: Table, names: Sequence[str]) -> None:
    if absent := [name for name in names if folded(name) not in table.columns]:
        raise InputError(
            f"{table.path} has no column {listed(absent)}. If its values are unknown, add it with empty "
            "cells."
        )


def _of_numbers(table: Table, cells: Cells, column: NumberColumn) -> np.ndarray:
    scaled = ((table.numbers(cells) - column.mean) / column.scale)[cells.codes]
    missing = cells.missing[cells.codes]
    if (stray := ~missing & ~(np.abs(scaled) < np.finfo(np.float32).max)).any():
        raise InputError(
            f"{table.place_of(cells, stray)}, which holds numbers. Correct the cell or empty it. If the "
            "column is not one of numbers, the configuration can name it in data.text_columns or data.ignore."
        )
    if not missing.all() and abs(np.median(scaled[~missing])) > FAR_OFF:
        logger.warning(
            "%s: the values of %r lie far from the federation's, which are near %.3g. Is the unit the same?",
            *(table.path, cells.name, column.mean),
        )
    return np.stack([np.where(missing, 0, scaled), missing], axis=1).astype(np.float32)


def _of_texts(table: Table, cells: Cells, column: TextColumn) -> np.ndarray:
    other, place_of = len(column.categories), {text: at for at, text in enumerate(column.categories)}
    places = np.where(cells.missing, other + 1, [place_of.get(folded(text), other) for text in cells.texts])
    if count := int((places[cells.codes] == other).sum()):
        texts = [text for text, place in zip(cells.texts, places, strict=True) if place == other]
        logger.warning(
            "%s: in %d rows, %r has a rare or unknown value, and all those count as one: %s.",
            *(table.path, count, cells.name, listed(texts)),
        )
    return np.eye(other + 2, dtype=np.float32)[places[cells.codes]]


def read_table(path: str | Path, encoding: str | Path) -> Tensor:
    """The rows of a CSV or TSV file as a federation's model takes them: float32, in the file's order.

    `encoding` is the `encoding.json` of a run folder or a kit. The file needs no labels.
    """
    return read_features(Path(path), Encoding.read(Path(encoding)))


def read_features(path: Path, encoding: Encoding) -> Tensor:
    return encode(read_cells(path, column_names(path, encoding), None), encoding)


def column_names(path: Path, encoding: Encoding) -> list[str]:
    if not encoding.columns:
        raise InputError(
            f"{path} is a table, and the federation has no columns to read it by. For those, its server "
            "needs a table as data.path, and data.label."
        )
    return [column.name for column in encoding.columns]
