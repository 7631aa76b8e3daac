import re
from pathlib import Path

import pytest

import fedwitness

ROOT = Path(__file__).parent.parent
PAGES = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("name", fedwitness.__all__)
def test_a_public_name_loads_and_is_documented(name):
    assert getattr(fedwitness, name).__name__ == name
    assert re.search(rf"\b{name}\b", PAGES)


def test_the_docs_import_only_public_names():
    imports = re.findall(r"^from (fedwitness\S*) import (.+)$", PAGES, re.MULTILINE)
    assert {module for module, _ in imports} == {"fedwitness"}
    assert {name for _, names in imports for name in names.split(", ")} <= set(fedwitness.__all__)
