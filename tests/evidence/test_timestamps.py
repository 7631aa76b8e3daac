"""Timestamps from a local authority, and the other records that bind a ledger."""

import json

import pytest
from asn1crypto import parser, tsp
from authority import authority, openssl
from cryptography.hazmat.primitives.asymmetric import ec
from receipts import first_receipt
from runs import small_settings

from fedwitness import release, simulate
from fedwitness.deployment.common.site_keys import as_hex
from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.bindings import UNBOUND, bindings, delivery
from fedwitness.evidence.entries import Enrolment, Receipt
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.receipts import SignedHead
from fedwitness.evidence.recording import Recorder, load_signing_key
from fedwitness.evidence.timestamps import timestamps_of
from fedwitness.server.issuer import Issuer
from fedwitness.server.signatures import Signatures


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with authority(tmp_path_factory.mktemp("authority")) as server:
        openssl(folder := server.root.parent, "genrsa -out rsa.key 2048")
        words = "req -x509 -config /dev/null -key rsa.key -CA root.pem -CAkey root.key"
        words += " -addext subjectKeyIdentifier=hash"
        for name, use in {
            "rsa": "critical,timeStamping",
            "web": "critical,serverAuth",
            "both": "timeStamping",
        }.items():
            openssl(folder, f"{words} -subj /CN={name} -out {name}.pem -addext extendedKeyUsage={use}")
        yield server


@pytest.fixture
def clock(running):
    running.asked, running.edit = [], lambda answer: (200, answer)
    return running


def test_a_head_is_stamped_once_and_openssl_agrees(run, clock, cli):
    for _ in range(2):
        assert (
            "CN=Clock"
            in cli("ledger", "timestamp", run, "--url", clock.url, "--timestamp-ca", clock.root).out
        )
    (token,) = (run / "timestamps").iterdir()
    head = Evidence.open(run).chain.head
    assert len(clock.asked) == 1 and bytes.fromhex(head) in clock.asked[0]
    assert b"OK" in openssl(run, f"ts -verify -digest {head} -in {token} -CAfile {clock.root}")
    (ledger,) = json.loads(cli("ledger", "verify", run, "--json", "--timestamp-ca", clock.root).out)[
        "ledgers"
    ]
    assert ledger["timestamps"] == 1
    other = cli("ledger", "verify", run, "--timestamp-ca", clock.root.with_name("other.pem"))
    assert (other.code, "do not vouch" in other.err) == (4, True)


def signed_anew(folder, options, status=0, root_first=True):
    """An edit that has `openssl cms` sign the same facts, with `options`, and lists the root too."""

    def edit(answer):
        facts = bytes(
            tsp.TimeStampResp.load(answer)["time_stamp_token"]["content"]["encap_content_info"]["content"]
        )
        words = "cms -sign -binary -nodetach -cades -econtent_type id-smime-ct-TSTInfo -outform DER"
        token = openssl(folder, f"{words} -certfile root.pem {options}", facts)
        # Both orders are tried, so one of them is not DER's.
        pair = [openssl(folder, f"x509 -outform DER -in {name}") for name in ("root.pem", options.split()[1])]
        first, second = pair if root_first else pair[::-1]
        token = token.replace(second + first, first + second)
        assert first + second in token
        return 200, parser.emit(0, 1, 16, tsp.PKIStatusInfo({"status": status}).dump() + token)

    return edit


@pytest.mark.parametrize(
    ("options", "changes", "code"),
    [
        ("-signer tsa.pem -inkey tsa.key", {}, 0),
        ("-signer tsa.pem -inkey tsa.key", {"root_first": False}, 0),
        ("-signer tsa.pem -inkey tsa.key", {"status": 1}, 0),
        ("-signer tsa.pem -inkey tsa.key -stream", {}, 0),
        ("-signer tsa.pem -inkey tsa.key -md sha512", {}, 0),
        ("-signer rsa.pem -inkey rsa.key -keyid", {}, 0),
        ("-signer rsa.pem -inkey rsa.key -md sha1", {}, 0),
        ("-signer rsa.pem -inkey rsa.key -keyopt rsa_padding_mode:pss", {}, 0),
        ("-signer tsa.pem -inkey tsa.key", {"status": 2}, 2),
        ("-signer web.pem -inkey rsa.key", {}, 2),
        ("-signer both.pem -inkey rsa.key", {}, 2),
    ],
    ids=str,
)
def test_every_form_of_answer_that_the_standard_allows_is_taken(run, clock, cli, options, changes, code):
    clock.edit = signed_anew(clock.root.parent, options, **changes)
    outcome = cli("ledger", "timestamp", run, "--url", clock.url, "--timestamp-ca", clock.root)
    assert (outcome.code, len(list(run.glob("timestamps/*")))) == (code, code == 0), outcome.err
    assert "Cannot reach" not in outcome.err
    assert cli("ledger", "verify", run, "--timestamp-ca", clock.root).code == 0


def test_an_operator_who_rewrites_or_cuts_a_stamped_ledger_is_caught(run, clock, cli):
    cli("ledger", "timestamp", run, "--url", clock.url)
    start, *rest = Evidence.open(run).entries
    key = load_signing_key(run / "secrets/signing.key")
    for entries, problem in [
        ([*rest[:-1], rest[-1].model_copy(update={"seconds": 1.0})], "rewritten since"),
        (rest[:-1], "cut short"),
    ]:
        LedgerWriter.create(run / "ledger.jsonl", key).append([start, *entries])
        outcome = cli("ledger", "verify", run)
        assert (outcome.code, problem in outcome.err) == (4, True)


