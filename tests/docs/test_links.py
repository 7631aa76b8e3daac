"""Every relative link in the Markdown pages leads to a file, and to a heading in it."""

import re
from collections import Counter

import pytest
from manual import FENCED, PAGES, read


def prose(page):
    return FENCED.sub("", read(page))


def anchors(page):
    """As GitHub makes them from the headings: a repeated one gets -1, -2 and so on."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_links_every_page():
    linked = set(re.findall(r"([\w-]+\.md)[#)]", read("README.md")))
    assert {page.name for page in PAGES} - linked == {"README.md"}
