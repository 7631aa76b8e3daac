"""Every setting can be looked up in docs/reference/configuration.md, once it is filled in."""

import tomllib

import pytest
from manual import blocks, read
from mkdocs_hooks import filled, meanings, tables

from fedwitness.settings import parse_settings

PAGE = "docs/reference/configuration.md"


@pytest.mark.parametrize("table", [None, *tables()])
def test_every_key_has_a_row_with_its_meaning(table):
    heading = f"`[{table}]`" if table else "Keys at the top"
    section = filled(read(PAGE)).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    assert [key for key, meaning in meanings(table).items() if not meaning] == []
    assert [key for key in meanings(table) if f"\n| `{key}` |" not in section] == []


@pytest.mark.parametrize(
    "row",
    [
        "| `rounds` | integer ≥ 1 and ≤ 100,000 | `10` |",
        '| `update_clip` | number > 0, `"auto"`, `"off"` | `"auto"` |',
        "| `per_round` | integer > 0 |  |",
        "| `path` | path | required |",
    ],
)
def test_a_row_gives_the_values_and_the_default(row):
    assert row in filled(read(PAGE))


def test_the_example_is_valid():
    assert parse_settings(tomllib.loads(dict(blocks(PAGE))["toml"])).clients.count == 6
