"""How `init` shows a table's columns, and writes them into the configuration."""

from dataclasses import dataclass, replace
from typing import Self

from fedwitness.data.survey import CHOSEN, Reading
from fedwitness.data.table_sources import survey_tables
from fedwitness.encoding import folded
from fedwitness.errors import InputError
from fedwitness.settings.task import ColumnSetting, DataSettings

MOST_NUMBERS = 200  # columns of numbers that are named one by one: a gene panel has thousands


@dataclass
class ColumnChoices:
    """How each of a table's columns is to be read."""

    label: Reading
    readings: list[Reading]

    @classmethod
    def of(cls, settings: DataSettings) -> Self:
        labelled, _, readings = survey_tables(settings)
        table, y, names = labelled[0]
        name = table.columns[folded(settings.label or "")].name
        classes = names or tuple(map(str, sorted(set(y.tolist()))))
        return cls(Reading(name, "category", "the label", classes), readings)

    @property
    def unclear(self) -> list[Reading]:
        return [each for each in self.readings if each.kind == "unclear"]

    def settle(self, reading: Reading, kind: str) -> None:
        """Take the operator's word for an unclear column. A category keeps to the values that were shown."""
        if kind == "category" and not reading.values:
            raise InputError(f"No value of {reading.name!r} recurs, so it has no categories.")
        why = reading.why if kind == "ignore" else CHOSEN
        at = [each.name for each in self.readings].index(reading.name)
        self.readings[at] = replace(reading, kind=kind, why=why)  # type: ignore[arg-type]

    @property
    def settings(self) -> dict[str, ColumnSetting]:
        """The table [data.columns]. A column that is still unclear is left out."""
        return {each.name: _setting(each) for each in self._named}

    @property
    def notes(self) -> dict[str, str]:
        return {each.name: each.why for each in self._named if each.why}

    @property
    def rows(self) -> list[list[str]]:
        """For each column: its name, its kind, and the values that sites get or why it is left out."""
        rows = [
            [each.name, "label" if each is self.label else "category", ", ".join(each.values)]
            if each.kind == "category"
            else [each.name, str(_setting(each)), each.why]
            for each in self._named
        ]
        unnamed = len(self.readings) + 1 - len(rows)
        return rows + [[f"{unnamed:,} others", "number", ""]] * bool(unnamed)

    @property
    def _named(self) -> list[Reading]:
        numbers = [each for each in self.readings if each.kind == "number" and not each.why]
        hidden = set(numbers) if len(numbers) > MOST_NUMBERS else set()
        return [self.label, *(each for each in self.readings if each not in hidden)]


def _setting(reading: Reading) -> ColumnSetting:
    if reading.kind == "category":
        return list(reading.values)
    return "ignore" if reading.kind == "unclear" else reading.kind
