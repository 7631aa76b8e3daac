"""The docs' tables, generated from results."""

from pathlib import Path

import pytest

from fedwitness_benchmarks.results import FOLDER, Batch, Result, Table
from fedwitness_benchmarks.views import FILE, text_of

PAGE = Path("docs/how-to/page.md")
MARKED = "Before `<!-- table: a/b -->`.\n\n<!-- table: privacy/t -->\nold\n<!-- end -->\n\nAfter.\n"
TABLE = Table(
    columns=["rule", "epsilon", "mean: accuracy"],
    rows=[["a|b", 1.0, 0.5], ["plain", 1.0, 0.25], ["plain", 8.0, None], ["a|b", 8.0, 0.75]],
)
RESULT = Result(
    scenario="privacy",
    size="standard",
    seeds=[0, 1],
    needs_data=True,
    measurements=[
        Batch(commit="1234567890", dirty=True, hardware="an abacus", keys=["t"]),
        Batch(hardware="a slide rule", keys=["other"]),
    ],
    tables={"t": TABLE},
)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FOLDER.mkdir(parents=True)
    PAGE.parent.mkdir(parents=True)
    PAGE.write_text(MARKED)
    FILE.write_text("")
    RESULT.write(FOLDER / "privacy.json")


def test_a_whole_table_is_written_with_its_caption_and_nothing_else_changes(cli):
    assert cli("figures", "write").code == 0
    assert PAGE.read_text() == MARKED.replace(
        "old\n",
        r"""
| rule | epsilon | mean: accuracy |
| --- | --- | --- |
| a\|b | 1 | 0.5 |
| plain | 1 | 0.25 |
| plain | 8 | |
| a\|b | 8 | 0.75 |

*`fedwitness bench privacy --data DATA --seed 0 --seed 1`; an abacus; a slide rule; """
        "commits 1234567 with changes, unknown.*\n\n",
    )


def test_a_transcribed_table_has_its_own_origin(cli):
    RESULT.model_copy(update={"transcribed": "From the docs."}).write(FOLDER / "privacy.json")
    cli("figures", "write")
    assert "; an abacus; commit 1234567 with changes or earlier.*" in PAGE.read_text()


def test_the_check_fails_on_an_edited_figure_and_changes_nothing(cli):
    cli("figures", "write")
    assert cli("figures", "write", "--check").code == 0
    Path("README.md").write_text(edited := PAGE.read_text().replace("0.75", "0.95"))
    outcome = cli("figures", "write", "--check")
    assert (outcome.code, "in README.md." in outcome.err) == (2, True)
    assert Path("README.md").read_text() == edited


def test_a_view_chooses_labels_and_merges_rows(cli):
    PAGE.write_text(MARKED.replace("privacy/t", "privacy/short"))
    FILE.write_text("""
        [privacy.short]
        table = "t"
        rows.rule = { plain = "Plain", absent = "Absent", "a|b" = "Both" }
        columns.Rule = "{rule}"
        columns.One = { cell = "{mean: accuracy|.1%}", where.epsilon = 1 }
        columns.Eight = { cell = "{mean: accuracy} points", where.epsilon = [8, 9], empty = "-", scale = 100 }
    """)
    assert cli("figures", "write").code == 0
    assert "| --- |\n| Plain | 25.0% | - |\n| Both | 50.0% | 75 points |\n\n" in PAGE.read_text()


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ('table = "u"', "u is no view"),
        ('columns.A = "{recall}"', "no column 'recall'"),
        ('columns.A = "{epsilon|wide}"', "not a format"),
        ('columns.A = { cell = "{mean: accuracy}", where.epsilon = 1 }', "different figures"),
        ('rows.rule = ["absent"]', "leaves no row"),
        ("colums = 1", "privacy.t.colums"),
        ("rows =", "not TOML"),
    ],
)
def test_an_unusable_view_is_refused(cli, view, message):
    FILE.write_text(f"[privacy.t]\n{view}")
    outcome = cli("figures", "write")
    assert (outcome.code, message in outcome.err, PAGE.read_text()) == (2, True, MARKED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MARKED.replace("privacy/", "main/"), "fedwitness bench main --record"),
        (MARKED.replace("privacy/", ""), "SCENARIO/NAME"),
        (MARKED.replace("<!-- end -->", "") + MARKED, "<!-- end -->"),
    ],
)
def test_an_unusable_marker_is_refused(cli, text, message):
    PAGE.write_text(text)
    outcome = cli("figures", "write")
    assert (outcome.code, message in outcome.err, PAGE.read_text()) == (2, True, text)


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (-58585.2, None, "\N{MINUS SIGN}58,585"),
        (-0.001, ".2f", "0.00"),
        (1234, ".2g", "1,200"),
        ("3/10", None, "3 of 10"),
        ("none", ".1f", "none"),
        (True, None, "yes"),
    ],
)
def test_values_are_written_as_in_the_docs(value, form, text):
    assert text_of(value, form) == text
