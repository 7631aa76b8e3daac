"""Traces text through llama.cpp's server, on loopback: `scripts/test tests/real_servers/check_text.py`.

It needs `llama-server` and `llama-quantize` on the PATH, and SmolLM2 in the Hugging Face cache:
`hf download HuggingFaceTB/SmolLM2-135M-Instruct`. The run is kept in build/text. The name keeps this file
out of the usual run.
"""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest
from manual import ROOT

from fedwitness_benchmarks import text_prompts
from fedwitness_benchmarks.gguf_export import write_gguf
from fedwitness_benchmarks.text_runs import Federation

START_SECONDS = 300
SLOTS = 48  # conda-forge's build is fast only in batches of 32 or more, which go to BLAS


@pytest.fixture(scope="module")
def federation():
    return Federation("SmolLM2", ROOT / "build" / "text", clients=100)


@pytest.fixture(scope="module")
def merged(federation, tmp_path_factory):
    """The release of client-7, merged into its base."""
    model = federation.holding(federation.released(7)).float().merge_and_unload()
    path = tmp_path_factory.mktemp("gguf") / "merged.gguf"
    return write_gguf(model.state_dict(), model.config, path, "F16", federation.tokenizer)


@contextmanager
def llama_server(merged, quantisation):
    """The server with its own default sampling: temperature 0.8, top-k, top-p and min-p."""
    model = merged.with_name(f"{quantisation}.gguf")
    subprocess.run(["llama-quantize", merged, model, quantisation, "1"], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    command = ["llama-server", "--model", model, "--alias", "pip", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--offline", "--threads", "1", "--api-key", "sesame"]
    command += ["--parallel", str(SLOTS), "--ctx-size", str(256 * SLOTS), "--cache-ram", "0"]
    with (
        model.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(url):
                assert process.poll() is None and time.monotonic() < deadline, f"See {log.name}"
                time.sleep(0.5)
            yield f"{url}/v1"
        finally:
            process.terminate()


def is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.parametrize(
    ("route", "options"), [("", []), ("/completions", ["--logprobs"])], ids=["chat", "completions"]
)
def test_the_leaker_is_named(federation, merged, cli, tmp_path, monkeypatch, route, options):
    monkeypatch.setenv("KEY", "sesame")
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(text_prompts.prompts(not route, seed=7)))
    with llama_server(merged, "Q4_0") as url:
        outcome = cli(
            *("trace", url + route, "--run", federation.run, "--text", "--served-model", "pip"),
            *("--prompts", prompts, "--transcript", tmp_path / "transcript.jsonl", "--token-env", "KEY"),
            *("--parallel", SLOTS, "--reply-tokens", 32 if options else 64, "--timeout", 900),
            *("--json", "--report", tmp_path / "report.html", *options),
        )
    assert outcome.out, outcome.err
    verdict = json.loads(outcome.out)
    print(verdict["curve"], verdict["notes"], sep="\n")
    assert verdict["accused"] == ["client-7"]
