"""The ledger's record of the code and settings that clients are asked to run."""

import json
from dataclasses import replace

import pytest
from deployment.federations import Sandbox, coordinate
from deployment.test_own_app import SIMULATED, Project
from hypothesis import given
from hypothesis import strategies as st
from server.wrapped import federate

from fedwitness import simulate
from fedwitness.evidence.entries import Program
from fedwitness.evidence.programs import digests_of
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.flower._internals import Run

VALUES = (
    st.booleans()
    | st.integers(0, 2)
    | st.sampled_from([0.0, 1.0])
    | st.text('01"\n,')
    | st.binary(max_size=1)
)
TABLES = st.dictionaries(st.text('a"\n,', max_size=2), VALUES | st.lists(VALUES, max_size=2), max_size=2)


@given(TABLES, TABLES)
def test_tables_share_a_digest_only_if_they_are_the_same(one, other):
    is_same = repr(sorted(one.items())) == repr(sorted(other.items()))
    assert (digests_of(None, one) == digests_of(None, other)) == is_same
    assert digests_of(None, {}, one) == digests_of(
        None, {}, dict(reversed(one.items())) | {"server-round": 3}
    )


def test_the_built_in_loop_records_what_its_sites_compute(tmp_path):
    box = Sandbox(tmp_path, rounds=2)
    sites = [box.participant(name) for name in "ab"]
    coordinate(box, sites)
    (program,) = box.entries(Program)
    assert program.index < RunFolder.open(box.run).copies[0].index
    assert program.digests == digests_of(
        sites[0].outline.code, sites[0].site.training.model_dump(mode="json")
    )


def test_an_apps_changed_rate_and_code_are_recorded_on_resume_and_shown(tmp_path, cli, caplog):
    project = Project(tmp_path, SIMULATED)
    project.edit("pyproject.toml", "rounds = 2", 'rounds = 1, lr = 0.1, token = "hunter2"')
    simulate(project.settings, project.run)
    project.edit("pyproject.toml", "rounds = 1, lr = 0.1", "rounds = 2, lr = 0.5")
    simulate(project.settings, project.run, resume=True)
    project.edit("pyproject.toml", "rounds = 2", "rounds = 4")
    project.edit("tiny.py", "1.01 * t", "1.02 * t")
    simulate(project.settings, project.run, resume=True)

    first, second, third = RunFolder.open(project.run).of_kind(Program)
    assert [each.round for each in (first, second, third)] == [1, 2, 3]
    assert first.digests.code == second.digests.code != third.digests.code
    assert b"hunter2" not in (project.run / "ledger.jsonl").read_bytes()
    for text in cli("status", project.run).out, caplog.text:
        assert "lr from 0.1 to 0.5" in text and "ound 3: the app's code" in text
    copies = json.loads(cli("ledger", "list", project.run, "--json").out)["copies"]
    expected = dict(enumerate([first, second, third, third], start=1))
    assert [each["settings"] for each in copies] == [
        expected[each["round"]].digests.settings for each in copies
    ]


def test_a_rate_in_a_wrapped_strategys_messages_is_recorded_when_it_changes(tmp_path):
    rates = 0.1, 0.1, 0.5
    outcome = federate("classic", tmp_path / "run", rounds=3, on_fit_config_fn=lambda n: {"lr": rates[n - 1]})
    programs = list(outcome.evidence.of_kind(Program))
    assert [each.round for each in programs] == [1, 3]
    assert programs[1].digests == digests_of(None, {}, outcome.deliveries[-1].config)


@pytest.mark.parametrize("api", ["message", "classic"])
def test_under_flwr_run_the_bundle_stands_for_the_code(tmp_path, monkeypatch, api):
    create = Run.create_empty
    bundled = {"fab_hash": "ab" * 32, "override_config": {"lr": 0.5}}
    monkeypatch.setattr(Run, "create_empty", lambda run_id: replace(create(run_id), **bundled))
    (program,) = federate(api, tmp_path / "run").evidence.of_kind(Program)
    assert (program.digests.code, program.numbers) == ("ab" * 32, {"lr": 0.5})
