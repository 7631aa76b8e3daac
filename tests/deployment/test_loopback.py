"""Whole deployments on loopback: TLS, node authentication and Flower's own SuperNodes."""

import threading
import time
from types import SimpleNamespace

import pytest
from deployment.federations import PATIENCE, QUICK, Sandbox, in_background, outcome_of, wait_until
from deployment.hand_node import HandNode
from runs import SMALL
from starlette.exceptions import HTTPException

from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.coordinator.gate import Gate
from fedwitness.deployment.coordinator.status import status
from fedwitness.deployment.provisioning.folder import provision, revoke
from fedwitness.deployment.site import watch
from fedwitness.deployment.site.participant import Participant
from fedwitness.deployment.site.running import take_part
from fedwitness.deployment.site.supernode import free_port
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Copy, Drop, Receipt
from fedwitness.server import exchange
from fedwitness_benchmarks.lab import SERVER, open_lab

pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern")  # from Flower's bundler

CONFIG = {"data": SMALL["data"] | QUICK["data"], "training": QUICK["training"]}
# A site's training stalls for as long as the file `hold` lies in the lab's folder.
HOLDING_MODEL = """
import sys
import time
from pathlib import Path

from torch import nn


class Net(nn.Sequential):
    def forward(self, x):
        while self.training and (Path(sys.argv[2]).parents[2] / "hold").exists():
            time.sleep(0.05)
        return super().forward(x)


def make():
    return Net(nn.Flatten(), nn.Linear(144, 128), nn.ReLU(), nn.Linear(128, 10))
"""


def test_the_commands_finish_a_run_though_a_site_and_the_server_are_killed(cli):
    config = CONFIG | {"rounds": 10_000, "model": {"factory": "lab_model:make"}}
    with open_lab(config, ["a", "b"], model_code=HOLDING_MODEL) as lab:
        hold = lab.folder / "hold"

        def hold_a_in_mid_round():
            hold.touch()
            book = next(lab.kit("a").glob("received/*/receipts.jsonl"))

            def is_held():  # the site has signed for a copy that it cannot have answered
                signed, rounds = book.read_bytes().count(b"\n"), lab.finished_rounds
                time.sleep(1)
                return signed == book.read_bytes().count(b"\n") > rounds == lab.finished_rounds

            lab.wait_until(is_held, "a was held")

        lab.start_all()
        lab.wait_until(lambda: lab.finished_rounds, "a round ended")
        second = cli("server", lab.config_file, "--federation", lab.federation, "--out", lab.run)
        assert (second.code, "Another fedwitness process" in second.err) == (2, True)
        second = cli("client", lab.kit("a"), "--data", lab.data("a"))
        assert (second.code, "Another `fedwitness client`" in second.err) == (2, True)

        hold_a_in_mid_round()
        held = lab.finished_rounds + 1
        lab.kill("a")
        HandNode(Kit.open(lab.kit("a"))).api.close()  # a long heartbeat, in case the restart is slow
        hold.unlink()
        lab.start("a")
        lab.wait_until(lambda: lab.finished_rounds >= held, "the round ended")
        assert not lab.entries("drop")

        hold_a_in_mid_round()
        lab.kill(SERVER)
        hold.unlink()
        with (lab.run / "ledger.jsonl").open("ab") as ledger:
            ledger.write(b'{"index":99,"previous":"3f')
        lab.configure(rounds=lab.finished_rounds + 1)
        lab.start(SERVER)
        lab.wait_for_exit()

        assert len(lab.entries("enrolment")) == 2
        assert lab.audit()["traced"] >= 2 * (lab.config["rounds"] + 1) + 1
        assert "The final model is" in lab.log("a")
        (own_record,) = lab.kit("a").glob("received/*/public-key.pem")
        assert own_record.read_bytes() == (lab.run / "public-key.pem").read_bytes()


class Straggler(Participant):
    """Sits on its first copy until it is let go."""

    go = None

    def __call__(self, message, context):
        reply = super().__call__(message, context)
        assert self.go.wait(PATIENCE)
        return reply


