"""MkDocs hooks: fill in the references of settings, commands and the API, and name files outside docs/."""

import inspect
import json
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
import griffe
from mkdocs.structure.pages import Page
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedwitness import Sampling, Threat
from fedwitness.cli import build_command
from fedwitness.settings import Settings

ROOT = Path(__file__).parents[1]
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "text", Path: "path", Any: "any value"}
LIMITS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
API_HEADING = re.compile(r"(?m)^### `([\w.]+)`$")
INTERFACES = ("RuleRound", "AttackRound")  # their members are what a user writes against
DEFAULTS = {"Threat": Threat(), "Sampling": Sampling()}  # mkdocstrings sees no signature for these
# Code comes first, so that what looks like a link in it is left alone.
CODE_OR_LINK = re.compile(r"(?ms)^```.*?^```|`[^`\n]*`|\[(?P<text>[^]]+)\]\((?P<path>\.\./[^)#\s]*)[^)\s]*\)")


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Prepare one page for the site."""
    if page.file.src_uri == "reference/api.md":
        markdown = API_HEADING.sub(api_entry, markdown)
    return without_outside_links(filled(markdown), (ROOT / "docs" / page.file.src_uri).parent)


def filled(markdown: str) -> str:
    """Replace the markers `<!-- settings -->`, `<!-- settings: TABLE -->` and `<!-- commands -->`."""
    markdown = re.sub(r"<!-- settings(?:: (\w+))? -->", lambda found: settings_table(found[1]), markdown)
    return re.sub("<!-- commands -->", lambda _: "\n\n".join(map(command_section, commands())), markdown)


def api_entry(heading: re.Match[str]) -> str:
    """Hand a name to mkdocstrings, and keep the anchor that its heading has on GitHub."""
    name = heading[1]
    options = json.dumps(
        {"heading": name, "toc_label": name} | ({"members": None} if name in INTERFACES else {})
    )
    anchor = f'<a id="{name.lower().replace(".", "")}"></a>'
    defaults = f"\n\nThe defaults are `{DEFAULTS[name]!r}`." if name in DEFAULTS else ""
    return f"{anchor}\n\n::: fedwitness.{name}\n    options: {options}{defaults}"


def without_outside_links(markdown: str, folder: Path) -> str:
    """Turn each link that leaves docs/ into its text and the path, since the site holds no such file."""

    def named(found: re.Match[str]) -> str:
        target = Path(os.path.normpath(folder / (found["path"] or "")))
        if target.is_relative_to(ROOT / "docs") or not target.exists():  # MkDocs reports a missing one
            return found[0]
        path = target.relative_to(ROOT).as_posix()
        return f"`{path}`" if found["text"].strip("`/") == path else f"{found['text']} (`{path}`)"

    return CODE_OR_LINK.sub(named, markdown)


def table(*rows: tuple[str, ...]) -> str:
    """Write a Markdown table, whose first row is its head."""
    cells = [rows[0], ("---",) * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in row) + " |" for row in cells)


def tables() -> dict[str, type[BaseModel]]:
    """The configuration's tables, by name."""
    return {
        name: kind
        for name, field in Settings.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }


def meanings(name: str | None) -> dict[str, str]:
    """The docstring of each key of a table, or with None of each key at the top."""
    model = tables()[name] if name else Settings
    source = _package()[f"{model.__module__}.{model.__name__}".removeprefix("fedwitness.")]
    keys = [key for key in model.model_fields if name or key not in tables()]
    return {key: source[key].docstring.value if source[key].docstring else "" for key in keys}


def settings_table(name: str | None) -> str:
    """List the keys of a table, or with None those at the top."""
    fields = (tables()[name] if name else Settings).model_fields
    rows = [
        (f"`{key}`", _values(fields[key].rebuild_annotation()), _default(fields[key]), meaning)
        for key, meaning in meanings(name).items()
    ]
    return table(("Key", "Values", "Default", "Meaning"), *rows)


@cache
def _package() -> Any:
    """The source, since pydantic would have to parse it at every start to see attributes' docstrings."""
    return griffe.load("fedwitness", search_paths=[ROOT / "src"])


def _values(kind: Any, limits: tuple[Any, ...] = ()) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _values(parts[0], (*limits, *parts[1:]))
    if origin in (Union, UnionType):
        return ", ".join(_values(part, limits) for part in parts if part is not type(None))
    if origin is Literal:
        return ", ".join(f"`{json.dumps(part)}`" for part in parts)
    if origin in (list, tuple):
        return f"list ({_values(parts[0])})"
    if origin is dict:
        return f"table ({_values(parts[1])})"
    bounds = [
        f"{sign} {getattr(limit, name):,}"
        for name, sign in LIMITS.items()
        for limit in limits
        if hasattr(limit, name)
    ]
    return f"{TYPE_NAMES[kind]} {' and '.join(bounds)}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, [], {}) else f"`{json.dumps(value, default=str)}`"


def commands(parent: click.Context | None = None) -> Iterator[click.Context]:
    """A context for `fedwitness` itself, and for every command under it."""
    context = parent or click.Context(build_command(), info_name="fedwitness")
    yield context
    for name, command in sorted(getattr(context.command, "commands", {}).items()):
        yield from commands(click.Context(command, context, name))


def flags(context: click.Context) -> Iterator[tuple[str, str, str]]:
    """Each argument and flag of a command: how it is written, its help, and its default and range."""
    for flag in context.command.params:
        meaning = getattr(flag, "help", None) or ""
        written, line = flag.get_help_record(context) or ("", "")
        notes = line.removeprefix(meaning).strip().lstrip("\\").strip("[]")
        yield written, meaning, notes


def command_section(context: click.Context) -> str:
    """Describe one command: its purpose, its usage and its flags."""
    words = context.command_path.split()
    usage = " ".join([*words, *context.command.collect_usage_pieces(context)])
    rows = [(f"`{written}`", notes, meaning) for written, meaning, notes in flags(context)]
    parts = [
        f"{'#' * max(len(words), 2)} `{' '.join(words[1:] or words)}`",
        inspect.cleandoc(context.command.help or ""),
        f"```text\n{usage}\n```",
        table(("Argument or flag", "Default and range", "Meaning"), *rows) if rows else "",
    ]
    return "\n\n".join(parts)
