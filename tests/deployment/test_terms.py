"""A site's budget, pins and record, against a hostile server and a careless operator."""

import json
import os
import py_compile
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from deployment.federations import Sandbox, coordinate
from flwr.app import ConfigRecord, Context, Message, RecordDict
from manual import blocks

from fedwitness.client import private_site
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.provisioning.folder import provision
from fedwitness.deployment.site.app_participant import AppParticipant, kits_app
from fedwitness.deployment.site.participant import Participant
from fedwitness.deployment.site.receipt_book import find_pages
from fedwitness.deployment.site.standing_terms import ACCOUNT
from fedwitness.deployment.site.terms import Terms
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.flower._internals import simulated_run
from fedwitness.flower.records import OUR_RECORD, from_record
from fedwitness.settings import parse_settings

NET = """
from torch import nn

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 99), {}, nn.Linear(99, 10))
"""


class Overheard(Participant):
    def __call__(self, message, context):
        self.heard = [*getattr(self, "heard", ()), RecordDict(dict(message.content))]
        return super().__call__(message, context)


def start(box, out=None, site="a", **terms):
    return Overheard(box.kit(site), box.data, out or box.folder / site, "cpu", True, terms=Terms(**terms))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A federation, and the messages that its server really sent to the site a."""
    box = Sandbox(
        tmp_path_factory.mktemp("recorded"), "a", rounds=2, clients={"evaluate": True}, model={"name": "mlp"}
    )
    coordinate(box, [site := start(box)])
    box.train, box.evaluate, *_ = site.heard
    return box


@pytest.fixture
def site(recorded, tmp_path):
    """Starts the recorded federation's site, with a fresh output folder unless another is named."""
    return lambda out="out", **terms: start(recorded, tmp_path / out, **terms)


def ask(site, content, kind="train", training=None, **config):
    """Replay a message, with any changes that the server likes."""
    told = {**content["config"], **{key.replace("_", "-"): value for key, value in config.items()}}
    told["training"] = json.dumps(json.loads(told["training"]) | (training or {}))
    with simulated_run():
        return site(Message(RecordDict({**content, "config": ConfigRecord(told)}), 1, kind), None)


def spent(site):
    return site.terms.account.read().share_spent


def test_private_sites_train_trace_and_report_only_what_is_covered(tmp_path, cli):
    box = Sandbox(tmp_path, rounds=2, clients={"evaluate": True})
    a, b = start(box, epsilon=1), start(box, site="b")
    assert coordinate(box, [a, b]) == {}
    box.check("a", "b")
    assert spent(a) == pytest.approx(1)
    assert {(d.client, d.stage, "withholds" in d.reason) for d in box.entries(Drop)} == {
        ("a", "evaluate", True)
    }
    claims = {
        (c.client, c.examples) for each in Evidence.open(box.run).checkpoints for c in each.contributions
    }
    assert claims == {("a", a.terms.account.read().examples), ("b", 300)} != {("a", 300), ("b", 300)}
    assert "1 of 2 sites say that they protect each example" in cli("status", box.run).out
    shown = cli("receipts", tmp_path / "a", "--ledger", box.run).out
    assert (shown.count("ran privately"), shown.count("refused evaluate")) == (2, 2)


def test_a_reply_holds_no_loss_time_or_true_count(recorded, site):
    private = site(epsilon=1, delta=1e-6)
    reply = ask(private, recorded.train).content
    assert set(reply) == {"arrays", "metrics", "site", "receipts"}
    assert dict(reply["metrics"]) == {"num-examples": private.site.examples}
    assert set(reply["site"]) == {"encoding", "epsilon"}
    for content, kind in [
        (recorded.train, "query"),
        (recorded.train, "evaluate"),
        (recorded.evaluate, "evaluate"),
    ]:
        assert ask(private, content, kind).has_error()


def test_the_budget_ends_whatever_the_server_asks_and_across_restarts(recorded, site):
    assert ask(site(epsilon=2), recorded.train, rounds_left=2).has_content()
    assert ask(site(), recorded.train, training={"batch_size": 300, "steps": 9}, rounds_left=1).has_content()
    for out in ("out", "another"):
        reply = ask(site(out), recorded.train, server_round=7, rounds_left=1000)
        assert reply.error.reason == "the site's privacy budget is spent"


