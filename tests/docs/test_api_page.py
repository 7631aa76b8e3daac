"""docs/reference/api.md lists every public name, and each one's docstring explains its parameters."""

import inspect
import re
from operator import attrgetter

import griffe
import pytest
from manual import PAGES, ROOT, read
from mkdocs_hooks import API_HEADING

import fedwitness

NAMES = API_HEADING.findall(read("docs/reference/api.md"))


@pytest.fixture(scope="module")
def source():
    return griffe.load("fedwitness", search_paths=[ROOT / "src"])


def parameters(name):
    found = attrgetter(name)(fedwitness)
    if isinstance(found, type) and issubclass(found, Exception):
        return set()
    return inspect.signature(found).parameters.keys() - {"self"}


def test_the_page_covers_exactly_the_public_names():
    assert {name.partition(".")[0] for name in NAMES} == set(fedwitness.__all__)
    assert [getattr(fedwitness, name).__name__ for name in fedwitness.__all__] == fedwitness.__all__


@pytest.mark.parametrize("name", NAMES)
def test_every_parameter_is_explained_and_no_other(source, name):
    assert source[name].docstring
    text = source[name].docstring.value
    listed = set(re.findall(r"(?m)^    (\w+): \S", text))
    assert listed <= parameters(name) <= listed | set(re.findall(r"`(\w+)`", text))


def test_the_docs_import_only_public_names():
    imports = re.findall(r"(?m)^from (fedwitness\S*) import ([\w, ]*\w)", "".join(map(read, PAGES)))
    assert {module for module, _ in imports} == {"fedwitness"}
    assert {name for _, names in imports for name in names.split(", ")} <= set(fedwitness.__all__)
