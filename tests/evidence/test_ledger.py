"""Properties of the ledger's reader and writer, apart from any run."""

import errno
import os

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import ledger as ledger_module
from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.entries import Checkpoint, Copy, Drop, RecordedBounds, Start
from fedwitness.evidence.head import head_path
from fedwitness.evidence.ledger import read_chain
from fedwitness.evidence.signing import signed

KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
PUBLIC = KEY.public_key()
START = Start(
    public_key=PUBLIC.public_bytes_raw().hex(),
    key_commitment="",
    settings={},
    input_shape=(4,),
    classes=2,
    tensors=[],
    trainable=[],
    bounds=RecordedBounds(
        update_clip=None, model_clip=None, model_clip_slope=0, model_clip_max=None, noise=0
    ),
    layout=None,
    files={},
)
NAMES = st.text(max_size=8) | st.sampled_from(['","kind":"copy","', '"model":1,', "a\r\nb", "\u2028", "a"])


def copy(client="a", model=0, mark_norm=1.0):
    return Copy(
        client=client, round=1, stage="train", model=model, digest="", marked=True, mark_norm=mark_norm
    )


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    path = tmp_path_factory.mktemp("ledger") / "ledger.jsonl"

    def write(*entries):
        writer = LedgerWriter.create(path, KEY)
        writer.append([START, *entries])
        return path, writer

    return write


@given(st.lists(st.builds(copy, NAMES, st.integers(0, 12)), min_size=1, max_size=8), NAMES)
def test_entries_read_back_and_are_found_whatever_the_names(write, copies, reason):
    decoys = [
        Drop(client=copies[0].client, round=1, stage="train", reason=reason),
        Checkpoint(model=1, round=1, digest="", rule="x", facts={"a": 0, "kind": "copy"}),
    ]
    path, writer = write(*decoys)
    written = writer.append(copies)
    found = read_chain(path, PUBLIC).of_kind(Copy)
    assert list(found) == written
    assert [(each.client, each.model) for each in found] == [(each.client, each.model) for each in copies]
    client, model = copies[0].client, copies[0].model
    assert found.where(client=client) == [each for each in written if each.client == client]
    assert found.where(model=model, marked=True) == [each for each in written if each.model == model]


@settings(max_examples=150)
@given(st.floats(0, 1), st.integers(0, 600), st.binary(max_size=4))
def test_no_edit_changes_what_is_read(write, place, removed, inserted):
    path, writer = write(copy("a"), copy("b"), copy("c"))
    content = path.read_bytes()
    at = int(place * len(content))
    path.write_bytes(content[:at] + inserted + content[at + removed :])
    try:
        lines = read_chain(path, PUBLIC).lines
    except EvidenceError:
        return
    assert lines == writer.chain.lines


def test_every_flipped_bit_is_noticed(write):
    path, _ = write(copy("a"), copy("b"))
    content = path.read_bytes()
    for at in range(len(content) - 1):  # any white space may end the last line
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        with pytest.raises(EvidenceError):
            read_chain(path, PUBLIC)


@given(
    st.binary() | st.sampled_from([b"[" * 100_000, b"null", b'{"public_key":1,"format":1e999}', b"\0" * 99])
)
def test_noise_is_refused(write, noise):
    path, _ = write()
    path.write_bytes(noise)
    with pytest.raises(EvidenceError):
        read_chain(path, PUBLIC)


@given(st.floats(0.01, 0.99), st.booleans())
def test_a_torn_last_line_is_dropped_unless_the_head_counts_it(write, kept, head_was_written):
    path, writer = write(copy("a"))
    length, head = path.stat().st_size, head_path(path).read_bytes()
    writer.append([copy("b")])
    os.truncate(path, length + int(kept * len(writer.last_line)))
    if not head_was_written:
        head_path(path).write_bytes(head)
        assert read_chain(path, PUBLIC).torn
    LedgerWriter.resume(path, KEY).append([copy("c")])
    chain = read_chain(path, PUBLIC)
    assert "".join(each.client for each in chain.of_kind(Copy)) == ("abc" if head_was_written else "ac")
    assert not chain.torn


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=8))
def test_writers_take_turns_and_go_over_what_a_killed_one_left(write, turns):
    path, _ = write()
    writers = [LedgerWriter.resume(path, KEY) for _ in range(3)]
    for at, (who, after_a_kill) in enumerate(turns):
        with path.open("ab") as file:
            file.write(b'{"index":' * after_a_kill)
        writers[who].append([copy(str(at))])
    chain = read_chain(path, PUBLIC)
    assert [each.client for each in chain.of_kind(Copy)] == list(map(str, range(len(turns))))
    assert not chain.torn


def test_a_writer_signs_nothing_on_top_of_a_strangers_line(write):
    path, writer = write()
    LedgerWriter(path, Ed25519PrivateKey.generate(), read_chain(path, PUBLIC), path.stat().st_size).append(
        [copy()]
    )
    with pytest.raises(EvidenceError, match="another program"):
        writer.append([copy()])


def test_resuming_a_shortened_ledger_changes_nothing(write):
    path, writer = write(copy("a"), copy("b"))
    shortened = path.read_bytes()[: -len(writer.last_line) - 50]
    path.write_bytes(shortened)
    with pytest.raises(EvidenceError, match="cut short"):
        LedgerWriter.resume(path, KEY)
    assert path.read_bytes() == shortened


def test_a_head_from_another_history_is_refused(write):
    path, _ = write(copy("a"))
    head = head_path(path).read_bytes()
    write(copy("b"))
    head_path(path).write_bytes(head)
    with pytest.raises(EvidenceError, match="rewritten"):
        read_chain(path, PUBLIC)


def test_a_failed_write_adds_nothing(write, monkeypatch):
    path, writer = write(copy("a"))
    before = path.read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", full)
        writer.append([copy("b")])
    with pytest.raises(ValidationError):
        writer.append([copy("b"), copy(mark_norm=float("nan"))])
    assert path.read_bytes() == before
    writer.append([copy("c")])
    assert [each.client for each in read_chain(path, PUBLIC).of_kind(Copy)] == ["a", "c"]


def test_an_entry_costs_one_sync_which_comes_before_the_head(write, monkeypatch):
    path, writer = write()
    head, seen = head_path(path).read_bytes(), []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append((path.read_bytes(), head_path(path).read_bytes())))
    writer.append([copy()])
    assert seen == [(path.read_bytes(), head)]


def test_an_overlong_line_is_refused(write, monkeypatch):
    path, _ = write(copy("a" * 2000))
    monkeypatch.setattr(ledger_module, "MAX_LINE_BYTES", 1500)
    with pytest.raises(EvidenceError, match="longer than"):
        read_chain(path, PUBLIC)


def test_a_signed_entry_of_an_unknown_kind_asks_for_an_upgrade(write):
    path, writer = write()
    body = f'{{"index":1,"previous":"{writer.chain.head}","time":"","kind":"later"}}'
    path.write_bytes(path.read_bytes() + signed(body.encode(), KEY) + b"\n")
    with pytest.raises(InputError, match="Upgrade"):
        read_chain(path, PUBLIC)


def test_the_thorough_check_finds_an_unsigned_line_under_a_signed_one(write):
    path, writer = write()
    LedgerWriter(path, Ed25519PrivateKey.generate(), writer.chain, path.stat().st_size).append([copy()])
    LedgerWriter(path, KEY, writer.chain, path.stat().st_size).append([copy()])
    with pytest.raises(EvidenceError, match="Line 2"):
        list(read_chain(path, PUBLIC).each_signed_entry())