def test_waiting_a_straggler_a_late_joiner_and_a_revocation(tmp_path, monkeypatch):
    box = Sandbox(
        tmp_path, deployment={"min_sites": 1, "gather_seconds": PATIENCE, "round_timeout": PATIENCE}
    )
    slow, sites = box.participant("b", Straggler), {}
    slow.go = threading.Event()
    # The deadline passes when the test says so, however slow the machine is.
    skipped = [0.0]
    monkeypatch.setattr(exchange, "time", SimpleNamespace(monotonic=lambda: skipped[0], sleep=time.sleep))

    def is_connected(name):
        return any((site["name"], site["state"]) == (name, "connected") for site in status(box.run)["sites"])

    def between_rounds(checkpoint):
        if checkpoint.round == 1:
            slow.go.set()
            provision(box.settings, box.federation, sites=["c"])
            sites["c"] = box.start_site(box.participant("c"))
            wait_until(lambda: is_connected("c"))
        elif checkpoint.round == 2:
            revoke(box.federation, ["a"])
            with pytest.raises(InputError, match="has revoked a"):
                sites["a"].result(PATIENCE)

    monkeypatch.setattr(watch, "EVERY_SECONDS", 0)
    server = box.start_server(on_round=between_rounds)
    wait_until(lambda: "round 1 needs more sites (0 of 1): waiting for a, b" in box.said or server.done())
    sites["a"] = box.start_site(box.participant("a"))
    wait_until(lambda: status(box.run)["waiting_for"] == ["b"])
    assert not box.entries(Copy)
    sites["b"] = box.start_site(slow)
    wait_until(lambda: box.entries(Receipt) and any((box.folder / "b").glob("*/receipts.jsonl")))
    wait_until(lambda: status(box.run)["waiting_for"] == ["b"])
    skipped[0] += PATIENCE + 1

    assert server.result(PATIENCE) == {}
    assert box.contributors() == [{"a"}, {"a", "b", "c"}, {"b", "c"}]
    assert [(drop.client, drop.round) for drop in box.entries(Drop)] == [("b", 1)]
    assert len(box.entries(Receipt)) == len(box.entries(Copy))  # the straggler's came a round late
    assert all(sites[name].result(PATIENCE).name == "model.safetensors" for name in "bc")
    assert not any((box.folder / "a").glob("*/model.safetensors"))
    box.check("a", "b", "c")


def test_flwr_run_starts_the_same_run(monkeypatch):
    monkeypatch.setattr(watch, "LAST_PATIENCE", 0)
    with open_lab(CONFIG | {"rounds": 1}, ["a"]) as lab:
        control = free_port()
        lab.start(SERVER, "--control-port", control)
        lab.wait_until(lambda: "Listening" in lab.log(SERVER), "the server listened")
        participant = Participant(
            Kit.open(lab.kit("a")), lab.data("a"), lab.kit("a") / "received", "cpu", True
        )
        site = in_background(take_part, participant, PATIENCE)
        lab.flwr(f"127.0.0.1:{control}", "run", lab.federation / "app")
        lab.wait_until(
            lambda: len(lab.entries("receipt")) == 2 or site.done(), "the final model was signed for"
        )
        lab.processes[SERVER].terminate()
        assert lab.processes[SERVER].wait(PATIENCE) == 143
        assert site.result(PATIENCE) == participant.final_model
        assert lab.audit() == {"rounds": 1, "recorded": 2, "receipts": 2, "traced": 2}


def test_a_site_comes_back_after_an_error_that_flower_does_not_retry(tmp_path, monkeypatch):
    box, hold, faults = Sandbox(tmp_path, rounds=1), Gate._hold, [HTTPException(500)]

    async def fail_once(*arguments):
        if faults:
            raise faults.pop()
        await hold(*arguments)

    monkeypatch.setattr(Gate, "_hold", fail_once)
    assert outcome_of(box.start_server(), *(box.start_site(box.participant(name)) for name in "ab")) == {}
    assert not faults and box.contributors() == [{"a", "b"}]
