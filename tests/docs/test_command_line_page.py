"""Every command and flag can be looked up in docs/reference/command-line.md, once it is filled in."""

import pytest
from manual import read
from mkdocs_hooks import commands, filled, flags


@pytest.mark.parametrize("context", list(commands()), ids=lambda context: context.command_path)
def test_every_command_and_flag_has_help(context):
    assert context.command.help
    assert [written for written, meaning, _ in flags(context) if not meaning] == []


def test_the_page_gives_commands_arguments_and_defaults():
    page = filled(read("docs/reference/command-line.md"))
    assert "\n## `trace`\n" in page and "\n### `ledger verify`\n" in page
    assert "| `KIT` | required | The site's start-up kit. |" in page
    assert "| `--error-bound FLOAT` | default: 1e-06 |" in page
