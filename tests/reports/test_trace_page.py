import hashlib
import html
import json
import re
import shlex

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from receipts import first_receipt
from reports.pages import read_page

from fedwitness.evidence.entries import Drop, Enrolment, Receipt
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.receipts import Delivery
from fedwitness.evidence.recording import Recorder
from fedwitness.reports.trace_page import write_trace_report
from fedwitness.server.release import release
from fedwitness.verification.statistics.scoring import Score
from fedwitness.verification.verdict import Findings, SuspectInfo, decide

HOSTILE = "<script>$\\x$</script>{{7*7}}"


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


def command_on(page):
    return shlex.split(html.unescape(re.search("<pre>(.*?)</pre>", page.read_text())[1]))


def test_an_outside_auditor_gets_a_page_whose_command_repeats_the_verdict(run, cli, page, monkeypatch):
    monkeypatch.chdir(page.parent)
    leak = release(run, "client-2", "-it's a $(leak); <b>.safetensors")
    cli("export", run, "--out", "the export")
    options = ["--run", "the export", "--public-key", run / "public-key.pem", "--error-bound", "1e-9"]
    outcome = cli("trace", *options, "--json", "--report", page, "--", leak)
    assert (outcome.code, json.loads(outcome.out)["accused"]) == (0, ["client-2"])

    evidence, text = Evidence.open(run), read_page(page)
    for fact in (
        "copy given to client-2",
        "once in a billion",
        hashlib.sha256(leak.read_bytes()).hexdigest(),
        evidence.chain.head,
        evidence.copies.line(-1).decode(),
        "holds no receipt",
        "that the examiner supplied",
    ):
        assert fact in text
    assert evidence.keys.secret.hex() not in text and "<img" not in page.read_text()
    program, *arguments = command_on(page)
    assert program == "fedwitness"
    assert cli(arguments[0], "--json", *arguments[1:]).out == outcome.out


def test_a_receipt_is_cited_and_triggers_are_shown_on_request(run, cli, page):
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    with Recorder(run) as recorder:
        recorder.record(Enrolment(client=HOSTILE, row=4, public_key=public.hex()))
    leak = release(run, HOSTILE, page.parent / "leak")
    release(run, HOSTILE, page.parent / "the same again")
    with Recorder(run) as recorder:
        copy = recorder.copies[-1]
        signature = first_receipt(Delivery.of(recorder.start.public_key, copy), key)
        recorder.record(Receipt(client=HOSTILE, entry=copy.index, site_signature=signature))
    assert cli("trace", leak, "--run", run, "--report", page, "--show-triggers").code == 0
    text = read_page(page)
    assert f"signed with the key of {HOSTILE}" in text and "who made this key" in text
    assert signature in text and "holds no receipt" not in text
    assert page.read_text().count("<img") == 6


def test_a_page_that_names_nobody_cites_no_delivery(shared_run, cli, page):
    suspects = [shared_run / "global.safetensors", shared_run / "ledger.head"]
    assert cli("trace", *suspects, "--run", shared_run, "--report", page, "--show-triggers").code == 2
    text = read_page(page)
    assert "This accuses nobody" in text and "Not examined" in text and "stored with the evidence" in text
    assert "record of delivery" not in text and "<img" not in page.read_text()


def test_two_thousand_clients_fit_a_small_page(run, page):
    with Recorder(run) as recorder:
        recorder.record_all(Enrolment(client=f"site-{row}", row=row) for row in range(4, 2000))
        recorder.record(Drop(client="client-1", round=2, stage="train", reason="no reply arrived"))
    evidence = Evidence.open(run)
    scores = [
        Score(copy, z, "", "measured", 30, z)
        for copy, z in zip(evidence.copies.where(round=2), [90, 40, 1, 2], strict=True)
    ]
    verdict = decide([Findings(evidence, scores, 10**6, True)], SuspectInfo("an endpoint"))
    write_trace_report(page, [verdict], [evidence], ["fedwitness"])
    text = read_page(page)
    assert "known only by its answers" in text
    assert "named (2)" in text and "not named (1,998)" in text
    assert "using the reply that client-0 sent" in text and "no reply arrived" in text
    assert page.stat().st_size < 400_000
