import json

from fedwitness.research.attacks.removal.catalogue import ATTACKS
from fedwitness_benchmarks.leaks import LEAKS, Leak
from fedwitness_benchmarks.scenarios import evidence, framing
from fedwitness_benchmarks.scenarios.robustness import row_of


def rows_of(cli, folder, scenario):
    outcome = cli("bench", scenario, "--size", "smoke", "--out", folder)
    assert outcome.code == 0, outcome.err
    return json.loads((folder / scenario / "smoke" / f"{scenario}.json").read_text())["rows"]


def test_robustness_traces_real_copies(cli, tmp_path):
    rows = rows_of(cli, tmp_path, "robustness")
    assert (rows[0]["attack"], rows[0]["default: traced"]) == ("the copy as sent", "1/1")
    assert sum(row["default: innocents accused"] + row["paper: innocents accused"] for row in rows) == 0


def test_every_attack_has_a_row_of_its_own():
    assert {name for leak in LEAKS for name, _ in leak.steps} == set(ATTACKS)
    assert len({leak.label for leak in LEAKS}) == len(LEAKS)


def test_a_useful_model_with_one_member_unnamed_counts_as_a_miss():
    def trial(accuracy, named):
        outcome = {"accuracy": accuracy, "named": named, "wsr": 0.5, "tracked": True, "log10_p": -3.0 * named}
        return {"honest": 0.8, "leaks": {"pair": outcome | {"innocents": 1}}}

    trials = [trial(0.75, 2), trial(0.75, 1), trial(0.6, 0)]
    assert row_of(Leak("pair", [], size=2), trials) == [70.0, 0.5, 3, 0.0, "1/3", 2, 1, 3]
    assert row_of(Leak("pair", [], size=2, needed=1), trials)[4:7] == ["2/3", 2, 0]


def test_pruned_runs_are_framed_in_scenes_that_exist():
    assert set(evidence.SCENES) <= set(framing.SCENES)


def test_backdoor_plots_both_attacks(cli, tmp_path):
    assert {row["attack"] for row in rows_of(cli, tmp_path, "backdoor")} == {"centralised", "dba"}
    assert (tmp_path / "backdoor" / "smoke" / "backdoor.png").read_bytes().startswith(b"\x89PNG")


def test_aggregation_runs_every_rule(cli, tmp_path):
    rules = [row["rule"] for row in rows_of(cli, tmp_path, "aggregation")]
    assert rules == ["fedavg", "rfa", "median", "trimmed-mean", "krum"]


def test_framing_shows_attackers_who_win_only_without_the_defence(cli, tmp_path):
    assert cli("bench", "framing", "--size", "smoke", "--out", tmp_path).code == 0
    (row,) = json.loads((tmp_path / "framing/smoke/framing.json").read_text())["rows"]
    assert (row["framed"], row["framed, defence off"] > 0) == (0, True)
