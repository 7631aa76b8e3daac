"""Result files, and the list of those that are older than the code."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from fedwitness.errors import InputError
from fedwitness_benchmarks import checkout, tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.results import FOLDER, Batch, Result, recorded
from fedwitness_benchmarks.scenarios import NAMES
from fedwitness_benchmarks.staleness import files_of, reason_to_rerun

MEASURED = Path("src/fedwitness/evidence/checking.py")  # by the scenario `ledger`
UNRELATED = Path("src/fedwitness/cli/wizard.py")
CODE = '"""Checks."""\n\n\ndef limit():\n    """One."""\n    return 1\n'


def git(*arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run([*command, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def commit(files):
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    git("add", "--all")
    git("commit", "--allow-empty", "--message", "Change")
    return git("rev-parse", "HEAD")


def result(*commits, dirty=False):
    found = [Batch(commit=each, dirty=dirty, hardware="an abacus", keys=["a"]) for each in commits]
    return Result(
        scenario="ledger", size="standard", seeds=[0], needs_data=False, measurements=found, tables={}
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FOLDER.mkdir(parents=True)
    return tmp_path


@pytest.fixture
def first(folder):
    git("init")
    return commit({MEASURED: CODE, UNRELATED: "QUESTIONS = 3\n"})


@pytest.fixture
def stored(folder):
    """The measurements of `ledger` at the standard size, without commits."""
    place = folder / "out/ledger/standard/measurements"
    place.mkdir(parents=True)
    for key in ("40x20", "2000x100"):
        (place / f"{key}.json").write_text(json.dumps({"result": [1, 2, 3, 4, 5], "hardware": "an abacus"}))
    return place


def test_a_result_keeps_each_measurements_own_commit_and_settings(tmp_path):
    def rounds(count):
        return tasks.settings_of(0, {"rounds": count, "data": {"path": tmp_path / "mnist.npz"}}).rounds

    def scenario(bench):
        earlier = replace(bench, only=()).measure("a", lambda: rounds(9))
        bench.table("t", ["rounds"], [[earlier], [bench.measure("b", lambda: rounds(3))]])

    Bench(tmp_path, None, "standard", [0], print, revision=("a" * 40, True)).measure("a", lambda: rounds(2))
    later = Bench(tmp_path, tmp_path, "full", [0, 1], print, revision=("b" * 40, False))
    later.run("s", scenario).write(tmp_path / "result.json")
    found = Result.read(tmp_path / "result.json")
    assert [(each.commit[0], each.dirty, each.keys) for each in found.measurements] == [
        ("a", True, ["a"]),
        ("b", False, ["b"]),
    ]
    assert all(each.date and "cores" in each.hardware for each in found.measurements)
    assert (found.settings["rounds"], found.settings["data.path"]) == ([2, 3], ["mnist.npz"])
    assert found.tables["t"].records() == [{"rounds": 2}, {"rounds": 3}]
    assert found.command == "fedwitness bench s --data DATA --size full --seed 0 --seed 1"


def test_measurements_without_a_commit_are_recorded_with_an_unknown_age(cli, stored):
    assert cli("bench", "ledger", "--out", "out").code == 0
    assert recorded("ledger") is None
    assert cli("bench", "ledger", "--out", "out", "--record").code == 0
    assert recorded("ledger") == Result.read(stored.parent / "result.json")
    assert recorded("ledger").tables["ledger"].rows[0] == [40, 20, 1, 2, 3, 4, 5]
    lines = {line.split()[0]: line for line in cli("figures", "stale").out.splitlines()}
    assert "unknown age" in lines["ledger"] and "no result" in lines["main"]


def test_an_unfinished_scenario_records_nothing(cli, stored):
    (stored / "2000x100.json").unlink()
    assert "2000x100" in cli("bench", "ledger", "--out", "out", "--only", "40x*", "--record").out
    assert recorded("ledger") is None


def test_a_smoke_run_stamps_its_measurements_but_has_no_result(cli, folder):
    assert cli("bench", "ledger", "--size", "smoke", "--out", "out").code == 0
    record = json.loads(Path("out/ledger/smoke/measurements/4x2.json").read_text())
    assert (record["commit"], record["dirty"]) == checkout.running_revision()
    assert not Path("out/ledger/smoke/result.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "ledger", "--size", "smoke", "--record"], "no result to record"),
        (["bench", "ledger", "--record"], "root of a checkout"),
        (["bench", "ledger", "--commit", "main"], "not the hash"),
        (["bench", "datalens"], "No scenario is named"),
        (["figures", "stale"], "root of a checkout"),
        (["figures", "write"], "root of a checkout"),
    ],
)
def test_unusable_requests_are_refused_before_measuring(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*arguments)
    assert (outcome.code, message in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


def test_a_stated_commit_serves_only_where_git_cannot_tell(monkeypatch):
    monkeypatch.setattr(checkout, "revision_of", lambda _: (None, False))
    assert checkout.running_revision("abcdef0") == ("abcdef0", False)
    monkeypatch.setattr(checkout, "revision_of", lambda _: ("1" * 40, False))
    with pytest.raises(InputError, match="is at 1111111"):
        checkout.running_revision("abcdef0")


def test_only_changes_to_code_make_a_checkout_dirty(folder, first):
    Path("README.md").write_text("New")
    assert checkout.revision_of(folder) == (first, False)
    MEASURED.write_text("")
    assert checkout.revision_of(folder) == (first, True)
    assert checkout.revision_of(folder / "src") == (None, False)


def test_prose_and_unrelated_code_leave_a_result_fresh(cli, first):
    reworded = CODE.replace("One.", "The limit.").replace("return 1", "return 1  # chosen")
    commit({Path("docs/page.md"): "New", UNRELATED: "QUESTIONS = 4\n", MEASURED: reworded})
    result(first).write(FOLDER / "ledger.json")
    listed = cli("figures", "stale").out
    assert "ledger" not in listed and f"{len(NAMES) - 1} of {len(NAMES)}" in listed


def test_a_result_is_as_old_as_its_oldest_measurement(first):
    second = commit({MEASURED: CODE.replace("1", "2")})
    assert reason_to_rerun(result(second)) is None
    assert reason_to_rerun(result(second, first)) == f"changed since {first[:7]}: {MEASURED}"


def test_an_uncommitted_change_outdates_a_result(first):
    MEASURED.write_text("def unfinished(")
    assert str(MEASURED) in reason_to_rerun(result(first))


def test_a_moved_file_is_followed(first):
    MEASURED.rename(old := MEASURED.with_name("old_name.py"))
    before = commit({})
    old.rename(MEASURED)
    commit({})
    assert reason_to_rerun(result(before)) is None


def test_code_that_cannot_be_compared_is_of_unknown_age(first):
    assert "uncommitted changes" in reason_to_rerun(result(first, dirty=True))
    assert "history lacks 0000000" in reason_to_rerun(result("0" * 40))


def test_a_scenario_depends_on_what_it_imports_or_starts():
    files = {name: files_of(name) for name in NAMES}
    assert "src/fedwitness/cli/commands/server.py" in files["deploy-soak"] - files["ledger"]
    assert "src/fedwitness/wrappers/strategy.py" in files["defaults"] - files["ledger"]
    assert "benchmarks/src/fedwitness_benchmarks/results.py" not in files["ledger"]


def test_a_damaged_result_is_named(cli, folder):
    damaged = result(None).model_dump() | {"tables": {"t": {"columns": ["a"], "rows": [[1, 2]]}}}
    (FOLDER / "ledger.json").write_text(json.dumps(damaged))
    outcome = cli("figures", "stale")
    assert (outcome.code, "ledger.json is damaged" in outcome.err) == (2, True)
