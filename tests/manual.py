"""The project's Markdown pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """The language and the text of each fenced block."""
    return FENCED.findall(read(page))
