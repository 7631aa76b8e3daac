"""Every setting can be looked up from docs/reference/configuration.md."""

import re
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from fedwitness.settings import Settings, parse_settings
from fedwitness.settings.section import Section

DOCS = Path(__file__).parents[2] / "docs"
INDEX = (DOCS / "configuration.md").read_text(encoding="utf-8")


def keys_listed(page):
    """What the first column of the page's tables names."""
    return set(re.findall(r"`([\w.]+)`", " ".join(re.findall(r"(?m)^\|([^|]*)\|", page))))


@pytest.mark.parametrize("name", Settings.model_fields)
def test_every_key_has_a_row(name):
    annotation = Settings.model_fields[name].annotation
    tables = [
        k for k in (annotation, *get_args(annotation)) if isinstance(k, type) and issubclass(k, Section)
    ]
    if not tables:
        assert name in keys_listed(INDEX)
        return
    link = re.search(rf"(?m)^\| `\[{name}\]` \|.*\]\(([\w-]+\.md)", INDEX)
    assert link, f"docs/reference/configuration.md has no row for [{name}]"
    listed = {
        key.removeprefix(f"{name}.") for key in keys_listed((DOCS / link[1]).read_text(encoding="utf-8"))
    }
    assert not tables[0].model_fields.keys() - listed, f"docs/{link[1]} has no row for these"


def test_the_example_is_valid():
    assert parse_settings(tomllib.loads(re.search(r"(?s)```toml\n(.*?)```", INDEX)[1])).clients.count == 6
