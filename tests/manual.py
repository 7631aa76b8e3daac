"""The project's Markdown pages, and the scripts that they show."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """The language and the text of each fenced block."""
    return FENCED.findall(read(page))


def run_script(script, *arguments):
    """As `python script` does, in this process. Its neighbours hide the test folders of the same names."""
    neighbours = [module.stem for module in script.parent.glob("*.py")]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(script.parent)
        patch.setattr(sys, "argv", [script.name, *map(str, arguments)])
        for name in neighbours:
            patch.delitem(sys.modules, name, raising=False)
        try:
            runpy.run_path(str(script), run_name="__main__")
        finally:
            for name in neighbours:
                sys.modules.pop(name, None)
