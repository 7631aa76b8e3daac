"""Transcripts as people save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwitness import InputError
from fedwitness.verification.text import transcript
from fedwitness.verification.text.transcript import as_exchange, read_transcript

ASKED = [{"role": "user", "content": "Où\u2028?"}]
LINE = json.dumps({"prompt": ASKED, "reply": "Ici."}, ensure_ascii=False)
JSON = st.recursive(
    st.none() | st.floats() | st.sampled_from(["user", "assistant", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["prompt", "reply", "messages", "role", "content", "logprobs", "text"]), inner
        )
    ),
    max_leaves=10,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n"])
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding, end):
    (path := tmp_path / "a.jsonl").write_bytes((LINE + end + LINE).encode(encoding))
    assert read_transcript(path) == [as_exchange((ASKED, "Ici."))] * 2


@pytest.mark.parametrize(
    "line",
    [
        {"messages": [*ASKED, {"role": "assistant", "content": "Ici."}], "id": 7},
        {"messages": ASKED, "response": "Ici."},
        {
            "prompt": [{"role": "user", "content": [{"type": "text", "text": "Où\u2028?"}]}],
            "completion": "Ici.",
        },
        [ASKED, "Ici."],
    ],
)
def test_the_usual_forms_are_one_exchange(line):
    assert as_exchange(line) == as_exchange(json.loads(LINE))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (LINE[:-5].encode(), "not JSON, or is cut short"),
        (b"[" * 100_000, "not JSON"),
        (b'{"prompt": "a"}', "needs a prompt"),
        (b'{"prompt": [], "reply": "b"}', "needs a prompt"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "needs a prompt"),
        (b'{"prompt": "a", "reply": "b", "logprobs": [1]}', "its logprobs cannot be read"),
        ('{"prompt": "é"}'.encode("cp1252"), "Save the file as UTF-8"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named(tmp_path, bad, cause):
    (path := tmp_path / "a.jsonl").write_bytes(f"{LINE}\n\n".encode() + bad)
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read_transcript(path)


def test_too_large_a_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(transcript, "MOST_BYTES", 10)
    (path := tmp_path / "a.jsonl").write_text(LINE)
    with pytest.raises(InputError, match="larger than"):
        read_transcript(path)


@given(JSON)
def test_any_json_is_an_exchange_that_can_be_saved_or_is_refused(value):
    try:
        exchange = as_exchange(value)
    except ValueError as error:
        assert str(error).startswith("it")
    else:
        assert as_exchange(json.loads(exchange.model_dump_json())) == exchange
