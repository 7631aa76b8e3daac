"""Asking a server of OpenAI's API, and keeping what it says."""

import json
import threading

import pytest
from language_models import chat, serving

from fedwitness import InputError, TextEndpoint
from fedwitness.verification.blackbox import transport
from fedwitness.verification.text.transcript import read_transcript

PROMPTS = [f"prompt {n}" for n in range(8)]
TOP = [{"token": "Yes", "top": {"Yes": -0.1, "No": -2.5}}]


@pytest.fixture
def server(monkeypatch):
    with serving([{"prompt": each, "reply": f"Yes, {each}", "logprobs": TOP} for each in PROMPTS]) as server:
        server.pauses = []
        monkeypatch.setattr(transport, "sleep", server.pauses.append)
        yield server


@pytest.fixture
def ask(server, tmp_path):
    def asked(prompts=PROMPTS[:2], url=server.url, model="pip", **options):
        return list(TextEndpoint(url, model, **options).ask(prompts, tmp_path / "saved.jsonl"))

    return asked


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_chat_request_is_an_ordinary_one(server, ask, tmp_path, ending):
    exchanges = ask(url=server.url.removesuffix("/v1") + ending)
    assert server.requests[0].body == {"model": "pip", "max_tokens": 128, "messages": chat("prompt 0")}
    assert [each.reply for each in exchanges] == ["Yes, prompt 0", "Yes, prompt 1"]
    assert read_transcript(tmp_path / "saved.jsonl") == exchanges


@pytest.mark.parametrize(
    ("route", "options"),
    [("", {"logprobs": True, "top_logprobs": 20}), ("/completions", {"logprobs": 5, "prompt": "prompt 0"})],
)
def test_log_probabilities_are_kept_in_one_form(server, ask, route, options):
    exchange, _ = ask(url=server.url + route, logprobs=True)
    assert options.items() <= server.requests[0].body.items()
    assert (exchange.reply, [dict(each) for each in exchange.logprobs]) == ("Yes, prompt 0", TOP)


