"""What each column of a table holds, and whether its values may go to the sites."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from fedwitness.data.cells import Cells
from fedwitness.data.tables import Table
from fedwitness.encoding import folded, listed, tidied
from fedwitness.errors import InputError
from fedwitness.settings.task import ColumnSetting, DataSettings

# A category is a feature, and its text goes to every site. Rare ones teach nothing, and may name a person.
MOST_CATEGORIES, FEWEST_ROWS = 100, 3
# Plain categories are few, and each has many rows. Twelve admits the months.
FEW_VALUES, ROWS_A_VALUE = 12, 10
# These match the words of a column's name. They can only keep values back, or cause a question.
_ID = re.compile(r"\b(id|uuid|guid|identifier|mrn|ssn)$|^(index|unnamed 0)$")
_PERSON = re.compile(
    r"name$|\b(patient|subject|participant|person|customer|client|user|member|employee|doctor|physician"
    r"|account|record)( (no|nr|num|number|code))?$"
)
# A numbered label such as P017, an e-mail address, or a name such as Ann Lee or LEE, Ann.
_PERSONAL_VALUE = re.compile(r".*[^\W\d][ #_-]?\d{2,}|.+@.+|[^\W\da-z][\w'.-]*(,? [^\W\da-z][\w'.-]*){1,3}")

CHOSEN = "as you chose"

Kind = Literal["number", "date", "category", "ignore", "unclear"]


@dataclass(frozen=True)
class Reading:
    """How a column is read. An unclear one has the `values` that would leave if it were a category."""

    name: str
    kind: Kind
    why: str = ""  # it holds no value of the table
    values: tuple[str, ...] = ()


def survey(tables: Sequence[Table], rows: int, settings: DataSettings) -> list[Reading]:
    """A reading for each column but the label. `tables` may be a sample, of `rows` rows in all."""
    first, given = tables[0], settings.given_columns
    if unknown := [name for name in given if name not in first.columns]:
        raise InputError(f"The configuration names the column {listed(unknown)}, which {first.path} lacks.")
    readings = []
    for key, column in first.columns.items():
        if key == folded(settings.label or ""):
            continue
        if given.get(key) == "ignore":
            readings.append(Reading(column.name, "ignore"))
            continue
        for table in tables:
            table.require([column.name])
        cells = Cells.joined([table.columns[key] for table in tables])
        readings.append(_as_given(cells, given[key]) if key in given else _observed(cells, rows))
    return readings


def _as_given(cells: Cells, setting: ColumnSetting) -> Reading:
    if isinstance(setting, list):
        return Reading(cells.name, "category", values=tuple(sorted(set(map(folded, setting)))))
    if setting == "category" and not _recurring(cells):
        return Reading(cells.name, "ignore", f"no value occurs {FEWEST_ROWS} times")
    return Reading(cells.name, setting, CHOSEN, _recurring(cells) if setting == "category" else ())


def _observed(cells: Cells, rows: int) -> Reading:
    present, distinct = int(cells.counts.sum()), len(cells.counts)
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", cells.name).lower()))
    if present < FEWEST_ROWS:  # their mean would give them away
        return Reading(cells.name, "ignore", f"it has fewer than {FEWEST_ROWS} values")
    numbers, units = next(iter(cells.quantities.values()))
    found = numbers[cells.codes][~cells.missing[cells.codes]]
    is_measured = np.isfinite(found).all() and (found % 1 != 0).any()
    if not is_measured and _ID.search(words) and (distinct > FEW_VALUES or distinct == present):
        return Reading(cells.name, "ignore", "it is an identifier")
    if _counts_rows(found, rows):
        return Reading(cells.name, "ignore", "it numbers the rows")
    is_personal = not is_measured and distinct > 1 and bool(_ID.search(words) or _PERSON.search(words))

    # Where most of many values are numbers or dates, a stray text is refused when the column is encoded.
    parsed = cells.rows_with(numbers)
    is_uniform = parsed == present and len(set(units[~cells.missing])) == 1
    is_number = is_uniform or (parsed > present / 2 and distinct > FEW_VALUES)
    if is_number and not is_personal:
        return Reading(cells.name, "number")
    if not is_number and cells.rows_with(cells.days[0]) + cells.rows_with(cells.short_dates) > present / 2:
        return Reading(cells.name, "date")

    values = _recurring(cells)
    covered = int(cells.counts[list(values)].sum())
    if covered < present / 10 and _share(cells, re.compile(r".*[^\W\d_]{2}.*")) > 0.5:
        return Reading(cells.name, "ignore", "its texts hardly ever recur")
    if is_personal or _share(cells, _PERSONAL_VALUE) > 0.5:
        why = "its values may identify people"
    elif len(values) > FEW_VALUES or covered < 0.9 * present or rows < ROWS_A_VALUE * len(values):
        why = f"its {distinct:,} different values are too many to be plainly categories"
    else:
        return Reading(cells.name, "category", values=values)
    return Reading(cells.name, "unclear", why, values)


def _recurring(cells: Cells) -> tuple[str, ...]:
    common = cells.counts[:MOST_CATEGORIES]
    return tuple(sorted(common.index[common >= FEWEST_ROWS]))


def _counts_rows(values: np.ndarray, rows: int) -> bool:
    """Whether whole numbers rise from row to row, and by little more than one on average."""
    if len(values) < ROWS_A_VALUE or not np.isfinite(values).all() or (values % 1).any():
        return False
    return bool((np.diff(values) > 0).all() and values[-1] - values[0] < 2 * rows)


def _share(cells: Cells, pattern: re.Pattern[str]) -> float:
    """The share of a column's different texts that match."""
    return pd.Series(
        [bool(pattern.fullmatch(tidied(text)[:100])) for text in cells.texts[~cells.missing]]
    ).mean()
