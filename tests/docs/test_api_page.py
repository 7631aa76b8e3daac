"""docs/reference/api.md gives every public name with its real signature, and explains each parameter."""

import inspect
import re
from operator import attrgetter

import pytest
from manual import FENCED, PAGES, read

import fedwitness

SECTIONS = dict(re.findall(r"(?ms)^### `([\w.]+)`\n(.*?)(?=^#|\Z)", read("docs/reference/api.md")))
NEVER_CALLED = {"Verdict", "FedwitnessError", "InputError", "EvidenceError"}


def parameters(name):
    found = attrgetter(name)(fedwitness)
    if isinstance(found, type) and issubclass(found, Exception):
        return []
    return [each for each in inspect.signature(found).parameters.values() if each.name != "self"]


def test_the_page_covers_exactly_the_public_names():
    assert {name.partition(".")[0] for name in SECTIONS} == set(fedwitness.__all__)
    assert [getattr(fedwitness, name).__name__ for name in fedwitness.__all__] == fedwitness.__all__


@pytest.mark.parametrize("name", sorted(SECTIONS.keys() - NEVER_CALLED))
def test_the_signature_is_the_real_one(name):
    real = inspect.Signature([each.replace(annotation=each.empty) for each in parameters(name)])
    printed = " ".join(FENCED.search(SECTIONS[name])[2].split())
    assert printed == name + re.sub(r"<function .*? at \w+>", "...", str(real))


@pytest.mark.parametrize("name", SECTIONS)
def test_every_parameter_is_explained_and_no_other(name):
    text, real = FENCED.sub("", SECTIONS[name]), {each.name for each in parameters(name)}
    first_column = " ".join(re.findall(r"(?m)^\|([^|]*)\|", text))
    assert set(re.findall(r"`(\w+)`", first_column)) <= real <= set(re.findall(r"`(\w+)`", text))


def test_the_docs_import_only_public_names():
    imports = re.findall(r"(?m)^from (fedwitness\S*) import ([\w, ]*\w)", "".join(map(read, PAGES)))
    assert {module for module, _ in imports} == {"fedwitness"}
    assert {name for _, names in imports for name in names.split(", ")} <= set(fedwitness.__all__)