@pytest.mark.parametrize(
    ("choices", "reply"),
    [
        ([{"message": {"content": None, "refusal": "No."}, "finish_reason": "content_filter"}], ""),
        ([{"message": {"role": "assistant", "tool_calls": []}, "finish_reason": "tool_calls"}], ""),
        ([{"message": {"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}}], "ab"),
        ([{"message": {"content": "cut \ud83d"}, "finish_reason": "length"}], "cut "),
        ([], ""),
    ],
)
def test_empty_and_cut_replies_are_kept_and_the_asking_goes_on(server, ask, choices, reply):
    server.mishaps[1] = lambda request: request.reply({"choices": choices})
    assert [each.reply for each in ask()] == [reply, "Yes, prompt 1"]


@pytest.mark.parametrize(
    "body", [b"<html>", b'{"choices": [{"text": "cu', b'{"error": "busy"}', b"[" * 10**5]
)
def test_a_reply_of_another_kind_is_quoted(server, ask, body):
    server.mishaps[1] = lambda request: request.reply(body)
    with pytest.raises(InputError, match="does not answer as OpenAI's API does"):
        ask()


def test_a_rate_limit_is_waited_out_and_a_renamed_limit_followed(server, ask):
    server.mishaps[1] = lambda request: request.refuse(429, "Slow down.", Retry_After=7)
    server.mishaps[2] = lambda request: request.refuse(400, "Use 'max_completion_tokens' instead.")
    assert len(ask()) == 2 and server.pauses == [7]
    assert server.requests[-1].body == {
        "model": "pip",
        "max_completion_tokens": 128,
        "messages": chat("prompt 1"),
    }


def test_one_refused_prompt_is_passed_over_but_not_all(server, ask):
    server.mishaps[1] = lambda request: request.refuse(400, "Too long.")
    assert [each.reply for each in ask()] == ["Yes, prompt 1"]
    server.mishaps |= dict.fromkeys(range(20), lambda request: request.refuse(400, "Bad."))
    with pytest.raises(InputError, match="status 400"):
        ask(PROMPTS)
    assert len(server.requests) == 2 + 6


def test_a_trace_that_broke_off_asks_only_what_it_lacks(server, ask, tmp_path):
    server.mishaps[3] = lambda request: request.refuse(401, "Expired.")
    prompts = [*PROMPTS[:3], PROMPTS[0]]
    with pytest.raises(InputError, match=r"The 2 exchanges so far are in .*saved\.jsonl"):
        ask(prompts)
    (path := tmp_path / "saved.jsonl").write_text(path.read_text().rstrip())  # as an editor may save it
    assert [each.prompt[0].content for each in ask(prompts)] == prompts
    assert len(server.requests) == 5 and len(read_transcript(path)) == 4


def test_prompts_sent_at_once_are_saved_in_order_though_one_fails(server, ask, tmp_path):
    together = threading.Barrier(4, timeout=20)

    def slow(request):
        together.wait()
        prompt = request.body["messages"][0]["content"]
        request.refuse(403, "No.") if prompt == "prompt 1" else request.choose(message={"content": prompt})

    server.mishaps |= dict.fromkeys(range(1, 5), slow)
    with pytest.raises(InputError, match="The 3 exchanges so far"):
        ask(PROMPTS, parallel=4)
    assert [each.reply[-1] for each in read_transcript(tmp_path / "saved.jsonl")] == list("023")
    assert [each.reply[-1] for each in ask(PROMPTS, parallel=4)] == list("02314567")


def test_another_server_s_transcript_is_left_alone(server, ask, tmp_path):
    ask()
    before = (tmp_path / "saved.jsonl").read_bytes()
    with pytest.raises(InputError, match="not this server's"):
        ask(model="other")
    assert (tmp_path / "saved.jsonl").read_bytes() == before and len(server.requests) == 2


def test_nothing_is_asked_if_it_could_not_be_saved(server, tmp_path):
    with pytest.raises(InputError, match="Cannot write"):
        list(TextEndpoint(server.url, "pip").ask(PROMPTS, tmp_path / "absent" / "saved.jsonl"))
    assert not server.requests


def test_a_token_goes_in_the_named_header_and_never_into_the_transcript(server, ask, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sesame/1")
    server.mishaps[1] = lambda request: request.choose(message={"content": request.headers["api-key"]})
    exchanges = ask(token_env="KEY", token_header="api-key", headers={"X-Team": " audit"})
    headers = server.requests[0].headers
    assert (headers["api-key"], headers["X-Team"], headers["Authorization"]) == ("sesame/1", "audit", None)
    assert exchanges[0].reply == "[token]" and "sesame" not in (tmp_path / "saved.jsonl").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Team": "secret\r\nHost: other"}},
        {"headers": {"secret": ""}},
        {"headers": {"Host": "secret"}},
        {"headers": {"Authorization": "Bearer secret"}},
        {"token_header": "api-key"},
    ],
)
def test_unsafe_headers_are_refused_without_being_repeated(server, options):
    with pytest.raises(InputError) as refused:
        TextEndpoint(server.url, "pip", **options)
    assert "secret" not in str(refused.value)


def test_a_redirect_is_not_followed(server, ask):
    server.mishaps[1] = lambda request: request.refuse(307, "", Location=f"{server.url}/completions")
    with pytest.raises(InputError, match="no redirect is followed"):
        ask()
    assert len(server.requests) == 1


def test_prompts_come_from_text_or_json_lines(server, ask, tmp_path):
    turns = [{"role": "system", "content": "Be brief."}, *chat("prompt 2")]
    lines = ["prompt 0", {"prompt": "prompt 1"}, {"messages": turns}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    ask(path)
    (path := tmp_path / "prompts.txt").write_text("prompt 3 \r\n\r\nprompt 4\r\n", "utf-16")
    ask(path)
    sent = [request.body["messages"] for request in server.requests]
    assert sent == [chat("prompt 0"), chat("prompt 1"), turns, chat("prompt 3"), chat("prompt 4")]
    with pytest.raises(InputError, match="for completions"):
        ask([turns], url=f"{server.url}/completions")
