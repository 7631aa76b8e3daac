"""Generates the tables between the markers of the README and the docs."""

import re
from functools import partial
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness_benchmarks.results import Result, recorded
from fedwitness_benchmarks.views import FILE, View, read_views

# A marker has a line to itself, so that prose can quote one.
START = re.compile(r"(?m)^<!-- *table\b")
BLOCK = re.compile(r"(?ms)^<!-- table: ([\w-]+)/([\w-]+) -->\n(?:(?!^<!-- ).)*^<!-- end -->$")


def outdated_pages() -> dict[Path, str]:
    """The right text of each page whose tables differ from the results."""
    views, outdated = read_views(), {}
    for page in sorted([*Path().glob("*.md"), *Path("docs").rglob("*.md")]):
        text = page.read_text(encoding="utf-8")
        right, blocks = BLOCK.subn(partial(_block, page, views), text)
        if blocks != len(START.findall(text)):
            raise InputError(f"{page}: a table needs `<!-- table: SCENARIO/NAME -->` and `<!-- end -->`.")
        if right != text:
            outdated[page] = right
    return outdated


def _block(page: Path, views: dict[str, dict[str, View]], marked: re.Match[str]) -> str:
    scenario, name = marked.groups()
    view = views.get(scenario, {}).get(name, View())
    table = view.table or name
    try:
        if (result := recorded(scenario)) is None:
            raise InputError(f"there is no result. Run: fedwitness bench {scenario} --record")
        if table not in result.tables:
            raise InputError(f"{table} is no view in {FILE}, nor a table: {', '.join(result.tables)}.")
        header, *rows = view.cells(result.tables[table])
    except InputError as error:
        raise InputError(f"{page}: {scenario}/{name}: {error}") from None
    lines = map(_line, [header, ["---"] * len(header), *rows])
    parts = [f"<!-- table: {scenario}/{name} -->", "\n".join(lines), _caption(result, name), "<!-- end -->"]
    return "\n\n".join(parts)


def _line(cells: list[str]) -> str:
    escaped = (cell.replace("|", r"\|").replace("\n", " ") for cell in cells)
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in escaped)


def _caption(result: Result, table: str) -> str:
    origins = result.origins(table)
    machines = "; ".join(dict.fromkeys(each.hardware for each in origins))
    commits = dict.fromkeys(
        f"{each.commit[:7]}{' with changes' * each.dirty}" if each.commit else "unknown" for each in origins
    )
    copied = bool(result.transcribed) and not any(each.tables for each in origins)
    age = f"commit{'s' * (len(commits) > 1)} {', '.join(commits)}{' or earlier' * copied}"
    return f"*`{result.command}`; {machines}; {age}.*"
