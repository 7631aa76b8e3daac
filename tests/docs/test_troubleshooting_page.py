"""The messages and notes that the manual quotes, so that users can search for them, are in the source."""

import ast
import re

import pytest
from manual import ROOT, read


@pytest.fixture(scope="module")
def strings():
    """Every string in the source, as the parser joins those that span lines."""
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "src").rglob("*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return "\n".join(value for value in constants if isinstance(value, str))


@pytest.mark.parametrize("page", ["troubleshooting", "inconclusive"])
def test_the_first_column_quotes_the_source(page, strings):
    cells = re.findall(r"(?m)^\|([^|]*)\|", read(f"docs/how-to/{page}.md"))
    quoted = re.findall(r"`([^`]+)`", " ".join(cells))
    assert quoted
    assert [fragment for fragment in quoted if fragment not in strings] == []
