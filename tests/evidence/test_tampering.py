"""One short test for each way to tamper with a run folder, as `fedwitness ledger verify` sees it."""

import json
import shutil

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.entries import FORMAT, Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder, load_signing_key
from fedwitness.evidence.signing import signed


@pytest.fixture
def refusal(cli, run):
    def verify(*options):
        outcome = cli("ledger", "verify", run, *options)
        assert (outcome.code, outcome.out) == (4, "")
        return outcome.err

    return verify


def lines_of(run):
    return (run / "ledger.jsonl").read_bytes().splitlines(keepends=True)


def rewrite(run, lines):
    (run / "ledger.jsonl").write_bytes(b"".join(lines))


def another_key(run):
    key = Ed25519PrivateKey.generate()
    pem = key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    (run / "public-key.pem").write_bytes(pem)
    return key


def test_an_untouched_run_verifies(cli, shared_run):
    outcome = cli("ledger", "verify", shared_run, "--json", "--public-key", shared_run / "public-key.pem")
    (result,) = json.loads(outcome.out)["ledgers"]
    assert outcome.code == 0 and json.loads(outcome.out)["intact"]
    assert (result["rounds"], result["clients"], result["copies"], result["models"]) == (3, 4, 12, 4)
    assert result["entries"] == len(lines_of(shared_run))


def test_an_edited_line_is_named(run, refusal):
    lines, copy = lines_of(run), Evidence.open(run).copies.where(client="client-1")[1]
    lines[copy.index] = lines[copy.index].replace(b"client-1", b"client-2")
    rewrite(run, lines)
    assert f"Line {copy.index + 1} of the ledger was changed" in refusal()


def test_an_edited_last_line(run, refusal):
    *rest, last = lines_of(run)
    rewrite(run, [*rest, last.replace(b'"round":3', b'"round":4')])
    assert f"Line {len(rest) + 1} of the ledger was changed" in refusal()


def test_a_deleted_line(run, refusal):
    lines = lines_of(run)
    rewrite(run, lines[:5] + lines[6:])
    assert "chain breaks at line 6" in refusal()


def test_reordered_lines(run, refusal):
    lines = lines_of(run)
    lines[5], lines[6] = lines[6], lines[5]
    rewrite(run, lines)
    assert "chain breaks at line 6" in refusal()


def test_an_added_line(run, refusal):
    lines = lines_of(run)
    rewrite(run, [*lines, b'{"kind":"copy"}\n'])
    assert f"Line {len(lines) + 1} of the ledger was changed or added" in refusal()


def test_a_truncated_ledger(run, refusal):
    rewrite(run, lines_of(run)[:-2])
    assert "cut short" in refusal()


def test_a_ledger_line_cannot_stand_in_for_the_head(run, refusal):
    lines = lines_of(run)[:-2]
    rewrite(run, lines)
    (run / "ledger.head").write_bytes(lines[-1])
    assert "ledger.head is damaged" in refusal()


@pytest.mark.parametrize(
    "name",
    [
        "ledger.jsonl",
        "ledger.head",
        "public-key.pem",
        "global.safetensors",
        "models/000001.safetensors",
        "secrets/mark.key",
        "secrets/triggers.safetensors",
    ],
)
@pytest.mark.parametrize("damage", ["delete", "empty", "flip"])
def test_a_lost_or_damaged_file(run, refusal, name, damage):
    content = bytearray((run / name).read_bytes())
    content[min(40, len(content) // 2)] ^= 0x40
    (run / name).write_bytes(content if damage == "flip" else b"")
    if damage == "delete":
        (run / name).unlink()
    assert ("ledger" if name.startswith("ledger") else name) in refusal()


def test_a_swapped_marking_key(run, refusal):
    (run / "secrets/mark.key").write_text("ab" * 32)
    assert "not the one that the ledger committed to" in refusal()


def test_a_swapped_public_key(run, shared_run, refusal):
    another_key(run)
    assert "signed with another key" in refusal()
    assert "public-key.pem is not the key" in refusal("--public-key", shared_run / "public-key.pem")


def test_every_swapped_model_is_named(run, cli):
    for name in ("models/000001.safetensors", "models/000002.safetensors", "global.safetensors"):
        shutil.copy(run / "models/000000.safetensors", run / name)
    outcome = cli("ledger", "verify", run, "--json")
    result = json.loads(outcome.out)
    assert (outcome.code, result["intact"], len(result["problems"])) == (4, False, 3)
    assert "000002.safetensors is not the model that the ledger records" in result["problems"][2]


def test_a_ledger_signed_afresh_with_another_key(run, shared_run, cli, refusal):
    start, *rest = Evidence.open(run).entries
    key = another_key(run)
    start = start.model_copy(update={"public_key": key.public_key().public_bytes_raw().hex()})
    LedgerWriter.create(run / "ledger.jsonl", key).append([start, *rest])
    assert "signing.key is not the key" in refusal()
    assert "signed with another key" in refusal("--public-key", shared_run / "public-key.pem")


def test_flattering_metrics(run, refusal):
    rows = [
        json.loads(line) | {"accuracy": 0.999} for line in (run / "metrics.jsonl").read_text().splitlines()
    ]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert "another accuracy than the ledger" in refusal()


def test_a_signed_copy_for_someone_never_enrolled(run, refusal):
    with Recorder(run) as recorder:
        recorder.record(
            Copy(client="x", round=3, stage="train", model=3, digest="", marked=True, mark_norm=1)
        )
    assert "names a client or model that no earlier line has" in refusal()


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.rstrip(),
        lambda text: text + b"\n\n",
    ],
    ids=["crlf", "bom", "no-final-newline", "blank-lines"],
)
def test_an_editors_habits_are_not_tampering(run, cli, convert):
    before = cli("ledger", "verify", run)
    for name in ("ledger.jsonl", "ledger.head", "secrets/mark.key", "public-key.pem", "metrics.jsonl"):
        (run / name).write_bytes(convert((run / name).read_bytes()))
    assert before.code == 0
    assert cli("ledger", "verify", run) == before
    with Recorder(run) as recorder:
        recorder.enrol("late")
    assert "late" in Evidence.open(run).clients


def test_a_moved_folder(run, cli, tmp_path):
    moved = run.rename(tmp_path / "déplacé [1]")
    assert cli("ledger", "verify", moved).code == 0


def test_a_newer_format_is_not_called_tampering(run, cli, refusal):
    first, *rest = lines_of(run)
    newer = first.replace(b'"format":%d' % FORMAT, b'"format":%d' % (FORMAT + 1))
    rewrite(run, [newer, *rest])
    assert "Line 1 of the ledger was changed" in refusal()
    body = newer[: newer.rindex(b',"signature"')] + b"}"
    rewrite(run, [signed(body, load_signing_key(run / "secrets/signing.key")) + b"\n", *rest])
    outcome = cli("ledger", "verify", run)
    assert outcome.code == 2 and "Upgrade" in outcome.err


def test_unusable_input_is_not_called_tampering(shared_run, cli, tmp_path):
    assert cli("ledger", "verify", tmp_path).code == 2
    assert cli("ledger", "verify", shared_run, "--public-key", shared_run / "ledger.head").code == 2
