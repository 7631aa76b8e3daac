"""How a result's table is shown in the docs: which rows and columns, and in what form."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from fedwitness.errors import InputError
from fedwitness_benchmarks.results import Table, in_checkout

FILE = Path("benchmarks/views.toml")
FIELD = re.compile(r"\{([^{}|]+)(?:\|([^{}]*))?\}")  # {column} or {column|format}

Record = dict[str, Any]
Value = str | int | float


class Column(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cell: str  # text with fields
    where: dict[str, Value | list[Value]] = {}  # picks this column's figures among rows that are merged
    empty: str = ""  # shown where the cell's first field is null
    scale: float = 1

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"cell": given} if isinstance(given, str) else given


class View(BaseModel):
    model_config = ConfigDict(extra="forbid")

    table: str | None = None
    rows: dict[str, list[Value] | dict[str, str]] = {}  # the values to keep, in order, or their labels
    columns: dict[str, Column] = {}

    def cells(self, table: Table) -> list[list[str]]:
        """The header and the rows, as text."""
        columns = self.columns or {name: Column(cell=f"{{{name}}}") for name in table.columns}
        used = [*self.rows]
        for column in columns.values():
            used += [*column.where, *(name for name, _ in FIELD.findall(column.cell))]
        if lacking := [name for name in used if name not in table.columns]:
            raise InputError(f"there is no column {lacking[0]!r}, only {', '.join(table.columns)}.")
        if not (lines := self._lines(table.records())):
            raise InputError("the view leaves no row.")
        return [list(columns), *([self._cell(each, line) for each in columns.values()] for line in lines)]

    def _lines(self, records: list[Record]) -> list[list[Record]]:
        """The records of each row shown. If a column has `where`, those that agree on `rows` share one."""
        orders = {name: [_key(value) for value in values] for name, values in self.rows.items()}
        merging = any(column.where for column in self.columns.values())
        lines: dict[tuple[int, ...], list[Record]] = {}
        for at, record in enumerate(records):
            if all(_key(record[name]) in order for name, order in orders.items()):
                place = (order.index(_key(record[name])) for name, order in orders.items())
                lines.setdefault((*place, 0 if merging else at), []).append(record)
        return [lines[place] for place in sorted(lines)]

    def _cell(self, column: Column, line: list[Record]) -> str:
        for name, wanted in column.where.items():
            keys = [_key(each) for each in (wanted if isinstance(wanted, list) else [wanted])]
            line = [record for record in line if _key(record[name]) in keys]
        texts = {self._filled(column, record) for record in line}
        if len(texts) > 1:
            raise InputError(f"several rows give different figures for {column.cell}. Narrow the view.")
        return texts.pop() if texts else ""

    def _filled(self, column: Column, record: Record) -> str:
        def shown(field: re.Match[str]) -> str:
            value, labels = record[field[1]], self.rows.get(field[1])
            return labels[_key(value)] if isinstance(labels, dict) else text_of(value, field[2], column.scale)

        first = FIELD.search(column.cell)
        return column.empty if first and record[first[1]] is None else FIELD.sub(shown, column.cell)


def read_views() -> dict[str, dict[str, View]]:
    """The checkout's views, by scenario and name."""
    try:
        document = tomllib.loads(in_checkout(FILE).read_text(encoding="utf-8"))
        return TypeAdapter(dict[str, dict[str, View]]).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{FILE}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except ValueError as error:
        raise InputError(f"{FILE} is not TOML: {error}.") from None


def text_of(value: Any, form: str | None = None, scale: float = 1) -> str:
    """A value as the docs write it. `form` is a format of Python's, and applies only to numbers."""
    if value is None:
        return "n/a"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return re.sub(r"^(\d+)/(\d+)$", r"\1 of \2", str(value))
    number = value * scale
    try:
        text = format(number, form or (",.0f" if abs(number) >= 1000 else ".4g"))
    except ValueError:
        raise InputError(f"{form!r} is not a format for numbers.") from None
    if "e+" in text and not (form or "").endswith("e"):  # few significant digits of a large number
        text = f"{float(text):,.0f}"
    is_zero = re.fullmatch(r"[-+][0.]+%?", text)
    return text[1:] if is_zero else text.replace("-", "\N{MINUS SIGN}")


def _key(value: Any) -> str:
    """A value as `rows` and `where` name it, so that 1 and 1.0 are the same."""
    return f"{value:g}" if isinstance(value, float) else str(value)
