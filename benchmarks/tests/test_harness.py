import json
import subprocess
import sys
from dataclasses import replace

import pytest

from fedwitness.errors import InputError
from fedwitness_benchmarks.harness import Bench, Unfinished


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, None, "smoke", [0], lambda _: None)


def never():
    raise AssertionError("measured twice")


def test_a_stored_measurement_is_not_repeated(bench):
    assert bench.measure("a", lambda: [1, 2]) == [1, 2]
    assert replace(bench).measure("a", never) == [1, 2]


def test_a_failed_measurement_keeps_the_earlier_ones_and_can_be_retried(bench):
    with pytest.raises(ZeroDivisionError):
        bench.measure_all({"a": lambda: 1, "b": lambda: 1 / 0})
    assert bench.measure_all({"a": never, "b": lambda: 2}) == {"a": 1, "b": 2}


def test_a_second_worker_takes_only_what_the_first_has_not(bench):
    def slow():
        with pytest.raises(Unfinished, match=r"\['a'\]"):
            replace(bench).measure_all({"a": never, "b": lambda: 2})
        return 1

    assert bench.measure_all({"a": slow, "b": never}) == {"a": 1, "b": 2}


def test_shards_by_pattern_add_up(bench):
    with pytest.raises(Unfinished, match="y-1"):
        replace(bench, only=["x-*"]).measure_all({"x-1": lambda: 1, "y-1": never})
    assert replace(bench, only=["y-*"]).measure_all({"x-1": never, "y-1": lambda: 2}) == {"x-1": 1, "y-1": 2}


def test_a_table_names_the_machine_that_measured(bench):
    bench.measure("a", lambda: 1)
    (bench.out / "measurements/a.json").write_text(json.dumps({"result": 1, "hardware": "another machine"}))
    later = replace(bench)
    later.table("t", ["value"], [[later.measure("a", never)]])
    document = json.loads((bench.out / "t.json").read_text())
    assert (document["hardware"], document["rows"]) == ("another machine", [{"value": 1}])


def test_a_damaged_measurement_is_named(bench):
    bench.measure("a", lambda: 1)
    (bench.out / "measurements/a.json").write_text("{")
    with pytest.raises(InputError, match=r"a\.json is damaged"):
        bench.measure("a", never)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mian"], "No scenario is named mian"),
        (["main"], "needs --data"),
        (["main", "--data", "."], "neither"),
    ],
)
def test_unusable_arguments_exit_with_2(cli, tmp_path, arguments, message):
    outcome = cli("bench", *arguments, "--out", tmp_path)
    assert (outcome.code, message in outcome.err) == (2, True)


def test_help_imports_neither_torch_nor_flower():
    command = [sys.executable, "-X", "importtime", "-m", "fedwitness", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "flwr", "ray"}


def test_a_finished_part_is_recorded_beside_the_older_tables_of_the_others(bench, tmp_path):
    def scenario(value):
        def part(name):
            return lambda own: own.table(name, ["value"], [[own.measure(f"{name}-1", lambda: value)]])

        return lambda whole: whole.in_parts(part("light"), part("heavy"))

    older = replace(bench, revision=("old", False)).run("s", scenario(1))
    (out := tmp_path / "again").mkdir()
    with pytest.raises(Unfinished, match=r"light-1.*heavy-1"):
        Bench(out, None, "smoke", [0], bench.say, ["neither"]).run("s", scenario(2))
    again = Bench(out, None, "smoke", [0], bench.say, ["light-*"], ("new", False))
    newer = again.run("s", scenario(2))
    merged = newer.completed_by(older)
    assert again.waiting == ["heavy-1"]
    assert {name: table.rows for name, table in merged.tables.items()} == {"light": [[2]], "heavy": [[1]]}
    assert [(each.commit, each.tables) for each in merged.measurements] == [
        ("old", ["heavy"]),
        ("new", ["light"]),
    ]
    with pytest.raises(InputError, match="--seed 5"):
        newer.completed_by(older.model_copy(update={"seeds": [5]}))
