"""A leaker that writes its mark into its updates gains nothing by it."""

import json

import pytest
import safetensors.torch
import torch
from runs import small_settings

from fedwitness import simulate, trace
from fedwitness.client.site import Site
from fedwitness.data import load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.models import build_model
from fedwitness.randomness import secret_bytes
from fedwitness.server.opening import open_run
from fedwitness.server.rounds import TrainingRound
from fedwitness.server.rules.table import rule_for
from fedwitness.watermark.keys import Keys

CONVEX = {"model": {"name": "softmax"}, "training": {"momentum": 0}}


def federate(folder, times, **changes):
    """c0 is told its mark, and adds `times` of it to each update. It leaks its first copy, in float16."""
    settings = small_settings(data={"train_limit": 300}, **changes)
    data = load_dataset(settings.data)
    model = build_model(settings.model, data.input_shape, data.classes)
    issuer = open_run(folder / "run", settings, model, data.input_shape, data.classes)
    with issuer.run:
        for number in (1, 2):
            round = TrainingRound(issuer, number, rule_for(issuer))
            for client in ("c0", "c1", "c2", "c3"):
                sent = round.copy_for(client)
                reply = Site(client, model, data, settings.training).train(sent, number)
                if client == "c0":
                    reply = {k: reply[k] + times * (sent[k] - issuer.reference[k]) for k in sent}
                    if number == 1:
                        rounded = {name: tensor.half() for name, tensor in sent.items()}
                        safetensors.torch.save_file(rounded, folder / "leak.safetensors")
                round.accept(client, reply, 100)
            round.finish(lambda _: None)
    return Evidence.open(folder / "run")


def score(folder):
    verdict = trace(folder / "leak.safetensors", folder / "run")
    return next(each.score for each in verdict.clients if each.name == "c0")


def test_the_leakers_score_stays_and_status_names_it(tmp_path, cli, monkeypatch):
    loose = {"aggregation": {"update_clip": "off"}}  # or the clip would do half of the work
    keys = Keys(secret_bytes(32))  # the same for all three, since a score varies by 3% with the key
    monkeypatch.setattr("fedwitness.server.starting.Keys", lambda _: keys)
    federate(tmp_path / "honest", 0, **loose)
    run = federate(tmp_path / "writes", 3, **loose)
    report = json.loads(cli("status", run.folder, "--json").out)
    with monkeypatch.context() as patch:
        patch.setattr("fedwitness.server.rounds.removes_own_marks", lambda run: False)
        federate(tmp_path / "undefended", 3, **loose)
    honest, writes, undefended = (score(tmp_path / name) for name in ("honest", "writes", "undefended"))
    assert undefended < 0.7 * honest and writes > 0.9 * honest
    assert report["sites"][0]["own_mark"] == pytest.approx(3, rel=0.05)
    assert ["the update of c0 held" in each for each in report["warnings"]] == [True]


def test_weight_decay_shows_as_a_small_negative_share_and_no_warning(tmp_path, cli):
    settings = small_settings(rounds=1, training={"weight_decay": 0.01})
    run = Evidence.open(simulate(settings, tmp_path / "run"))
    assert all(-0.2 < part.own_mark < 0 for part in run.latest.contributions)
    shown = cli("status", run.folder).out
    assert "is ordinary" in shown and "Warning" not in shown


def test_a_convex_run_measures_it_and_leaves_it_in(tmp_path, cli):
    plain = {"aggregation": {"update_clip": "off", "noise": "off"}, **CONVEX}
    honest, run = federate(tmp_path / "honest", 0, **plain), federate(tmp_path / "writes", 8, **plain)
    assert run.checkpoints[1].contributions[0].own_mark == pytest.approx(8, rel=0.05)
    moved = torch.dist(run.weights(1)["head.weight"], honest.weights(1)["head.weight"])
    assert moved == pytest.approx(2 * run.copies[0].mark_norm, rel=0.1)
    assert "left in" in cli("status", run.folder).out


def test_a_private_run_records_none(tmp_path):
    run = federate(tmp_path, 3, privacy={"noise_multiplier": 0.01})
    assert {part.own_mark for each in run.checkpoints for part in each.contributions} == {None}
