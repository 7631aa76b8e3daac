"""Labelled tables as examples: the server's, which fix the encoding, and a site's, which follow it."""

from pathlib import Path
from typing import NamedTuple

import torch

from fedwitness.data.columns import column_names, encode, encode_at_site, fit_columns
from fedwitness.data.dataset import Examples
from fedwitness.data.labels import split_rows
from fedwitness.data.survey import Reading, survey
from fedwitness.data.table_labels import Labelled, find_labels, match_labels
from fedwitness.data.tables import Table, read_cells
from fedwitness.encoding import Encoding, folded
from fedwitness.settings.task import DataSettings


class Surveyed(NamedTuple):
    """The server's tables, and how their columns would be read."""

    labelled: list[Labelled]
    sample: list[Table]  # the rows that may shape the encoding
    readings: list[Reading]


def survey_tables(settings: DataSettings) -> Surveyed:
    """The classes of the tables that the settings name, and how each other column would be read."""
    label = settings.label or ""
    tables = [read_cells(path, [label], label) for path in settings.paths]
    # The first table has all classes, and another domain may have few rows of one.
    labelled = [find_labels(tables[0], label, settings.given_columns.get(folded(label)))]
    labelled += [match_labels(table, label, labelled[0].names) for table in tables[1:]]
    sample = [
        table.at(split_rows(torch.from_numpy(y), 0, str(table.path))[1].numpy())
        if settings.encode_from == "test"
        else table
        for table, y, _ in labelled
    ]
    return Surveyed(labelled, sample, survey(sample, sum(len(each.y) for each in labelled), settings))


def read_tables(
    settings: DataSettings, started: Encoding | None
) -> tuple[list[tuple[str, Examples]], Encoding]:
    """Each table's name and examples, and their encoding, which is fitted unless a run `started` with one."""
    label = settings.label or ""
    if started and started.columns:
        tables = [read_cells(path, [label], label) for path in settings.paths]
        labelled, encoding = [match_labels(table, label, started.classes) for table in tables], started
    else:
        labelled, sample, readings = survey_tables(settings)
        encoding = fit_columns(sample, readings, label)
    found = [
        (str(table.path), Examples(encode(table, encoding), y, 0, names)) for table, y, names in labelled
    ]
    return found, encoding


def read_at_site(path: Path, encoding: Encoding) -> Examples:
    """A site's table as examples, in the federation's encoding and classes."""
    table = read_cells(path, column_names(path, encoding), encoding.label)
    table, y, names = match_labels(table, encoding.label or "", encoding.classes)
    return Examples(encode_at_site(table, encoding), y, 0, names)