def test_a_repeated_round_gets_the_same_reply_for_free(recorded, site):
    private = site(epsilon=2)
    first, again = (ask(private, recorded.train, rounds_left=1).content["arrays"] for _ in range(2))
    assert first.object_id == again.object_id and spent(private) == pytest.approx(1)


@pytest.mark.unseeded
def test_the_servers_seed_fixes_nothing(recorded, site):
    replies = [ask(site(epsilon=2), recorded.train, seed=5, rounds_left=9) for _ in range(2)]
    first, second = (from_record(each.content["arrays"])["head.bias"] for each in replies)
    assert not torch.equal(first, second)


def test_nothing_is_sent_unpaid_and_a_kill_costs_nothing(recorded, site, monkeypatch):
    private = site(epsilon=2)

    def failing(error):
        def fail(*_, **__):
            raise error

        return fail

    with monkeypatch.context() as patch:
        patch.setattr("fedwitness.stored.write_atomically", failing(OSError(28, "No space left on device")))
        assert ask(private, recorded.train).error.reason == "the site's disk is full"
    monkeypatch.setattr(private_site, "train_privately", failing(SystemExit()))
    with pytest.raises(SystemExit):
        ask(private, recorded.train)
    assert spent(private) == 0
    monkeypatch.setattr(private_site, "train_privately", failing(ValueError("patient 17")))
    assert ask(private, recorded.train).error.reason == "ValueError at the site"
    assert spent(private) == pytest.approx(0.5)


def test_a_budget_is_raised_only_on_purpose_and_lowered_only_in_time(recorded, site):
    ask(site(epsilon=4), recorded.train, rounds_left=4)
    for looser in ({"epsilon": 40}, {"delta": 1e-3}):
        with pytest.raises(InputError, match=r"25% of epsilon 4 .*--amend"):
            site(**looser)
    with pytest.raises(InputError, match="too late"):
        site(epsilon=1)
    assert 0.25 < spent(site(epsilon=3.5)) == spent(site())
    assert 0 < spent(site(epsilon=8, amend=True)) < 0.25


def test_deleting_every_copy_of_the_account_stops_the_site(recorded, site, tmp_path):
    ask(private := site(epsilon=4), recorded.train)
    shutil.rmtree(os.environ["XDG_STATE_HOME"])  # as a new container does
    assert spent(site()) == pytest.approx(0.5)
    for path in private.terms.account.paths:
        path.unlink()
    assert "cannot use its own" in ask(private, recorded.train, server_round=2).error.reason
    for terms in ({}, {"epsilon": 4}):
        with pytest.raises(InputError, match="account is lost"):
            site(**terms)


def test_a_site_that_has_insisted_on_secure_sums_goes_on_insisting(recorded, site):
    for restarted in (site(min_sites=4), site("another"), site(secure=True)):
        assert "only in secure sums" in ask(restarted, recorded.train).error.reason
    for looser in ({"min_sites": 3}, {"secure": False}):
        with pytest.raises(InputError, match=r"at least 4 sites.*--amend"):
            site(**looser)
    site(secure=False, amend=True)
    assert ask(site(), recorded.train).has_content()


def test_one_kit_started_twice_has_one_budget(recorded, site):
    plain, first, second = site("plain"), site(epsilon=4), site("another")
    assert "given a privacy budget" in ask(plain, recorded.train).error.reason
    assert ask(first, recorded.train, rounds_left=1).has_content()
    assert "budget is spent" in ask(second, recorded.train, rounds_left=1).error.reason


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--epsilon", "0"], "--epsilon: input should be greater"),
        (["--epsilon", "nan"], "--epsilon: input should be a finite"),
        (["--epsilon", "3", "--delta", "1e5"], "--delta: input should be less"),
        (["--delta", "1e-6"], "--epsilon: give it too"),
    ],
)
def test_a_slip_in_the_flags_opens_no_account(recorded, cli, tmp_path, flags, words):
    result = cli("client", recorded.kit("a").folder, "--data", recorded.data, "--out", tmp_path, *flags)
    assert (result.code, words in result.err, (tmp_path / ACCOUNT).exists()) == (2, True, False)


