"""Releases of a chosen round, also while the run trains, and what they do to the theorem."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from runs import small_settings
from safetensors.torch import load_file
from server.wrapped import Net, federate

from fedwitness import release, simulate, trace
from fedwitness.errors import InputError
from fedwitness.evidence import pruning
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.server.issuer import issuer_for
from fedwitness.tensors import norm
from fedwitness.theorem.accounts import UNBOUNDED, Account, Accounts

FIXTURES = Path(__file__).parents[1] / "fixtures"


def distance(one, other):
    return norm(one[name] - other[name] for name in one)


def last_release(run):
    return RunFolder.open(run).copies.where(stage="release")[-1]


def test_an_earlier_round_is_marked_and_traces_with_no_allowance(run, tmp_path, cli):
    out = tmp_path / "copy.safetensors"
    outcome = cli("release", run, "--client", "client-1", "--out", out, "--round", "1")
    assert (outcome.code, outcome.err) == (0, "") and "round 1" in outcome.out
    evidence, entry = Evidence.open(run), last_release(run)
    assert (entry.round, entry.model) == (1, 1)
    assert distance(load_file(out), evidence.weights(1)) == pytest.approx(entry.mark_norm)
    assert Accounts(evidence).whole(entry) == Account()
    verdict = trace(out, run)
    assert (verdict.accused, verdict.clients[0].basis) == (["client-1"], "proved")
    check_everything(evidence)


@pytest.mark.parametrize("round", ["4", "0", "-1", "1.5", "last", "9" * 5000])
def test_a_round_that_the_run_lacks_is_refused_and_nothing_is_recorded(run, tmp_path, cli, round):
    before = (run / "ledger.jsonl").read_bytes()
    outcome = cli(
        "release", run, "--client", "client-1", "--out", tmp_path / "c.safetensors", "--round", round
    )
    assert outcome.code == 2 and ("1 to 3" in outcome.err or '"best"' in outcome.err)
    assert (run / "ledger.jsonl").read_bytes() == before


@pytest.mark.parametrize(("name", "round"), [("format-1", 1), ("format-2", None)])
def test_an_older_format_releases_a_round_but_not_beside_its_own_server(name, round, tmp_path):
    run = shutil.copytree(FIXTURES / name / "run", tmp_path / "run")
    with Recorder(run), pytest.raises(InputError, match="Another fedwitness process"):
        release(run, "client-1", tmp_path / "c.safetensors", round=round)
    assert trace(release(run, "client-1", tmp_path / "c.safetensors", round=round), run).accused == [
        "client-1"
    ]


def test_releases_beside_a_running_server_share_one_chain(tmp_path, caplog, cli):
    run, jobs = tmp_path / "run", []

    def hand_out(name):
        return release(run, name, tmp_path / f"{name}.safetensors", round=1, new_client=True)

    with ThreadPoolExecutor(3) as threads:

        def on_round(checkpoint):
            if checkpoint.round == 1:
                hand_out("client-0")
            jobs.extend(threads.submit(hand_out, f"guest-{checkpoint.round}-{n}") for n in range(2))

        simulate(small_settings(training={"steps": 2}), run, on_round=on_round)
    evidence = Evidence.open(run)
    check_everything(evidence)
    assert sorted(each.row for each in evidence.clients.values()) == list(range(len(evidence.clients)))
    for job in jobs[::2]:
        assert trace(job.result(), run).accused == [job.result().stem]
    assert caplog.text.count("The run is not over") == 1  # guests never train
    (warning,) = (
        each for each in json.loads(cli("status", run, "--json").out)["warnings"] if "since" in each
    )
    assert "client-0 (round 1)" in warning and "guest" not in warning


def test_a_resume_warns_of_holders_before_it_trains(run, tmp_path, caplog):
    release(run, "client-2", tmp_path / "c.safetensors")
    release(run, "auditor", tmp_path / "a.safetensors", new_client=True)
    simulate(small_settings(), run, resume=True)
    assert "trains on" not in caplog.text
    said = []
    simulate(small_settings(rounds=4), run, resume=True, on_round=lambda _: said.append(caplog.text))
    assert "trains on (client-2)" in said[0]


def test_a_holders_copies_of_one_model_do_not_cancel(run, tmp_path):
    """The training copy of round 2 and the release of round 1 are of one model, under two codes."""
    released = load_file(release(run, "client-1", tmp_path / "c.safetensors", round=1))
    with Recorder(run) as recorder:
        trained = issuer_for(recorder, None, 1).issue("client-1", 2, "train")
    for share in (0.5, 0.1, 1.5):
        mixed = {name: trained[name] + share * (released[name] - trained[name]) for name in released}
        assert trace(mixed, run).accused == ["client-1"]


@pytest.mark.parametrize("noise", ["auto", "off"])
def test_a_holder_that_sends_its_release_back_cannot_be_framed_with_it(tmp_path, noise):
    """It gets round 1's model in the middle of the last round, and its whole update is that copy's code."""
    run, out, calls = tmp_path / "run", tmp_path / "c.safetensors", []

    def train(client, state):
        calls.append(client)
        if client != "client-0" or calls.count(client) < 3:
            return {n: t * 1.01 if t.is_floating_point() else t for n, t in state.items()}, 10
        copy, plain = (
            load_file(release(run, client, out, round=1, model=Net())),
            Evidence.open(run).weights(1),
        )
        return {name: tensor + 3 * (copy[name] - plain[name]) for name, tensor in state.items()}, 10

    settings = {"aggregation": {"noise": noise, "update_clip": "off"}}
    evidence = federate("message", run, train, rounds=3, settings=settings).evidence
    first, before, after = map(evidence.weights, (1, 2, 3))
    forged = {name: first[name] + after[name] - 1.0075 * before[name] for name in first}
    forged = {name: tensor.to(first[name].dtype) for name, tensor in forged.items()}
    entry = last_release(run)
    release(run, "client-0", out, round=1, model=Net())  # the same code, in an entry that no reply follows
    verdict = trace(forged, run)
    holder = next(each for each in verdict.clients if each.name == "client-0")
    assert verdict.accused == []
    if noise == "off":
        assert Accounts(evidence).whole(entry) == UNBOUNDED
    else:  # the attack is real: with a release's usual allowance of 0, it would name the holder
        assert holder.entry == entry.index and holder.allowance > 3 * verdict.threshold


def test_a_pruned_round_is_refused_and_a_released_one_is_kept(tmp_path, monkeypatch):
    run = simulate(small_settings(rounds=6, training={"steps": 1}, clients={"count": 2}), tmp_path / "run")
    write, out = pruning.write_tensors, tmp_path / "c.safetensors"

    def release_meanwhile(path, tensors):
        write(path, tensors)
        if path.name.startswith("000003"):
            release(run, "client-0", out, round=3)

    monkeypatch.setattr(pruning, "write_tensors", release_meanwhile)
    with Recorder(run, guest=True) as slow:
        marking = issuer_for(slow, None, 2)
        marking.issue("client-1", 2, "train")
        assert pruning.prune_run(run, 0.05).models == [1, 2]
        with pytest.raises(InputError, match="pruned while"):
            marking.issue("client-1", 2, "release")
    with pytest.raises(InputError, match=r"000002\.safetensors back .* whole: 3 to 6"):
        release(run, "client-0", out, round=2)
    assert check_everything(RunFolder.open(run)).pruned == 2
    assert trace(out, run).accused == ["client-0"]
    assert trace(release(run, "client-1", out, round=3), run).accused == ["client-1"]  # without model 2


def test_every_group_releases_the_round_or_none_does(tmp_path, cli):
    settings = small_settings(rounds=2, training={"steps": 1}, clients={"groups": 2})
    run = simulate(settings, tmp_path / "run")
    first, second = sorted((run / "groups").iterdir())
    own = settings.clients.model_copy(update={"group": 0})
    simulate(settings.model_copy(update={"rounds": 3, "clients": own}), first, resume=True)
    arguments = "release", run, "--client", "client-0", "--every-group", "--out", tmp_path / "all", "--round"
    assert cli(*arguments, "3").code == 2 and not RunFolder.open(first).copies.where(stage="release")
    assert cli(*arguments, "1").code == 0
    assert last_release(first).round == last_release(second).round == 1
    rows = json.loads(cli("ledger", "list", run, "--stage", "release", "--json").out)["copies"]
    assert sorted(row["group"] for row in rows) == [0, 1]
