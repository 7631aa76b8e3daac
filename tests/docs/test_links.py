"""The links that start or end outside docs/. The site's strict build checks those within it."""

import re
from collections import Counter

import pytest
from manual import FENCED, PAGES, ROOT, read
from mkdocs_hooks import filled, without_outside_links

DOCS = ROOT / "docs"


def prose(page):
    return FENCED.sub("", filled(read(page)))


def anchors(page):
    """As GitHub makes them from the headings: a repeated one gets -1, -2 and so on."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path if path else page).resolve()
    if page.is_relative_to(DOCS) and target.is_relative_to(DOCS):
        return False
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_outside_the_site_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if is_broken(page, link)] == []


def test_the_nav_holds_every_page():
    listed = re.findall(r"(?m)\S+\.md$", read("mkdocs.yml").partition("\nnav:")[2])
    assert sorted(listed) == sorted(page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md"))


def test_the_site_names_the_files_that_it_does_not_hold():
    kept = "[in](../tutorial.md) [lost](../../lost.md) `[code](../../LICENSE)`"
    text = f"[`configs/`](../../configs) [The `log`](../../CHANGELOG.md#top) {kept}"
    assert without_outside_links(text, DOCS / "how-to") == f"`configs` The `log` (`CHANGELOG.md`) {kept}"
