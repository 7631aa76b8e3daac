"""`scripts/test quick` runs the files in quick.txt. The list must keep up with the packages."""

import pkgutil

from manual import ROOT, read

import fedwitness

LISTED = read("tests/quick.txt").split()
PACKAGES = [each.name for each in pkgutil.iter_modules(fedwitness.__path__) if each.ispkg]
TESTED_IN = {"wrappers": "tests/server/test_wrap"}  # the rest have a folder of their own name


def test_every_listed_file_exists():
    assert [file for file in LISTED if not (ROOT / file).is_file()] == []


def test_every_package_has_a_listed_file():
    places = [TESTED_IN.get(package, f"tests/{package}/") for package in PACKAGES]
    assert [place for place in places if not any(file.startswith(place) for file in LISTED)] == []
