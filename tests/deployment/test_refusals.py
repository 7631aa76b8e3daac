"""Refused keys and kits that run twice, at a real port on loopback, and the log's times."""

import logging
import re
import shutil
import sys
from base64 import b64encode
from contextlib import contextmanager

import httpx
import pytest
from deployment.federations import Sandbox

from fedwitness import release
from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.probe import HELLO, KEY_HEADER, Hello, Problem, credentials, greet, trusting
from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.coordinator.gate import Gate
from fedwitness.deployment.coordinator.link import Link
from fedwitness.deployment.coordinator.refusals import MOST_STRANGERS, Doorkeeper, Refusals
from fedwitness.deployment.coordinator.serving import public_port
from fedwitness.deployment.provisioning.folder import revoke
from fedwitness.errors import InputError
from fedwitness.evidence.activity import Activity
from fedwitness.evidence.fingerprint import fingerprint
from fedwitness.reports.terminal import progress, timed_log


@contextmanager
def port(box, run):
    gate = Gate(
        Link(LiveRoster(box.federation), run), None, lambda: 0, lambda _: Hello(outline="", delivered=False)
    )
    with public_port(gate, box.federation, Address.parse(box.address)):
        yield


def test_refused_keys_and_a_kit_that_runs_twice_reach_the_log_and_status(tmp_path, run, cli, caplog):
    box, other = Sandbox(tmp_path / "ours", sites="abc"), Sandbox(tmp_path / "other")
    shutil.copy(box.kit("a").authority, other.kit("a").authority)
    stranger = other.kit("a", address=box.address)
    revoke(box.federation, ["c"])
    with port(box, run):
        for kit in stranger, box.kit("c"):
            with pytest.raises(Problem):
                greet(kit)
        first, doctor, restarted = (box.kit("a") for _ in range(3))
        for kit in first, first, doctor, first, restarted, restarted, *[box.kit("b"), box.kit("b")] * 3:
            greet(kit)
    key = fingerprint(stranger.description.public_key)
    assert [(each.kind, each.site or each.key) for each in Refusals.of(run).incidents] == [
        ("unknown", key),
        ("revoked", "c"),
        ("twice", "b"),
    ]
    with port(box, run):  # a restart forgets nothing
        pass
    for text in caplog.text, cli("status", run).out:
        assert all(text.count(each) == 1 for each in (key, "c was refused", "kit of b was running twice"))


def test_a_stranger_cannot_speak_in_a_sites_name_or_words(tmp_path, run, caplog):
    box = Sandbox(tmp_path / "ours")
    kit = box.kit("a")
    as_a = credentials(box.kit("b")) | {KEY_HEADER: credentials(kit)[KEY_HEADER]}
    wordy = {KEY_HEADER: b64encode(b"\x1b[2Jevil\nevil\nevil" * 100).decode(), "x-forwarded-for": "evil"}
    with port(box, run), httpx.Client(verify=trusting(kit.authority), trust_env=False) as client:
        for headers in as_a, wordy, {KEY_HEADER: "evil"}, {}:
            assert client.post(f"https://{kit.address}{HELLO}", headers=headers).status_code == 401
    incidents = Refusals.of(run).incidents
    assert sum(each.count for each in incidents) == 4 and not any(each.site for each in incidents)
    assert "evil" not in caplog.text + (run / "refusals.json").read_text()


def test_a_flood_of_keys_takes_a_few_lines_and_hides_none_after_a_restart(tmp_path, caplog):
    def knock(doorkeeper, number):
        doorkeeper.refused_stranger(b64encode(b"-\n%s\n-" % b64encode(b"%d" % number)).decode(), "127.0.0.1")

    doorkeeper = Doorkeeper(tmp_path)
    for number in range(2000):
        knock(doorkeeper, number)
    record = doorkeeper.record()
    assert len(caplog.records) == len(record.incidents) == MOST_STRANGERS + 1
    assert sum(each.count for each in record.incidents) == 2000
    record.write(tmp_path / "refusals.json")
    knock(restarted := Doorkeeper(tmp_path), 5000)
    assert len(incidents := restarted.record().incidents) == MOST_STRANGERS + 1
    assert incidents[-1].key == fingerprint(b"5000".hex())


def test_a_release_cannot_take_the_name_of_a_site_that_is_yet_to_connect(run, tmp_path):
    Activity(rounds=3, members=["east"]).write(run / "status.json")
    with pytest.raises(InputError, match="has not connected"):
        release(run, "east", tmp_path / "c.safetensors", new_client=True)


def test_every_line_of_a_timed_log_has_one_time(capsys):
    with pytest.raises(KeyboardInterrupt), timed_log():
        progress("one\ntwo")
        print("three", "halves", file=sys.stderr)
        logging.lastResort.handle(logging.makeLogRecord({"msg": "four"}))
        raise KeyboardInterrupt
    lines = re.findall(r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00 (.*)$", capsys.readouterr().err, re.MULTILINE)
    assert lines == ["one", "two", "three halves", "four", "Stopping."]