def test_class_names_that_only_the_data_gives_are_refused(tmp_path):
    box = Sandbox(tmp_path, "a", data={"name": None, "path": str(_numbered(tmp_path))})
    x = np.load(box.data)["x_train"]
    np.savez(box.data, x_train=x, y_train=np.resize(["cat", "dog"], len(x)))
    start(box)
    with pytest.raises(InputError, match="would tell of the data"):
        start(box, epsilon=3)


def _numbered(folder):
    np.savez(folder / "numbered.npz", x_train=np.zeros((40, 12, 12), np.uint8), y_train=np.arange(40) % 2)
    return folder / "numbered.npz"


def with_net(folder, layer):
    (folder / "net.py").write_text(NET.format(layer))
    return Sandbox(folder, "a", model={"factory": "net:net", "folder": str(folder)})


def test_doctor_and_client_refuse_batchnorm_with_the_fix(tmp_path, cli):
    box = with_net(tmp_path, "nn.BatchNorm1d(99)")
    arguments = box.kit("a").folder, "--data", box.data, "--epsilon", 3
    checks = {each["check"]: each for each in json.loads(cli("doctor", *arguments, "--json").out)["checks"]}
    assert checks["privacy"]["passed"] is False and "GroupNorm" in checks["privacy"]["fix"]
    assert "BatchNorm1d" in cli("client", *arguments).err
    assert not list(tmp_path.rglob(ACCOUNT))


@pytest.mark.parametrize(
    ("terms", "words"), [({"epsilon": 3}, "--amend"), ({"pin": "pins.toml"}, "model/net.py")]
)
def test_changed_code_is_refused_before_it_runs(tmp_path, monkeypatch, terms, words):
    monkeypatch.chdir(tmp_path)
    box = with_net(tmp_path, "nn.ReLU()")
    start(box, **{key: Path(value) if key == "pin" else value for key, value in terms.items()})
    with (box.kit("a").folder / "model" / "net.py").open("a") as code:
        code.write("open('it-ran', 'w').close()\n")
    with pytest.raises(InputError, match=words):
        start(box, tmp_path / "fresh")
    assert not (tmp_path / "it-ran").exists()


def test_compiled_code_beside_the_source_does_not_run(tmp_path):
    kit = with_net(tmp_path, "nn.ReLU()").kit("a")
    source, unchecked = kit.folder / "model" / "net.py", py_compile.PycInvalidationMode.UNCHECKED_HASH
    source.write_text(NET.format("nn.Tanh()"))
    py_compile.compile(source, invalidation_mode=unchecked)
    source.write_text(NET.format("nn.ReLU()"))
    assert isinstance(Task.of_site(kit).model[2], torch.nn.ReLU)


def test_a_changed_rate_is_in_the_receipts_with_its_time(recorded, site, tmp_path, cli):
    plain = site()
    ask(plain, recorded.train), ask(plain, recorded.train, training={"lr": 0.5})
    first, second = json.loads(cli("receipts", tmp_path / "out", "--json").out)["copies"]
    assert first["time"] < second["time"] and second["work"]["settings"]["lr"] == 0.5
    assert first["work"]["digests"]["settings"] != second["work"]["digests"]["settings"]
    assert f"{second['time'][11:19]}, round 1: lr is 0.5, not 0.03" in cli("receipts", tmp_path / "out").out


def test_a_ledger_that_hides_a_changed_rate_is_found_out(recorded, site, tmp_path, cli):
    ask(plain := site(), recorded.train)
    assert cli("receipts", tmp_path / "out", "--ledger", recorded.run).code == 0
    ask(plain, recorded.train, training={"lr": 0.5})
    result = cli("receipts", tmp_path / "out", "--ledger", recorded.run)
    assert (result.code, "other digests of the settings" in result.err) == (4, True)