def test_a_backdated_timestamp_fails_its_signature(run, clock, cli):
    cli("ledger", "timestamp", run, "--url", clock.url)
    (token,), (stamped,) = (run / "timestamps").iterdir(), timestamps_of(Evidence.open(run), [])
    moment = stamped.time.strftime("%Y%m%d%H%M%S").encode()
    token.write_bytes(token.read_bytes().replace(moment, b"2001" + moment[4:]))
    assert cli("ledger", "verify", run, "--timestamp-ca", clock.root).code == 4


@pytest.mark.parametrize(
    "answer", [(500, b""), (302, b""), (200, b"<html>"), (200, bytes(2 << 20)), "old"], ids=range(5)
)
def test_a_bad_answer_is_refused_and_nothing_is_stored(run, clock, cli, answer):
    if answer == "old":
        cli("ledger", "timestamp", run, "--url", clock.url)
        (token,) = (run / "timestamps").iterdir()
        answer = 200, token.read_bytes()
        token.unlink()
    clock.edit = lambda _: answer
    outcome = cli("ledger", "timestamp", run, "--url", clock.url.replace("//", "//user:hunter2@"))
    assert (outcome.code, "hunter2" in outcome.err, list(run.glob("timestamps/*"))) == (2, False, [])


def test_a_run_is_stamped_as_it_goes_and_outlasts_its_authority(clock, tmp_path, caplog):
    table = {"timestamp_url": clock.url, "timestamp_seconds": 0}
    settings = small_settings(rounds=2, clients={"count": 2}, data={"train_limit": 64}, evidence=table)
    evidence = Evidence.open(simulate(settings, tmp_path / "run"))
    first, *later = (each.line - 1 for each in timestamps_of(evidence, []))
    start, *rounds = (each.index for each in evidence.checkpoints)
    assert start <= first < evidence.copies[0].index and later == rounds
    assert b"127.0.0.1" not in evidence.entries.line(0)
    clock.edit = lambda _: (503, b"")
    simulate(settings.model_copy(update={"rounds": 3}), tmp_path / "run", resume=True)
    assert (Evidence.open(tmp_path / "run").latest.round, "has no timestamp" in caplog.text) == (3, True)


def test_a_report_and_a_bundle_say_from_when_the_entry_is_bound(run, clock, cli, tmp_path):
    leak, page = release(run, "client-1", tmp_path / "leak.safetensors"), tmp_path / "page.html"
    cli("ledger", "timestamp", run, "--url", clock.url)
    moment = timestamps_of(Evidence.open(run), [])[0].moment
    trusted = "--timestamp-ca", clock.root
    stated = "--examiner", "<b>Ex</b>", "--case", "7/26", "--found-where", "a forum", "--found-when", "in May"
    assert (
        cli("trace", leak, "--run", run, "--report", page, "--bundle", tmp_path / "b", *trusted, *stated).code
        == 0
    )
    assert all(text in page.read_text() for text in (moment, "&lt;b&gt;Ex", "7/26", "a forum", "in May"))
    check = "check-verdict", tmp_path / "b", leak, "--public-key", run / "public-key.pem", "--json"
    for options, words in [(trusted, "was checked"), ((), "NOT checked")]:
        (said,) = json.loads(cli(*check, *options).out)["verdicts"][0]["bindings"]
        assert moment in said and words in said
    assert cli(*check, "--timestamp-ca", clock.root.with_name("other.pem")).code == 4


@pytest.mark.parametrize(
    ("maker", "covers", "words", "bound"),
    [
        ("site", True, "site made this key itself", True),
        ("site", False, "site made this key itself", False),
        ("operator", True, "The operator made this key", False),
        (None, True, "does not say who made", False),
    ],
)
def test_only_a_receipt_for_the_line_under_a_sites_own_key_binds_it(run, cli, maker, covers, words, bound):
    key = ec.generate_private_key(ec.SECP384R1())
    with Recorder(run) as recorder:
        recorder.record(
            Enrolment(client="site", row=4, public_key=as_hex(key.public_key()), key_made_by=maker)
        )
        Issuer(recorder, recorder.architecture.build()).issue("site", 3, "release")
        signatures, copy = Signatures(recorder), recorder.copies[-1]
        head = SignedHead.model_validate_json(signatures.ask("site")["head"])
        signature = head.receipt(key) if covers else first_receipt(head.delivery, key)
        assert signatures.collect("site", {str(copy.index): signature}) == covers
        if not covers:  # as a stored ledger holds it
            recorder.record(Receipt(client="site", entry=copy.index, site_signature=signature))
        assert recorder.of_kind(Receipt)[0].covers_ledger == covers
        assert words in delivery(recorder, copy)
        assert (UNBOUND not in bindings(recorder, copy, [])) == bound
    assert cli("ledger", "verify", run).code == 0
    start, *rest = Evidence.open(run).entries
    rest[copy.index - 1] = copy.model_copy(update={"mark_norm": 1.0})
    LedgerWriter.create(run / "ledger.jsonl", load_signing_key(run / "secrets/signing.key")).append(
        [start, *rest]
    )
    assert ("was not signed by site" in cli("ledger", "verify", run).err) == covers
