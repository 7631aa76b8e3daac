"""Finds the results that are older than the code that they measure."""

import ast
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

import grimp

from fedwitness import _HOMES
from fedwitness_benchmarks.checkout import SOURCES, git
from fedwitness_benchmarks.results import Origin, Result
from fedwitness_benchmarks.scenarios import module_of

# What a module starts in other processes, which no import shows.
STARTS = {
    "fedwitness_benchmarks.lab": [
        "fedwitness.cli.commands.server",
        "fedwitness.cli.commands.client",
        "fedwitness_benchmarks.stateful_app",
    ],
    "fedwitness_benchmarks.scenarios.speed": [
        "fedwitness.cli.commands.status",
        "fedwitness.cli.commands.ledger",
    ],
    "fedwitness_benchmarks.scenarios.deploy_speed": ["fedwitness_benchmarks.plain_flower"],
}
# These find scenarios and store figures, and have no part in making them.
BOOKKEEPING = [f"fedwitness_benchmarks.{name}" for name in ("harness", "scenarios", "settings_log")]
SAMPLE_DATA = "src/fedwitness/data/sample/fashion-mnist-sample.npz"
FILES_NAMED = 2  # as many as fit on a line


def reason_to_rerun(result: Result | None) -> str | None:
    """Why a scenario must be measured again, or None if its result is of the working folder's code."""
    if result is None:
        return "no result"
    files = files_of(result.scenario)
    origins = sorted(result.measurements, key=lambda each: each.date or "")
    return next(filter(None, (_reason(origin, files) for origin in origins)), None)


def files_of(scenario: str) -> set[str]:
    """The files of the modules that a scenario imports or starts, directly or not."""
    graph, modules = _graph(), set[str]()
    waiting = {module_of(scenario)}
    while waiting:
        modules.add(module := waiting.pop())
        needs = {*graph.find_modules_directly_imported_by(module), *STARTS.get(module, ())}
        for found in graph.get_import_details(importer=module, imported="fedwitness"):
            # The public names load their modules only when they are asked for.
            needs |= {f"fedwitness.{home}" for name, home in _HOMES.items() if name in found["line_contents"]}
        waiting |= (needs | {module.rpartition(".")[0]}) - {"", *modules, *BOOKKEEPING}
    stems = (f"{SOURCES[module.partition('.')[0]]}/{module.replace('.', '/')}" for module in modules)
    files = {f"{stem}/__init__.py" if Path(stem).is_dir() else f"{stem}.py" for stem in stems}
    return files | ({SAMPLE_DATA} if "fedwitness.data" in modules else set())


@cache
def _graph() -> grimp.ImportGraph:
    return grimp.build_graph(*SOURCES, exclude_type_checking_imports=True, cache_dir=None)


def _reason(origin: Origin, files: set[str]) -> str | None:
    if origin.commit is None:
        return "unknown age: a measurement has no commit"
    short = origin.commit[:7]
    if origin.dirty:
        return f"unknown age: measured with uncommitted changes to {short}"
    listing = git("diff", "--name-status", "-M", "--end-of-options", origin.commit, "--", *SOURCES.values())
    if listing is None:
        return f"unknown age: this checkout's history lacks {short}"
    changed = list(islice(_changed(origin.commit, listing, files), FILES_NAMED + 1))
    more = " and more" if len(changed) > FILES_NAMED else ""
    return f"changed since {short}: {', '.join(changed[:FILES_NAMED])}{more}" if changed else None


def _changed(commit: str, listing: str, files: set[str]) -> Iterator[str]:
    """Those of `files` in a diff's listing that differ in more than place, comments and docstrings."""
    for line in reversed(listing.splitlines()):  # so that the product's files come first
        status, *paths = line.split("\t")
        before, after = paths[0], paths[-1]
        if after not in files:
            continue
        comparable = status[0] in "MR" and after.endswith(".py")
        old = git("show", f"{commit}:{before}") if comparable else None
        if old is None or _logic(old) != _logic(Path(after).read_text(encoding="utf-8")):
            yield after


def _logic(source: str) -> str:
    """A module's syntax tree without its docstrings, or its text if it does not parse."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return source
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [each for each in node.body if not _is_docstring(each)]
    return ast.dump(tree)


def _is_docstring(statement: ast.stmt) -> bool:
    """Whether it is a bare constant, as the docstring of a module, a definition or an attribute is."""
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