def test_pinned_settings_are_held_until_the_file_is_edited(recorded, site, tmp_path):
    pins = tmp_path / "pins.toml"
    assert ask(site(pin=pins), recorded.train).has_content()
    pinned = site("another")  # the flag is left off
    assert "lr is 0.5, not 0.03" in ask(pinned, recorded.train, training={"lr": 0.5}).error.reason
    assert "proximal_mu is 9.0, not 0.0" in ask(pinned, recorded.train, proximal_mu=9.0).error.reason
    assert "config.extra is 1, not unset" in ask(pinned, recorded.train, extra=1).error.reason
    assert all(page.work.refused for page in find_pages(tmp_path / "another"))
    text = pins.read_text().replace("lr = 0.03", "lr = 0.5").replace('"config.seed"', "config.seed")
    pins.write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    assert ask(pinned, recorded.train, training={"lr": 0.5}, server_round=2).has_content()
    with pytest.raises(InputError, match="does not exist"):
        site(pin=tmp_path / "pnis.toml")
    pins.write_text("lr = 0.5")
    assert ask(pinned, recorded.train, training={"lr": 0.5}).has_error()
    with pytest.raises(InputError, match=r"belongs under \[settings\]"):
        site()


def test_the_manuals_pins_work_from_a_file_that_the_site_cannot_write(recorded, site, tmp_path, monkeypatch):
    def read_only(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("fedwitness.deployment.site.pins.write_atomically", read_only)
    text = dict(blocks("docs/how-to/site-terms.md"))["toml"]
    (pins := tmp_path / "pins.toml").write_text(re.sub("[0-9a-f]{64}", site().outline.code, text))
    pinned, usual = site(pin=pins), {"steps": None, "batch_size": 32, "lr": 0.01}
    assert "lr is 0.03, not 0.01" in ask(pinned, recorded.train).error.reason
    assert ask(pinned, recorded.train, training=usual).has_content()


PROJECT = """
[tool.flwr.app]
components = {serverapp = "pinned:server", clientapp = "pinned:client"}
config = {lr = 0.1}
"""
APP = """
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

client = ClientApp()
client.query()(lambda message, context: Message(RecordDict(), reply_to=message))
"""


@pytest.fixture
def app_kit(tmp_path, recorded):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "app" / "pinned.py").write_text(APP)
    provision(parse_settings({"app": {"path": "app"}}, tmp_path), tmp_path / "fed", recorded.address, ["a"])
    return type(recorded.kit("a")).open(tmp_path / "fed" / "kits" / "a")


def test_an_own_app_refuses_the_flag_and_says_how_to_use_opacus(app_kit, cli):
    for command in ("client", "doctor"):
        result = cli(command, app_kit.folder, "--epsilon", 3)
        assert result.code == 2 and "make_private_with_epsilon" in result.out + result.err


def test_an_own_apps_messages_without_a_model_are_recorded_and_pinned(app_kit, tmp_path, cli):
    def query(lr=0.1, **records):
        ours = ConfigRecord({"run": "", "run-config": json.dumps({"lr": lr})})
        content = RecordDict(
            {OUR_RECORD: ours} | {name: ConfigRecord(each) for name, each in records.items()}
        )
        return pinned(Message(content, 1, "query"), Context(1, 1, {}, RecordDict(), {}))

    with kits_app(app_kit) as (app, code), simulated_run():
        pinned = AppParticipant(app_kit, app, code, {}, tmp_path / "out", terms=Terms(pin=tmp_path / "pins"))
        pinned.prepare()
        assert query(config={"a.top": 5, "current_round": 1}).has_content()
        assert query(config={"a.top": 5, "current_round": 2}).has_content()
        assert "lr is 0.2, not 0.1" in query(0.2, config={"a.top": 5}).error.reason
        assert "config.a.top is unset, not 5" in query().error.reason
        assert "same name" in query(**{"config": {"a.top": 6}, "config.a": {"top": 5}}).error.reason
    errands = json.loads(cli("receipts", tmp_path / "out", "--json").out)["errands"]
    assert [bool(each["work"]["refused"]) for each in errands] == [False, False, True, True]
